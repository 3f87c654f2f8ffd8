"""Lightning's sanity check makes other threads repeat their `random` and NumPy draws.

It runs inside `isolate_rng`, which saves both global generators and puts them back. Now each of
those generators is put back only if no other thread has used it meanwhile, and torch's are put back
as by `fork_rng`.

A use is seen when a thread looks the function up on its module, as in `numpy.random.rand()`. If a
generator has moved and no use was seen, the function was imported by name. That is taken for this
thread's draw, unless another thread uses torch and some thread has run meanwhile.
"""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from fxtl_autopatch._patches.libraries._lightning import in_fabric, in_trainer
from fxtl_autopatch._random.steps import in_a_seed_scope
from fxtl_autopatch._rewrite.edits import surround, within
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.company import others_may_compute, others_use_torch, waits_of_others
from fxtl_autopatch._state.jobs import Clock, Job
from fxtl_autopatch._state.namespaces import properties_of
from fxtl_autopatch._state.threads import current_job

PATCH = Patch("isolate_rng rewinding other threads' random and NumPy", needs=(), counts=True)

States = dict[str, Any]  # Lightning's, with the keys "python" and "numpy" among others


def _note_use(block: Job, since: int, users: set[str], name: str, value: object) -> None:
    """The functions that draw are methods of the module's generator. `seed` is not always one."""
    is_a_method = type(getattr(value, "__self__", None)).__name__ in ("Random", "RandomState")
    if name == "seed" or (is_a_method and "state" not in name):
        lineage = list(current_job().lineage())
        helpers = lineage[: lineage.index(block)] if block in lineage else None
        is_own = helpers is not None and all(helper.number > since for helper in helpers)
        users.add("own" if is_own else "other")


@contextmanager
def _watching() -> Iterator[Callable[[States], States]]:
    """Gives a function that leaves out the states that must not be put back."""
    modules = {"python": random, "numpy": sys.modules.get("numpy.random")}
    users = {key: set[str]() for key, module in modules.items() if module and others_may_compute()}
    waits = waits_of_others() if users else None

    def only_own(states: States) -> States:
        for key, seen in users.items():
            if "other" in seen or (not seen and others_use_torch() and waits != waits_of_others()):
                PATCH.prevented += "other" in seen
                states = {name: state for name, state in states.items() if name != key}
        return {"python": None} | states

    with ExitStack() as stack:
        for key, seen in users.items():
            note = partial(_note_use, current_job(), Clock.now, seen)
            stack.enter_context(properties_of(modules[key]).watched_by(note))
        yield only_own


@PATCH.step(*in_trainer("utilities.seed"))
def isolating(target: Target) -> None:
    restoring = surround("_set_rng_states(states)", by="states = _fxtl_only_own(states)\nBODY")
    watching = within("_fxtl_watching() as _fxtl_only_own")
    target.edit("isolate_rng", restoring, watching, in_a_seed_scope(target), watching=_watching)
    for module in ("random", "numpy.random"):
        target.declare(f"{module}.__class__", "has properties inside isolate_rng, beside threads")


@PATCH.step(*in_fabric("utilities.seed"))
def restoring(target: Target) -> None:
    """Python's generator comes last there, and unlike NumPy's it cannot be left out."""
    unless_left_out = "if rng_state_dict['python'] is None: return\nBODY"
    target.edit("_set_rng_states", surround("version, state, gauss = ...", by=unless_left_out))
