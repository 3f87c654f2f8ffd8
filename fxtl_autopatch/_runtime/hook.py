"""Runs the patches for a torch module the moment that module has been executed."""

import sys
from _thread import get_ident
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .. import _Finder
from .._patches import TARGETS

_searching: set[tuple[int, str]] = set()


def find_spec(
    name: str, path: Sequence[str] | None, target: ModuleType | None
) -> ModuleSpec | None:
    search = (get_ident(), name)
    # Other hooks, wrapt's for one, answer by asking every finder again.
    if name not in TARGETS or search in _searching:
        return None
    _searching.add(search)
    try:
        # Not importlib.util.find_spec, which imports the parents and so can deadlock in here.
        for finder in list(sys.meta_path):
            if finder is _Finder or not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None
    finally:
        _searching.discard(search)


class _Loader:
    """Stands in for the real loader until the module is executed."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)

    def exec_module(self, module: ModuleType) -> None:
        from . import apply, settings

        if module.__spec__ is not None and module.__spec__.loader is self:  # type: ignore[comparison-overlap]
            module.__spec__.loader = module.__loader__ = self._real
        reloading = apply.forget(module)
        self._real.exec_module(module)
        apply.patch(module, late=reloading)
        apply.catch_up()
        if settings.STRICT and module.__name__ == "torch":
            # Or a patch for, say, export would stop the job only when the job first exports.
            apply.rehearse()


def catch_up() -> None:
    """Patch what was imported before the finder was there."""
    from . import apply, settings

    apply.catch_up()
    if settings.STRICT:
        apply.rehearse()
