"""A module that is patched late may already be in use by several threads. This runs the patches for
a module the moment that it has been executed, before its import returns.
"""

# A finder runs under Python's global import lock. Importing a module that another thread is in the
# middle of, such as `typing`, would deadlock there. Hence the quoted annotations.
import sys
from _thread import get_ident

from .._patches import TARGETS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_searching: set[tuple[int, str]] = set()


def find_spec(
    name: str, path: "Sequence[str] | None", target: "ModuleType | None"
) -> "ModuleSpec | None":
    search = (get_ident(), name)
    # We ask every finder, this one included, and other hooks such as wrapt's do the same.
    if name not in TARGETS or search in _searching:
        return None
    _searching.add(search)
    try:
        # Not importlib.util.find_spec, which imports the parents and so can deadlock in here.
        for finder in list(sys.meta_path):
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None
    finally:
        _searching.discard(search)


class _Loader:
    """Stands in for the real loader until the module is executed."""

    def __init__(self, real: "Any") -> None:
        self._real = real

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_real"), name)

    def exec_module(self, module: "ModuleType") -> None:
        from . import apply

        if module.__spec__ is not None and module.__spec__.loader is self:  # type: ignore[comparison-overlap]
            module.__spec__.loader = module.__loader__ = self._real
        reloading = apply.forget(module)
        self._real.exec_module(module)
        apply.patch(module, late=reloading)
        (after_torch if module.__name__ == "torch" else apply.catch_up)()


def after_torch() -> None:
    """Patch what was imported past the finder, and do what the settings ask for."""
    from . import apply, settings

    apply.catch_up()
    if settings.REPORT:
        from . import exit_report

        exit_report.register()
    if settings.STRICT:  # or a patch for, say, export would stop the job only when it first exports
        apply.rehearse()
