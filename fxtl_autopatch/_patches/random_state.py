"""A compile saves the random generators and puts them back when it ends.

That rewinds them under every other thread: dropout masks repeat, seeds are lost, and checkpointing
recomputes with the wrong mask. The restore is there to hide the compiler's own draws, so:

- it happens only if no other thread has run, and
- while other threads exist, PyTorch's own draws come from spare generators and need no hiding.
"""

import random
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from .._activity import Activity
from .._edits import substitute, together, wrap_body
from .._errors import NotNeeded
from .._override import override
from .._target import Target
from .._threads import Slot, only_thread
from ._python_generator import Callback

_WATCH = """
with _fxtl_Scope() as _fxtl_scope:
    BODY
"""
_RESTORE_IF_ALONE = substitute(
    r"random\.setstate|(torch\.\w+|device_module)\.set_rng_state", "_fxtl_scope.if_alone(HERE)"
)

_scope = Slot(None)


class Scope(Activity):
    """A stretch of compiling, after which the generators are restored."""

    spare: random.Random | None = None

    def __enter__(self) -> "Scope":
        self._outer = _scope.get()
        _scope.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _scope.set(self._outer)


def frames(target: Target) -> None:
    edit = together(_RESTORE_IF_ALONE, wrap_body(_WATCH, of="_fn"))
    target.edit("preserve_global_state", edit, Scope=Scope)
    if "random.setstate" not in target.source.text:
        around_callback = wrap_body("with _fxtl_Callback():\n    BODY")
        target.edit("CatchErrorsWrapper.__call__", around_callback, Callback=Callback)


def backends(target: Target) -> None:
    target.edit("preserve_rng_state", together(_RESTORE_IF_ALONE, wrap_body(_WATCH)), Scope=Scope)


class _BackendCall(Scope):
    """Undoes a backend's draws straight away: the shorter the stretch, the likelier it is ours."""

    def __enter__(self) -> Scope:
        self._states = []
        if self.any_threads():
            generator = torch.default_generator
            self._states = [(random.setstate, random.getstate())]
            with torch.utils._python_dispatch._disable_current_modes():
                self._states.append((generator.set_state, generator.get_state()))
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        for restore, state in self._states:
            self.if_alone(restore)(state)


def backend_call(target: Target) -> None:
    edit = wrap_body(_WATCH)
    target.edit("OutputGraph.call_user_compiler", edit, Scope=_BackendCall)


def _with_spare_random(draw: Any) -> Any:
    scope = _scope.get()
    if scope is None or only_thread() or getattr(draw, "__self__", 0) is not random._inst:
        return draw
    if scope.spare is None:
        scope.spare = random.Random(0)
        scope.spare.setstate(random.getstate())
    return getattr(scope.spare, draw.__name__)


def example_values(target: Target) -> None:
    """Dynamo calls random.random() and its kin once while it traces them, for an example."""
    call = r"fn|self\.value"
    edit = substitute(call, "_fxtl_spare(HERE)", on_lines="example_value = ")
    target.edit_naming("random_calls", edit, spare=_with_spare_random)


def _with_spare_generator(draw: Callable[..., Any]) -> Callable[..., Any]:
    if _scope.get() is None or only_thread():
        return draw

    def spare_draw(*args: Any, **kwargs: Any) -> Any:
        like = draw is torch.randn_like
        device = args[0].device if like else torch.device(kwargs.get("device") or "cpu")
        if device.type not in ("cpu", "cuda"):
            return draw(*args, **kwargs)
        generator = torch.Generator(device)
        generator.seed()
        if like:  # which takes no generator on older versions
            return torch.empty_like(*args, **kwargs).normal_(generator=generator)
        return draw(*args, generator=generator, **kwargs)

    return spare_draw


def example_tensors(target: Target) -> None:
    """The inputs that Inductor makes up for benchmarking."""
    target.only_with("torch.randn")
    edit = substitute(r"torch\.randn(_like)?", "_fxtl_spare(HERE)")
    target.edit_naming("randn", edit, spare=_with_spare_generator)


def cuda_setter(target: Target) -> None:
    """AOTAutograd turns torch.cuda.set_rng_state into a no-op, which others' checkpoints need."""
    if 'patch("torch.cuda.set_rng_state"' not in target.source.text:
        raise NotNeeded("AOTAutograd leaves torch.cuda.set_rng_state alone")

    def for_this_thread(stock: Any) -> Any:
        def patch(*args: Any, **kwargs: Any) -> AbstractContextManager[object]:
            if len(args) == 2 and args[0] == "torch.cuda.set_rng_state":
                return override(vars(sys.modules["torch.cuda"]), "set_rng_state", args[1])
            return stock(*args, **kwargs)  # type: ignore[no-any-return]

        vars(patch).update(vars(stock))  # patch.object and the rest
        return patch

    target.replace("patch", for_this_thread)
