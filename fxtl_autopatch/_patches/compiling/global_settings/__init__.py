"""A compile undoes the settings that another thread makes meanwhile, for it saves them and puts
them back when it ends.

So a default dtype, determinism, a matmul precision or a warnings filter that another thread sets
meanwhile is undone. Now such a setting outlasts the compile. Torch's setters note their calls, and
the compile repeats another thread's call where it would have restored the old value. A frame that
was traced across the change may have seen both values, so it is compiled again.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from fxtl_autopatch._kernel_choices.choices import others_have_chosen
from fxtl_autopatch._patches.compiling.global_settings import (
    _anomaly_detection as anomaly_detection,
)
from fxtl_autopatch._rewrite.edits import prologue, require, substitute, surround, within, wrap_body
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.namespaces import BUILTINS
from fxtl_autopatch._state.slots import Slot
from fxtl_autopatch._state.threads import get_ident

PATCH = Patch("a compile undoing settings that another thread made", needs=(), counts=True)

# Each setter's setting, and the function and arguments that repeat its call.
_SETTERS = {
    "torch": {
        "set_default_dtype": ("'dtype'", "_C._set_default_dtype, d"),
        "set_default_tensor_type": ("'dtype'", "set_default_tensor_type, t"),
        "use_deterministic_algorithms": (
            "'determinism'",
            "_C._set_deterministic_algorithms, mode, warn_only=warn_only",
        ),
        "set_deterministic_debug_mode": (
            "'determinism'",
            "set_deterministic_debug_mode, debug_mode",
        ),
        "set_float32_matmul_precision": ("'precision'", "set_float32_matmul_precision, precision"),
    },
    "torch.backends.cuda": {
        "cuBLASModule.__setattr__": (
            "'precision' if name in ('allow_tf32', 'fp32_precision') else name",
            "setattr, self, name, value",
        )
    },
}
_RESTORES = {
    "determinism": ("torch.use_deterministic_algorithms", "torch._C._set_deterministic_algorithms"),
    "precision": (
        "torch._C._set_cublas_allow_tf32",
        "torch._C._set_fp32_precision_setter",
        "torch.backends._set_fp32_precision_state",
    ),
    "dtype": ("torch.set_default_dtype",),
}
_RETRY = """
for _fxtl_attempt in _fxtl_attempts():
    with _fxtl_attempt:
        BODY
"""
_ATTEMPTS = 4
_watches: dict["Watch", None] = {}
_can_retry = Slot(False)


class Watch:
    """The settings that other threads make during a stretch of compiling."""

    def __init__(self) -> None:
        self.thread = get_ident()
        self.foreign: dict[str, Callable[[], object]] = {}  # each with its latest call

    def __enter__(self) -> "Watch":
        _watches[self] = None
        return self

    def __exit__(self, *error: object) -> Any:
        del _watches[self]

    def restoring(self, setting: str, setter: Callable[..., object]) -> Callable[..., object]:
        if setting not in self.foreign:
            # What the compile saved may be the precision of another thread's `flags()` block.
            unsafe = setting == "precision" and others_have_chosen()
            return (lambda *args: None) if unsafe else setter

        def repeat(*args: object, **kwargs: object) -> None:
            PATCH.prevented += 1
            try:  # this thread may have set it too, while it traced
                self.foreign[setting]()
            except (RuntimeError, TypeError):  # as the other thread's call did
                setter(*args, **kwargs)

        return repeat

    def excuses_a_change(self) -> bool:
        """PyTorch raises if the settings have changed. That is of use where we compile again."""
        return bool(self.foreign) and not _can_retry.get()


def _note(setting: str, setter: Any, /, *args: Any, **options: Any) -> None:
    for watch in list(_watches):
        if watch.thread != get_ident():
            watch.foreign[setting] = partial(setter, *args, **options)


class _Attempt(Watch):
    """One try at compiling a frame. It swallows an error that another thread may have caused."""

    def __init__(self, *, last: bool) -> None:
        super().__init__()
        self._last, self._outer, self._swaps = last, _can_retry.get(), BUILTINS.swaps

    def __enter__(self) -> Watch:
        _can_retry.set(True)
        return super().__enter__()

    def __exit__(self, *error: object) -> bool:
        super().__exit__()
        _can_retry.set(self._outer)
        # A guard on `max` fails too, if another thread's export begins or ends as it is built.
        disturbed = bool(self.foreign) or BUILTINS.swaps != self._swaps
        return disturbed and isinstance(error[1], Exception) and not self._last


def _attempts() -> Iterator[_Attempt]:
    return (_Attempt(last=number == _ATTEMPTS - 1) for number in range(_ATTEMPTS))


@PATCH.step("torch._dynamo.convert_frame")
def apply(target: Target) -> None:
    restores = [
        substitute(*setters, by=f"_fxtl_watch.restoring({setting!r}, HERE)")
        for setting, setters in _RESTORES.items()
        if setting != "dtype" or target.has_feature("prior_dtype", since=(2, 8))
    ]
    target.edit(
        "preserve_global_state",
        *restores,
        substitute("guards.check()", by="HERE or _fxtl_watch.excuses_a_change()"),
        within("_fxtl_Watch() as _fxtl_watch", of="_fn"),
        Watch=Watch,
    )
    target.edit("ConvertFrameAssert.__call__", wrap_body(_RETRY), attempts=_attempts)
    for name, setters in _SETTERS.items():
        module = target.other(name)
        module.provide(note=_note, in_dynamo=torch.compiler.is_dynamo_compiling)
        for setter, (setting, call) in setters.items():
            note = f"if not _fxtl_in_dynamo(): _fxtl_note({setting}, {call})"
            argument = call.replace("=", ", ").split(", ")[-1]
            # default_dtype may keep a call from reaching C++, and then it is not to be repeated.
            in_cpp = surround("_C._set_default_dtype(d)", by=f"{note}\nBODY")
            edit = in_cpp if setter == "set_default_dtype" else prologue(note)
            module.edit(setter, require(argument), edit)


PATCH.step("torch._functorch._aot_autograd.logging_utils")(anomaly_detection.lines_of_the_backward)
PATCH.step("torch.fx.traceback")(anomaly_detection.lines_of_the_forward)
joint_trace = anomaly_detection.joint_trace
PATCH.step("torch._functorch._aot_autograd.graph_capture_wrappers", since=(2, 9))(joint_trace)
PATCH.step("torch._functorch._aot_autograd.traced_function_transforms", gone=(2, 9))(joint_trace)
