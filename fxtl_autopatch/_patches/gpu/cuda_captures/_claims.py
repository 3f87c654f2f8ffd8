"""Keeps a capture apart from the few calls that would spoil it, whichever of them comes first.

Each capture, and each such call, adds a claim to one queue, and waits for the earlier claims that
conflict with it. Calls never conflict with each other, so with no capture nothing waits. This is no
Lock, because a capture lasts from one call to another, which a different thread may make.
"""

import time

from fxtl_autopatch._state.blocks import Switch
from fxtl_autopatch._state.company import runs_beside
from fxtl_autopatch._state.threads import current_job, get_ident

EVERY_GPU = -1
_LOOK_EVERY = 0.002  # seconds

_queue: dict["Claim", None] = {}  # oldest first
_started_in = Switch()  # its blocks tell in which captures a helper was started


class Claim:
    """For a call that must not overlap a capture on this GPU. If it is not `patient`, it does not
    wait, and entering it tells whether the call may be made."""

    def __init__(self, gpu: int, *, patient: bool = True) -> None:
        self.gpu, self._patient, self._thread = gpu, patient, get_ident()

    def conflicts_with(self, other: "Claim") -> bool:
        gpus = self.gpu, other.gpu
        return type(self) is not type(other) and (gpus[0] == gpus[1] or EVERY_GPU in gpus)

    def needs_this_thread(self) -> bool:
        """Whether the claim cannot end while this thread waits."""
        return self._thread == get_ident()

    def _is_held_up(self) -> bool:
        queue = list(_queue)
        earlier = queue[: queue.index(self)]
        if not any(map(self.conflicts_with, earlier)):
            return False
        # Even a claim that does not conflict with this one may be holding up one that does.
        return not any(claim.needs_this_thread() for claim in earlier)

    def __enter__(self) -> bool:
        try:
            _queue[self] = None
            while len(_queue) > 1 and self._is_held_up():
                if not self._patient:
                    return False
                pause()
            return True
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        _queue.pop(self, None)


class Capture(Claim):
    """Two captures may overlap if neither is to be `alone`, and what each `uses` is different."""

    def __init__(self, gpu: int, uses: object, *, alone: bool, by_hand: bool) -> None:
        super().__init__(gpu)
        self.by_hand = by_hand  # and so may hold a backward pass, unlike those of Inductor's trees
        self._uses, self._alone, self._job = uses, alone, current_job()
        self._block = _started_in.open(for_helpers=True)

    def conflicts_with(self, other: Claim) -> bool:
        if isinstance(other, Capture):
            return self._alone or other._alone or self._uses == other._uses
        return super().conflicts_with(other)

    def needs_this_thread(self) -> bool:
        """It does if this thread works inside the capture, or the capturing one waits for it."""
        job = current_job()
        if job is self._job or self._block in job.blocks.get(_started_in, ()):
            return True
        return self._job.thread is not None and not runs_beside(self._job)

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        self._block.close()


def captures() -> list[Capture]:
    """Those that are under way, or waiting to begin."""
    return [claim for claim in list(_queue) if isinstance(claim, Capture)]


def pause() -> None:
    """Waiting means looking again, since a capture may begin to wait for this thread meanwhile."""
    time.sleep(_LOOK_EVERY)
