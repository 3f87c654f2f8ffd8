"""`with torch.compiler.set_stance(...)`.

Shared, one thread's "force_eager" or `skip_guard_eval_unsafe` makes the others run eagerly or
return stale results. As a `with` block or a decorator the stance is now the thread's own. As a
plain call it stays process-wide.
"""

import dis
import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from .._edits import substitute
from .._frames import hide
from .._target import Target
from .._threads import Switch, get_ident

# How a `with` statement begins, in one Python version or another.
_WITH = {dis.opmap[name] for name in ("SETUP_WITH", "BEFORE_WITH") if name in dis.opmap}
_COPY, _LOAD_SPECIAL = dis.opmap.get("COPY"), dis.opmap.get("LOAD_SPECIAL")
_RETURN = dis.opmap["RETURN_VALUE"]

_USUALLY_NONE = (
    "None if self.callback is None and _fxtl__stance.shared is _fxtl_default_stance"
    " and not _fxtl__stance.holders else HERE"
)
_USUALLY_SHARED = "HERE if _fxtl__stance.holders else _fxtl__stance.shared.skip_guard_eval_unsafe"


def apply(target: Target) -> None:
    target.only_with("DynamoStance")
    default = target.get("_stance")
    reader = getattr(vars(target.module).get("_is_skip_guard_eval_unsafe_stance"), "__code__", None)
    target.isolate({"_stance": Switch()}, hot=["_stance"])
    # Every warm call passes through several `disable` wrappers, each of which asks the stance
    # what to make of no callback. Knowing the usual answer pays for the tests above.
    if default == type(default)() and target.get("_callback_from_stance")(None) is None:
        edit = substitute(r"_callback_from_stance\(self\.callback\)", _USUALLY_NONE)
        target.edit("DisableContext.__call__", edit, default_stance=default)
        # Dynamo would learn to skip it at the first call, which may now come under a stance that
        # takes any unknown frame for a recompile.
        hide(target.get("_callback_from_stance"))
    if reader is not None and reader.co_names == ("_stance", "skip_guard_eval_unsafe"):
        edit = substitute(r"_is_skip_guard_eval_unsafe_stance\(\)", _USUALLY_SHARED)
        target.edit("_TorchDynamoContext.__call__", edit)
        hide(target.get("_is_skip_guard_eval_unsafe_stance"))


def scopes(target: Target) -> None:
    """The constructor sets the stance at once, before anyone knows whether `with` will follow."""
    target.only_with("set_stance")
    target.get("set_stance.clone")
    switch = _Scopes()
    target.replace("set_stance.__init__", switch.constructing)
    target.replace("set_stance.__enter__", switch.entering)
    target.replace("set_stance.__exit__", switch.leaving)


def _switch() -> Switch:
    return sys.modules["torch._dynamo.eval_frame"]._fxtl__stance  # type: ignore[no-any-return]


class _Scopes:
    last_caller = 0  # the thread that last set the process-wide stance

    def constructing(self, stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def init(manager: Any, *args: Any, **kwargs: Any) -> None:
            switch = _switch()
            manager._fxtl_opened = _about_to_enter(sys._getframe(1))
            manager._fxtl_public = not manager._fxtl_opened and not switch.is_open()
            if manager._fxtl_opened:
                switch.open()
            try:
                stock(manager, *args, **kwargs)
            except BaseException:
                if manager._fxtl_opened:
                    switch.close()
                raise
            if manager._fxtl_public:
                self.last_caller = get_ident()

        return init

    def entering(self, stock: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(stock)
        def enter(manager: Any) -> None:
            switch = _switch()
            if not vars(manager).pop("_fxtl_opened", False):
                if vars(manager).get("_fxtl_public") and not switch.is_open():
                    self._withdraw(switch, manager)
                switch.open()
            try:
                stock(manager)
            except BaseException:
                switch.close()
                raise

        return enter

    def leaving(self, stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def leave(manager: Any, *error: object) -> None:
            try:
                stock(manager, *error)
            finally:
                _switch().close()

        return leave

    def _withdraw(self, switch: Switch, manager: Any) -> None:
        """What looked like a plain call was a scope after all, as with ExitStack."""
        manager.stance._fxtl_before = before = manager.prev
        if switch.shared is manager.stance or self.last_caller == get_ident():
            while hasattr(before, "_fxtl_before"):  # another thread's, withdrawn meanwhile
                before = before._fxtl_before
            switch.shared = before


def _about_to_enter(caller: FrameType) -> bool:
    code = caller.f_code
    if code.co_name == "clone":  # the decorator's way to a fresh context manager
        return True
    following = [op for op in code.co_code[caller.f_lasti + 2 :: 2][:12] if op]  # 0 is padding
    if following[:1] == [_RETURN] and caller.f_back is not None:  # as torch.compiler's own does
        return _about_to_enter(caller.f_back)
    return bool(following) and (following[0] in _WITH or following[:2] == [_COPY, _LOAD_SPECIAL])
