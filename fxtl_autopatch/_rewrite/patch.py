"""How a patch's folder says what the patch prevents, what it needs, and which steps it has."""

from collections.abc import Callable
from typing import TypeVar

from .target import Target, Version

Step = Callable[[Target], None]
S = TypeVar("S", bound=Step)

# Most patches keep state for each thread, which would do harm without these two. Every patch also
# needs thread_tracking, and need not say so.
FOR_ISOLATION = ("autograd_threads", "traced_imports")


class Patch:
    """Each folder has one, called PATCH. The folder's name is the patch's, and is public."""

    def __init__(
        self,
        prevents: str,
        *,
        needs: tuple[str, ...] = FOR_ISOLATION,
        opt_in: bool = False,
        counts: bool = False,
        needed_until: Version | None = None,
    ) -> None:
        self.prevents = prevents
        self.needs = needs  # patches without which this one would do harm
        self.opt_in = opt_in  # off unless FXTL_ENABLE names it
        # Whether the patch can see an event that stock would have got wrong, and how many it has.
        self.counts, self.prevented = counts, 0
        self.needed_until = needed_until  # the first torch on which others are safe without it
        self.steps: dict[str, Step] = {}
        self.lifetimes: dict[str, tuple[Version | None, Version | None]] = {}

    def step(
        self, *modules: str, since: Version | None = None, gone: Version | None = None
    ) -> Callable[[S], S]:
        """Run the function as soon as one of these modules has been imported. For a module that
        not every torch has, give the first version with it, or the first without it again."""

        def add(function: S) -> S:
            self.steps |= dict.fromkeys(modules, function)
            self.lifetimes |= dict.fromkeys(modules if since or gone else (), (since, gone))
            return function

        return add
