"""Applies each patch whole or not at all, and records the outcome."""

import importlib
import os
import sys
import threading
from types import ModuleType

from . import _frames, _settings
from ._errors import NotNeeded, PatchError, Unfamiliar, warn
from ._patches import PATCHES, TARGETS
from ._source import Source
from ._target import Target

# Guards the records below. Nothing is imported, and no user code runs, while it is held.
_lock = threading.RLock()
_seen: dict[str, ModuleType] = {}
_applied: dict[str, list[Target]] = {name: [] for name in PATCHES}
_not_needed: dict[str, dict[str, str]] = {name: {} for name in PATCHES}
_off: dict[str, tuple[str, str]] = {}


def outcome(name: str) -> tuple[str, str]:
    """A patch's state, and the reason for it."""
    if name in _off:
        return _off[name]
    waiting = [m for m in PATCHES[name].modules if m not in _seen and m not in _not_needed[name]]
    if _applied[name]:
        return "applied", f"more follows when {', '.join(waiting)} is imported" if waiting else ""
    if waiting:
        return "pending", f"waits for {', '.join(waiting)} to be imported"
    reasons = _not_needed[name]
    return "not_needed", next((reasons[m] for m in PATCHES[name].modules if m in reasons), "")


def patch(module: ModuleType, *, late: bool) -> None:
    """Run every patch's step for `module`. `late` means that the module may be in use."""
    names = TARGETS.get(module.__name__, ())
    source = Source(module, late=late)
    with _frames.outside_dynamo():
        try:
            for name in names:
                _run_step(name, module, source)
        finally:
            source.release()
        _seen[module.__name__] = module
        _frames.hide_package()
    if _settings.STRICT:
        raise_failures()


def _run_step(name: str, module: ModuleType, source: Source) -> None:
    if name in _off:
        return
    target = Target(module, source)
    try:
        code = importlib.import_module(f"{__package__}._patches.{name}")
        with _lock:
            done = any(earlier.module is module for earlier in _applied[name])
            if name in _off or done:
                return
            try:
                getattr(code, PATCHES[name].modules[module.__name__])(target)
            except BaseException:
                target.undo()
                raise
            target.finish()
            _applied[name].append(target)
        _settings.debug(f"{name}: applied to {module.__name__}{' (late)' if source.late else ''}")
    except NotNeeded as reason:
        _not_needed[name][module.__name__] = str(reason)
        _settings.debug(f"{name}: not needed in {module.__name__}: {reason}")
    except Unfamiliar as cause:
        _fail(name, f"{module.__name__}: {cause}")
    except Exception as error:
        _fail(name, f"{module.__name__}: {type(error).__name__}: {error}")


def _fail(name: str, cause: str) -> None:
    with _lock:
        dropped = _turn_off(name, "failed", cause)
    if dropped and not _settings.STRICT:
        also = f" Left out with it: {', '.join(dropped[1:])}." if dropped[1:] else ""
        warn(f"{_describe_failure(name)} PyTorch's own behaviour stays.{also}")


def _turn_off(name: str, state: str, reason: str) -> list[str]:
    """Take back a patch and those that are unsafe without it. Returns their names."""
    if name in _off or outcome(name)[0] == "not_needed":
        return []
    _off[name] = state, reason
    _settings.debug(f"{name}: {state}: {reason}")
    dropped = [name]
    for other, entry in PATCHES.items():
        if name in entry.needs:
            dropped += _turn_off(other, state, f"unsafe without {name}")
    while _applied[name]:
        _applied[name].pop().undo()
    return dropped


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
    for name in TARGETS:
        module = sys.modules.get(name)
        # A lazily loaded module has a class of its own, and would be loaded by a mere look.
        if module is None or _seen.get(name) is module or type(module).__name__ == "_LazyModule":
            continue
        if not getattr(getattr(module, "__spec__", None), "_initializing", False):
            patch(module, late=True)


def import_targets() -> None:
    """Import every target, so that no outcome is left pending."""
    for module, names in TARGETS.items():
        if all(name in _off for name in names):
            continue
        try:
            importlib.import_module(module)
        except PatchError:
            raise
        except Exception as error:
            missing = isinstance(error, ModuleNotFoundError) and module.startswith(str(error.name))
            for name in names:
                if missing and module in PATCHES[name].optional:
                    _not_needed[name][module] = f"this torch has no {module}"
                else:
                    _fail(name, f"{module} cannot be imported: {error}")
    catch_up()
    if _settings.STRICT:
        raise_failures()


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)
for _name in sorted(_settings.DISABLED):
    _turn_off(_name, "disabled", "named in FXTL_DISABLE")
