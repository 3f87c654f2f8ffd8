"""Hugging Face Trainers in threads take each other's state, which accelerate keeps in three dicts
for the whole process.

Trainers in threads then skip each other's optimizer steps, and new TrainingArguments empty the
state of one that is running. Now a thread goes on with the state that it finds, as on stock, unless
another thread is at work with it: then it makes its own. A set of those dicts is called a Home. An
Accelerator takes its Home along to the thread that uses it.
"""

import threading
import weakref
from functools import partial
from typing import Any

from fxtl_autopatch._errors import NotNeeded
from fxtl_autopatch._patches.libraries._environment import own_environment
from fxtl_autopatch._rewrite.edits import prologue, wrap_body
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state import shared_changes
from fxtl_autopatch._state.company import note_use, overlaps, runs_beside
from fxtl_autopatch._state.jobs import MAIN, Job
from fxtl_autopatch._state.namespaces import ClassAttribute
from fxtl_autopatch._state.slots import Slot
from fxtl_autopatch._state.threads import current_job, owner

PATCH = Patch("Trainers skipping each other's optimizer steps", needs=())

Dicts = dict[str, dict[str, Any]]  # by the name of the class whose instances share each
_CLASSES = ("PartialState", "AcceleratorState", "GradientState")
_ACTIVE_LOADERS = "_dataloader_references_ref"  # a key in GradientState's dict
_PREPARING = ("prepare", "prepare_model", "prepare_data_loader", "prepare_optimizer")
_USES = (*_PREPARING, "prepare_scheduler", "gather_for_metrics")


class Home:
    """One set of accelerate's dicts, with the jobs and the Accelerators that use it."""

    def __init__(self, dicts: Dicts) -> None:
        self.dicts = dicts
        self.users: weakref.WeakSet[Job] = weakref.WeakSet()
        self.accelerators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.changes = 0  # how often it has been reset, or has had an Accelerator built on it
        self.process_state: dict[str, Any] = {}  # its PartialState, before its user changed that

    def is_used_by_another(self) -> bool:
        """The main thread never ends, so it counts only while it has an Accelerator. A job that
        has been quiet since it started this one counts only in the middle of an epoch."""
        is_in_an_epoch = any(self.dicts["GradientState"].get(_ACTIVE_LOADERS, ()))
        counts = runs_beside if is_in_an_epoch else overlaps
        return any(counts(j) and (j is not MAIN or self.accelerators) for j in list(self.users))


class _Built:
    """An Accelerator's state as it was when that was built."""

    def __init__(self, home: Home) -> None:
        self.home, self.changes, self.builder = home, home.changes, id(owner())
        self.dicts = _copied(home.dicts)
        self.has_stepped = False  # whether training has begun with the state that it has now


_newest = Home({})
_own = Slot(None)
_built: "weakref.WeakKeyDictionary[Any, _Built]" = weakref.WeakKeyDictionary()


def _copied(dicts: Dicts) -> Dicts:
    return {
        kind: {key: value[:] if type(value) is list else value for key, value in state.items()}
        for kind, state in dicts.items()
    }


def _home() -> Home:
    return _own.get() or _newest


def _move_in(home: Home) -> None:
    _own.set(home)
    home.users.add(current_job())


def _before_a_change(accelerator: Any = None, precision: object = "") -> Home:
    """`precision` is None for an Accelerator that asks for none, and so takes what it finds."""
    global _newest
    note_use()
    with shared_changes.lock:
        home = _home()
        if home.is_used_by_another():
            home.users.discard(current_job())
            inherited = {"PartialState": home.process_state.copy()}
            if precision is None and any(job in home.users for job in current_job().lineage()):
                inherited = _copied(home.dicts) | {"GradientState": {}}  # as a forked child would
            home = Home({kind: {} for kind in _CLASSES} | inherited)
        if current_job() not in home.users:
            home.process_state = home.dicts["PartialState"].copy()
        if accelerator is not None:
            home.accelerators.add(accelerator)
        home.changes += 1
        _move_in(home)
        _newest = home
        return home


def _has_been_built(accelerator: Any) -> None:
    _built[accelerator] = _Built(_home())


