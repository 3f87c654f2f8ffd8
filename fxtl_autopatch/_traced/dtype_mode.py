"""A torch function mode that gives one thread the results of another default dtype."""

from collections.abc import Callable
from typing import Any

import torch

real_default = torch._C.get_default_dtype

# The operators that consult the default dtype, by name.
_ALWAYS = """empty zeros ones rand randn eye empty_strided empty_permuted linspace logspace range
    scalar_tensor bartlett_window blackman_window hamming_window hann_window kaiser_window
    fft_fftfreq fft_rfftfreq"""
_GIVEN_PYTHON_FLOATS = "tensor as_tensor asarray full arange normal sparse_coo_tensor"
_GIVEN_INTEGER_TENSORS = """add sub mul div pow true_divide divide multiply subtract rsub where
    floor_divide remainder fmod clamp clip clamp_min clamp_max reciprocal sqrt rsqrt exp exp2 expm1
    log log2 log10 log1p logit logsumexp sigmoid sin cos tan asin acos atan atan2 sinh cosh tanh
    asinh acosh atanh sinc erf erfc erfinv lgamma digamma deg2rad rad2deg xlogy ldexp copysign
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __rdiv__ __pow__
    __rpow__ __floordiv__ __rfloordiv__ __mod__ __rmod__"""


FACTORIES = frozenset(_ALWAYS.split())
FROM_DATA = frozenset(_GIVEN_PYTHON_FLOATS.split())
AFFECTED = FACTORIES | FROM_DATA | frozenset(_GIVEN_INTEGER_TENSORS.split())


def _names_a_dtype(value: Any) -> bool:
    """Whether this argument decides the result's dtype, so that the default does not."""
    if isinstance(value, torch.Tensor):
        return bool(value.is_floating_point() or value.is_complex())
    if isinstance(value, (list, tuple)):
        return len(value) > 0 and _names_a_dtype(value[0])
    return isinstance(value, torch.dtype) or hasattr(value, "dtype")


class Imitation(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    dtype: Any = None  # None once it is over, for a helper may still have it on its stack

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name not in AFFECTED or self.dtype is None or self.dtype == real_default():
            return function(*args, **kwargs)
        if name in FACTORIES:
            if kwargs.get("dtype") is None and kwargs.get("out") is None:
                kwargs = {**kwargs, "dtype": self.dtype}
            return function(*args, **kwargs)
        for value in (*args, *kwargs.values()):
            if _names_a_dtype(value):
                return function(*args, **kwargs)
        if name == "normal":  # it must draw only once
            return function(*args, **{**kwargs, "dtype": self.dtype})
        result = function(*args, **kwargs)
        # Fake tensors ask Python for the default, and so have the imitated one already.
        if not isinstance(result, torch.Tensor) or result.dtype not in (real_default(), self.dtype):
            return result
        if name in FROM_DATA:
            return function(*args, **{**kwargs, "dtype": self.dtype})
        first = 1 if name == "where" else 0  # its condition stays as it is
        cast = [self._as_float(value) for value in args[first:]]
        return function(*args[:first], *cast, **kwargs).to(self.dtype)

    def _as_float(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(self.dtype)
        if isinstance(value, float) and self.dtype == torch.float64:
            return torch.scalar_tensor(value, dtype=torch.float64)
        return value


def getter_for(dtype: Any, ask_this_thread: Callable[[], Any]) -> Callable[[], Any]:
    """What `torch.get_default_dtype` is to a thread that imitates `dtype`."""

    def get_default_dtype() -> Any:
        return dtype if torch.compiler.is_dynamo_compiling() else ask_this_thread()

    return get_default_dtype
