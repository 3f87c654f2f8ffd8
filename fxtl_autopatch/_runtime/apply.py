"""A patch that is half applied, or applied without one that it needs, could break a right program.
This applies each patch whole or not at all, and records the outcome.
"""

import _thread
import functools
import gc
import importlib
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType

from .. import _THREAD_POOLS
from .._compiler import skipped_frames
from .._errors import NotNeeded, PatchError, Unfamiliar, warn
from .._patches import LIFETIMES, PATCHES, TARGETS
from .._rewrite.source import Source, defining_module
from .._rewrite.target import Target, Version
from .._state import race_log
from .._state.threads import at_fork
from . import settings

# All but the opt-in patches that are off, of which nothing is to be seen.
WANTED = [name for name in PATCHES if not PATCHES[name].opt_in or name in settings.ENABLED]

Step = Callable[[Target], None]

# Guards the records below. Nothing is imported, and no user code runs, while it is held.
_lock = threading.RLock()
_seen: dict[str, ModuleType] = {}
_applied: dict[str, list[Target]] = {name: [] for name in PATCHES}
_not_needed: dict[str, dict[str, str]] = {name: {} for name in PATCHES}
_off: dict[str, tuple[str, str]] = {}
# For each patch, the libraries whose code it does not fit, and why.
unfit_libraries: dict[str, dict[str, str]] = {name: {} for name in PATCHES}


def outcome(name: str) -> tuple[str, str]:
    """A patch's state, and the reason for it."""
    if name in _off:
        return _off[name]
    modules = PATCHES[name].modules
    waiting = [m for m in modules if m not in _seen and m not in _not_needed[name]]
    waiting = list(dict.fromkeys(m if _in_torch(m) else _package(m) for m in waiting))
    notes = [
        f"the part for {library} is left out: {why}"
        for library, why in unfit_libraries[name].items()
    ]
    if _applied[name]:
        notes += [f"more follows when {', '.join(waiting)} is imported"] * bool(waiting)
        return "applied", "; ".join(notes)
    if notes:
        return "stands_aside", "; ".join(notes)
    if waiting:
        return "pending", f"waits for {', '.join(waiting)} to be imported"
    return "not_needed", next(filter(None, map(_not_needed[name].get, modules)), "")


def _package(module: str) -> str:
    return module.partition(".")[0]


def _in_torch(module: str) -> bool:
    return _package(module) == "torch"


def applied(name: str) -> list[Target]:
    """What a patch has done, module by module."""
    found = list(_applied[name])
    for target in found:
        found += target.others
    return found


@functools.cache
def _torch_version() -> Version:
    text = importlib.import_module("torch.version").__version__
    major, minor = re.findall(r"\d+", text)[:2]
    return int(major), int(minor)


def _version(module: str) -> Version:
    """Another library's code is judged by its shape alone, and must not bring in torch."""
    return _torch_version() if _in_torch(module) else (sys.maxsize, 0)


def _active(module: str) -> list[str]:
    names = [name for name in TARGETS.get(module, ()) if name in WANTED and name not in _off]
    return [name for name in names if _package(module) not in unfit_libraries[name]]


@contextmanager
def _without_collections() -> Iterator[None]:
    """Syntax trees are many short-lived objects, which would set off passes over all of torch's.
    The collector is paused only if no other thread is there to notice."""
    pauses = gc.isenabled() and not _thread._count()
    try:
        if pauses:
            gc.disable()
        yield
    finally:
        if pauses:
            gc.enable()


def _is_real(module: object) -> bool:
    """A mock or a stub in a module's place was not run from a file."""
    return issubclass(type(module), ModuleType) and isinstance(vars(module).get("__file__"), str)


def patch(module: ModuleType, *, late: bool) -> None:
    """Run every patch's step for `module`. `late` means that the module may be in use."""
    if not _is_real(module):
        return
    for name in list(_off) if _in_torch(module.__name__) else ():
        _turn_off_dependants(name)
    source, names = Source(module, late=late), _active(module.__name__)
    with skipped_frames.outside_dynamo(), _without_collections():
        try:
            for name in names:
                if reason := _attempt(name, source, _run_step):
                    _not_needed[name][module.__name__] = reason
        finally:
            source.release()
        _seen[module.__name__] = module
        if names:
            skipped_frames.hide_package()
    if settings.STRICT:
        raise_failures()


def _attempt(name: str, source: Source, run: Callable[[str, Step, Source, Version], None]) -> str:
    """Run a step, and fail the patch if it goes wrong. Returns why it is not needed, if so."""
    module, entry = source.module.__name__, PATCHES[name]
    try:
        step = importlib.import_module(entry.package).PATCH.steps[module]
        run(name, step, source, _version(module))
    except NotNeeded as reason:
        settings.debug(f"{name}: not needed in {module}: {reason}")
        return str(reason)
    except Unfamiliar as cause:
        _does_not_fit(name, module, f"{module}: {cause}")
    except Exception as error:
        _does_not_fit(name, module, f"{module}: {type(error).__name__}: {error}")
    return ""


def _run_step(name: str, step: Step, source: Source, version: Version) -> None:
    target = Target(source, version)
    with _lock:
        if name in _off or any(earlier.module is target.module for earlier in _applied[name]):
            return
        try:
            step(target)
        except BaseException:
            target.undo()
            raise
        for other in target.others:
            other.source.release()
        _applied[name].append(target)
    settings.debug(f"{name}: applied to {target.module.__name__}{' (late)' if source.late else ''}")