def _using(accelerator: Any) -> None:
    if (built := _built.get(accelerator)) is None:
        return
    home = built.home
    if _own.get() is home and built.changes == home.changes and current_job() in home.users:
        return
    note_use()
    with shared_changes.lock:
        home, is_changed = built.home, built.changes != built.home.changes
        is_shared = len(home.accelerators) > 1 or is_changed
        is_new_here = built.builder != id(owner()) and _own.get() is not home
        if built.has_stepped and not any(map(overlaps, list(home.users))):
            is_new_here = False  # threads take turns at one run, which must go on where it is
        # The second is a job that was quiet while its helper changed the state, and now goes on.
        if (is_shared and is_new_here) or (is_changed and home.is_used_by_another()):
            _take_along(accelerator, built)
        _move_in(built.home)


def _stepping(accelerator: Any) -> None:
    _using(accelerator)
    if (built := _built.get(accelerator)) is not None:
        built.has_stepped = True


def _is_loader_of(accelerator: Any, loader: object) -> bool:
    return any(loader is own for own in accelerator._dataloaders)


def _take_along(accelerator: Any, built: _Built) -> None:
    """It was built beside others, to be used in this thread. Give it the state that it began with,
    and so also what it has prepared."""
    old, new = built.home, Home(built.dicts)
    old.accelerators.discard(accelerator)
    old.users.discard(current_job())
    new.accelerators.add(accelerator)
    built.home, built.changes, built.dicts = new, new.changes, _copied(built.dicts)
    # This thread may have begun to iterate over one of its loaders, which the old state has noted.
    if active := old.dicts["GradientState"].get(_ACTIVE_LOADERS):
        own = [ref for ref in active if ref is None or _is_loader_of(accelerator, ref())]
        new.dicts["GradientState"][_ACTIVE_LOADERS] = own
        active[:] = [ref for ref in active if ref is None or ref not in own]
    prepared = (*accelerator._optimizers, *accelerator._schedulers, *accelerator._dataloaders)
    for holder in (accelerator, *prepared):
        for state in list(vars(holder).values()):
            kind = type(state).__name__
            if kind in _CLASSES and vars(state) is old.dicts[kind]:
                state.__dict__ = new.dicts[kind]


def _shared_state(kind: str, stock: object) -> ClassAttribute:
    """An object that is in use stays with its own dict."""
    return ClassAttribute(lambda state: getattr(state, "__dict__", None) or _home().dicts[kind])


@PATCH.step("accelerate.state")
def states(target: Target) -> None:
    stock = {kind: target.get(f"{kind}._shared_state") for kind in _CLASSES}
    if isinstance(vars(target.get("PartialState"))["_shared_state"], threading.local):
        raise NotNeeded("accelerate keeps its state per thread itself on XLA")
    target.change(lambda: _newest.dicts.update(stock), lambda: None)
    for kind in _CLASSES:
        target.replace(f"{kind}._shared_state", partial(_shared_state, kind))
        target.edit(f"{kind}._reset_state", prologue("_fxtl_change()"), change=_before_a_change)


@PATCH.step("accelerate.accelerator")
def accelerators(target: Target) -> None:
    building = wrap_body("_fxtl_change(self, mixed_precision)\nBODY\n_fxtl_built(self)")
    target.edit("Accelerator.__init__", building, change=_before_a_change, built=_has_been_built)
    using = prologue("if not torch.compiler.is_dynamo_compiling(): _fxtl_using(self)")
    for method in _USES:
        target.edit(f"Accelerator.{method}", using, using=_using)
    stepping = prologue("if not torch.compiler.is_dynamo_compiling(): _fxtl_stepping(self)")
    for method in ("accumulate", "backward"):
        target.edit(f"Accelerator.{method}", stepping, stepping=_stepping)


@PATCH.step("transformers.trainer")
def trainers(target: Target) -> None:
    for method in ("train", "evaluate", "predict"):
        using = prologue("_fxtl_using(getattr(self, 'accelerator', self))")
        target.edit(f"Trainer.{method}", using, using=_using)


PATCH.step("transformers.training_args")(own_environment("TrainingArguments.__post_init__"))
PATCH.step("accelerate.utils.environment")(own_environment("parse_choice_from_env"))
PATCH.step("accelerate.utils.dataclasses")(own_environment("TorchDynamoPlugin.__post_init__"))
