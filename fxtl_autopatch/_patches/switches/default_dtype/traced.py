"""A torch function mode that gives one thread the results of another default dtype.

Torch consults the default dtype only where no argument has a floating-point dtype. A factory is
then told the dtype. Any other operator runs once, and if its result has the real default dtype, it
runs again on arguments that have been cast.
"""

from collections.abc import Callable
from typing import Any

import torch

real_default = torch._C.get_default_dtype
_finfo = torch.finfo

_ALWAYS = """empty zeros ones rand randn eye empty_strided empty_permuted linspace logspace range
    scalar_tensor bartlett_window blackman_window hamming_window hann_window kaiser_window
    fft_fftfreq fft_rfftfreq"""
# These give floating-point numbers for whole ones, or where they are given a Python float.
_PROMOTING = """add sub mul div pow true_divide divide multiply subtract rsub where floor_divide
    remainder fmod clamp clip clamp_min clamp_max reciprocal sqrt rsqrt exp exp2 expm1 log log2
    log10 log1p logit logsumexp sigmoid sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh
    atanh arcsin arccos arctan arctan2 arcsinh arccosh arctanh sinc erf erfc erfinv lgamma digamma
    polygamma mvlgamma i0 angle deg2rad rad2deg xlogy ldexp copysign trapz trapezoid
    pairwise_distance cumulative_trapezoid cov corrcoef __add__ __radd__ __sub__ __rsub__ __mul__
    __rmul__ __truediv__ __rtruediv__ __rdiv__ __pow__ __rpow__ __floordiv__ __rfloordiv__ __mod__
    __rmod__"""
# These compare whole numbers with a Python float in the default dtype.
_COMPARING = """eq ne lt le gt ge not_equal less less_equal greater greater_equal __eq__ __ne__
    __lt__ __le__ __gt__ __ge__"""

FACTORIES = frozenset(_ALWAYS.split())
FROM_DATA = frozenset(["tensor", "as_tensor", "asarray", "full", "arange", "sparse_coo_tensor"])
COMPARISONS = frozenset(_COMPARING.split())
AFFECTED = FACTORIES | FROM_DATA | COMPARISONS | {*_PROMOTING.split(), "normal", "result_type"}
AFFECTED |= {name for name in (*dir(torch._C._special), *dir(torch._C._fft)) if name[0] != "_"}
_COMPLEX = {torch.float16: torch.complex32, torch.float64: torch.complex128}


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
        is_an_overload = isinstance(function, torch._ops.OpOverload)
        name = getattr(function.overloadpacket if is_an_overload else function, "__name__", "")
        kwargs = kwargs or {}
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
        if name in COMPARISONS:
            if len(args) == 2 and isinstance(args[1], float):
                args = args[0].to(self.dtype), args[1]
            return function(*args, **kwargs)
        result = function(*args, **kwargs)
        if name == "result_type":
            return self._instead_of(result) or result
        dtype = self._instead_of(result.dtype) if isinstance(result, torch.Tensor) else None
        if dtype is None:
            return result
        if name in FROM_DATA:
            return function(*args, **{**kwargs, "dtype": dtype})
        first = 1 if name == "where" else 0  # its condition stays as it is
        cast = [self._as_float(value, name) for value in args[first:]]
        return function(*args[:first], *cast, **kwargs).to(dtype)

    def _instead_of(self, dtype: Any) -> Any:
        """What would have come out in place of this dtype, if it came from the default."""
        # Fake tensors ask Python for the default, and so have the imitated one already.
        if dtype == real_default() or dtype == self.dtype:
            return self.dtype
        return _COMPLEX.get(self.dtype, torch.complex64) if dtype.is_complex else None

    def _as_float(self, value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(self.dtype)
        if name == "where" and isinstance(value, float):
            return torch.scalar_tensor(value, dtype=self.dtype)
        return value


def getter_for(dtype: Any, ask_this_thread: Callable[[], Any]) -> Callable[[], Any]:
    """What `torch.get_default_dtype` is to a thread that imitates `dtype`."""

    def get_default_dtype() -> Any:
        return dtype if torch.compiler.is_dynamo_compiling() else ask_this_thread()

    return get_default_dtype


def finfo_for(dtype: Any, ask_this_thread: Callable[[], Any]) -> Callable[..., Any]:
    """What `torch.finfo` is to a thread that imitates `dtype`."""
    get_default_dtype = getter_for(dtype, ask_this_thread)

    def finfo(type: Any = None) -> Any:
        return _finfo(get_default_dtype() if type is None else type)

    return finfo