def _does_not_fit(name: str, module: str, cause: str) -> None:
    """Another library's new version costs only that library's part, unless it was asked for."""
    if _in_torch(module) or name in settings.ENABLED:
        return _fail(name, cause)
    settings.debug(f"{name}: left out: {cause}")
    with _lock:
        unfit_libraries[name][_package(module)] = cause
        for target in _applied[name][::-1]:
            if _package(target.module.__name__) == _package(module):
                _applied[name].remove(target)
                target.undo()


def _fail(name: str, cause: str) -> None:
    with _lock:
        dropped = _turn_off(name, "failed", cause)
    if dropped and not settings.STRICT:
        also = f" Left out with it: {', '.join(dropped[1:])}." if dropped[1:] else ""
        warn(f"{_describe_failure(name)} PyTorch's own behaviour stays.{also}")


def _turn_off(name: str, state: str, reason: str) -> list[str]:
    """Take back a patch and those that are unsafe without it. Returns their names."""
    if name in _off or name not in WANTED or outcome(name)[0] == "not_needed":
        return []
    _off[name] = state, reason
    settings.debug(f"{name}: {state}: {reason}")
    dropped = [name, *_turn_off_dependants(name)]
    while _applied[name]:
        _applied[name].pop().undo()
    return dropped


def _turn_off_dependants(name: str) -> list[str]:
    """Where that depends on torch's version, this is called again when torch is imported."""
    until = PATCHES[name].needed_until
    if until and (not _is_real(sys.modules.get("torch")) or _torch_version() >= until):
        return []
    state, reason = _off[name][0], f"unsafe without {name}"
    dependants = [other for other, entry in PATCHES.items() if name in entry.needs]
    return [dropped for other in dependants for dropped in _turn_off(other, state, reason)]


def _describe_failure(name: str) -> str:
    # torch.__version__ is set late in torch's own import.
    modules = (sys.modules.get("torch"), sys.modules.get("torch.version"))
    version = next((m.__version__ for m in modules if m and "__version__" in vars(m)), "(unknown)")
    return f"patch {name} cannot apply to torch {version}: {_off[name][1]}."


def raise_failures() -> None:
    if failed := [name for name, (state, _) in _off.items() if state == "failed"]:
        raise PatchError(
            "fxtl_autopatch: "
            + " ".join(map(_describe_failure, failed))
            + " Upgrade fxtl_autopatch, go back to the torch you had, or do without: "
            + f"FXTL_DISABLE={','.join(failed)}"
        )


def forget(module: ModuleType) -> bool:
    """Before a reload, take back what was done to `module`. Returns whether this is a reload."""
    with _lock:
        if _seen.get(module.__name__) is not module:
            return False
        for name in reversed(TARGETS.get(module.__name__, ())):
            for target in [t for t in _applied[name] if t.module is module]:
                _applied[name].remove(target)
                target.undo()
        return True


def catch_up() -> None:
    """Patch the targets that were imported past the finder."""
    for name in [n for n in TARGETS if n in sys.modules and _seen.get(n) is not sys.modules[n]]:
        module = defining_module(name)
        # A lazily loaded module has a class of its own, and would be loaded by a mere look.
        if module is None or _seen.get(name) is module or type(module).__name__ == "_LazyModule":
            continue
        if name in _THREAD_POOLS and not _is_real(sys.modules.get("torch")):
            continue
        if not getattr(getattr(module, "__spec__", None), "_initializing", False):
            patch(module, late=True)


def import_targets(*, libraries: bool = False) -> None:
    """Import torch's targets, and the other libraries' if asked, so that none is left pending."""
    for module in filter(_active, TARGETS):
        if not (libraries or _in_torch(module)):
            continue
        try:
            importlib.import_module(module)
        except PatchError:
            raise
        except Exception as error:
            _without(module, error)
    catch_up()
    if settings.STRICT:
        raise_failures()


@_without_collections()
def rehearse() -> None:
    """Raise if a patch will not fit a module that is yet to be imported. None is imported, since
    that would start compile workers and fix settings that the program has yet to make."""
    from .._rewrite.rehearsal import Rehearsal, outline

    if "torch" not in _seen:  # it is a mock
        return
    for module in [module for module in TARGETS if module not in _seen and _active(module)]:
        if not _in_torch(module) and settings.ENABLED.isdisjoint(_active(module)):
            continue
        try:
            source = Source(outline(module))
        except Exception as error:
            _without(module, error)
            continue
        for name in _active(module):
            _attempt(name, source, lambda _, step, *where: step(Rehearsal(*where)))
    raise_failures()


def _without(module: str, error: Exception) -> None:
    missing = isinstance(error, ModuleNotFoundError) and module.startswith(str(error.name))
    version = _torch_version()
    first, gone = LIFETIMES.get(module, (None, None))
    # Some of torch's modules need a package that torch does not bring, such as onnxscript.
    needs_a_package = isinstance(error, ImportError) and not _in_torch(error.name or module)
    for name in _active(module):
        if not _in_torch(module) or needs_a_package:  # what nobody can import has no races
            why = "is not installed" if missing else f"cannot be imported: {error}"
            _not_needed[name][module] = f"{module} {why}"
        elif missing and ((first and version < first) or (gone and version >= gone)):
            _not_needed[name][module] = f"this torch has no {module}"
            settings.debug(f"{name}: not needed in {module}: this torch has no such module")
        else:
            _fail(name, f"{module} cannot be imported: {error}")


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


at_fork(after_in_child=_new_lock)
race_log.mode = settings.RACES
for _name in sorted(settings.DISABLED):
    _turn_off(_name, "disabled", "named in FXTL_DISABLE")
