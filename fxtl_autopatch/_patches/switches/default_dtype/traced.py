"""A torch function mode that gives one thread the results of another default dtype.

Torch consults the default dtype where no argument has a floating-point dtype. A factory is then
told the dtype. Any other operator runs once, and if it makes floating-point numbers out of whole
ones, it runs again with its first operand cast. Torch's own type promotion does the rest.

No result depends on what the real default is, for another thread may change that at any moment.
Dynamo traces this file into compiled graphs, so it uses nothing else of this package.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

real_default = torch._C.get_default_dtype
_finfo, _range = torch.finfo, torch.range
_C, _Overload, _Packet = torch._C, torch._ops.OpOverload, torch._ops.OpOverloadPacket

# Every operator's name. Conversions such as `x.float()` and `x.to(y)` are not among them.
_SPACES = _C._VariableFunctions, _C._nn, _C._special, _C._fft, _C._linalg, torch.nn.functional
_ARITHMETIC = "add sub mul div truediv floordiv mod pow"
_OPERATORS = {name for space in _SPACES for name in dir(space) if not name.startswith("__")}
_OPERATORS |= {f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r")}

# These have the default dtype whatever they are given. Those that draw must run only once.
_ALWAYS = """empty zeros ones rand randn eye empty_strided empty_permuted linspace logspace range
    scalar_tensor bartlett_window blackman_window hamming_window hann_window kaiser_window
    fft_fftfreq fft_rfftfreq from_file _make_dep_token _efficientzerotensor"""
FACTORIES = frozenset(_ALWAYS.split())
# These have it if a number that they are given is not whole.
FROM_NUMBERS = frozenset(["full", "arange"])
_MAY_BE_COMPLEX = ("full", "linspace", "logspace")
# These take a dtype from the data at this position.
FROM_DATA = {"tensor": 0, "as_tensor": 0, "asarray": 0, "sparse_coo_tensor": 1}
FROM_DATA |= {f"sparse_{kind}_tensor": 2 for kind in ("compressed", "csr", "csc", "bsr", "bsc")}
_BUILT_IN = frozenset(["torch._ops.aten"])
_ALWAYS_DOUBLE = ("bincount", "float_power")
# These compare whole numbers with a Python float in the default dtype, which no result shows.
_ORDERS = "eq ne lt le gt ge not_equal less less_equal greater greater_equal"
_IN_PLACE = {f"{name}_" for name in _ORDERS.split()}
_COMPARISONS = {*_ORDERS.split(), *_IN_PLACE, *[f"__{name}__" for name in _ORDERS.split()]}
_COMPARISONS |= {"isin", "bucketize", "searchsorted", "__contains__"}
# These compare any whole numbers in it, unless both tolerances are zero.
_TOLERANT = ("isclose", "allclose")
# These go through several operators, and leave whole numbers whole for the first few.
_SEVERAL = """gradient trapz trapezoid cumulative_trapezoid cov corrcoef ldexp softsign
    pairwise_distance local_response_norm cosine_embedding_loss margin_ranking_loss
    triplet_margin_loss triplet_margin_with_distance_loss"""
_IN_STEPS = frozenset(_SEVERAL.split())
_COMPLEX = {torch.float16: torch.complex32, torch.float64: torch.complex128}
# Torch 2.6 will not trace `is_quantized` in the backward of a custom function.
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
_AFFECTED = frozenset([*_OPERATORS, *FACTORIES, *FROM_DATA, *_COMPARISONS])


def _is_whole(dtype: Any) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _like(dtype: Any, own: Any) -> Any:
    """`own`, or the complex dtype that goes with it if `dtype` is complex."""
    return _COMPLEX.get(own, torch.complex64) if dtype.is_complex else own


def _is_numpys(value: Any) -> bool:
    """Or a like array's. Dynamo cannot ask this of every value, and has made tensors of these."""
    if torch.compiler.is_dynamo_compiling() or isinstance(value, torch.Tensor):
        return False
    return hasattr(value, "dtype")


def _is_the_default_type(value: Any) -> bool:
    """In `x.type(torch.Tensor)`, that class stands for the default dtype."""
    return value is torch.Tensor or (isinstance(value, str) and value == "torch.Tensor")


def _dtype_of(number: Any) -> Any:
    """To an operator, NumPy's scalars are plain numbers."""
    kind = getattr(number.dtype, "kind", "") if _is_numpys(number) else ""
    if isinstance(number, complex) or kind == "c":
        return torch.complex64
    if isinstance(number, (float, torch.SymFloat)) or kind == "f":
        return torch.float32
    return number.dtype if isinstance(number, torch.Tensor) else torch.int64


def _decides_the_dtype(value: Any) -> bool:
    """Whether this argument gives the result its dtype, so that the default does not."""
    if isinstance(value, torch.Tensor):
        return bool(not _is_whole(value.dtype) or value.dtype in _QUANTIZED)
    if isinstance(value, (list, tuple)):
        return any(_decides_the_dtype(item) for item in value)
    return isinstance(value, torch.dtype) or (_is_numpys(value) and getattr(value, "ndim", 0) > 0)


def _dtypes_in(data: Any, own: Any, found: Any) -> list[Any]:
    """The dtypes that `torch.tensor` sees in nested data, apart from those of whole numbers."""
    if isinstance(data, torch.Tensor) or _is_numpys(data):
        return [] if _is_whole(_dtype_of(data)) else [torch.as_tensor(data).dtype]
    if isinstance(data, (int, float, complex, torch.SymInt, torch.SymFloat)):
        return [] if _is_whole(_dtype_of(data)) else [_like(_dtype_of(data), own)]
    if not isinstance(data, Sequence):
        return [found]
    plain = [own] if any(type(item) is float for item in data) else []
    others = [item for item in data if type(item) is not float and type(item) is not int]
    return plain + [dtype for item in others for dtype in _dtypes_in(item, own, found)]


def _promoted(dtypes: list[Any]) -> Any:
    result = dtypes[0]
    for dtype in dtypes:
        result = result if dtype == result else torch.promote_types(result, dtype)
    return result


def explanation(own: Any, trouble: str) -> str:
    return (
        f"fxtl_autopatch: this thread's default dtype is {own}, but the process's is "
        f"{real_default()}, {trouble}. Pass dtype= where a tensor is made, and convert whole "
        "numbers to a floating-point dtype before you compute with them."
    )


class Imitation(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    dtype: Any = None  # None once it is over, for a helper may still have it on its stack

    def __init__(self, call_custom_operator: Callable[..., Any]) -> None:
        super().__init__()
        self.call_custom_operator = call_custom_operator

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        own, kwargs = self.dtype, kwargs or {}
        if own is None:
            return function(*args, **kwargs)
        packet = function.overloadpacket if isinstance(function, _Overload) else function
        if isinstance(packet, _Packet) and packet.__module__ not in _BUILT_IN:
            if torch.compiler.is_dynamo_compiling() or types:
                return function(*args, **kwargs)
            return self.call_custom_operator(function, packet._qualified_op_name, args, kwargs)
        name = getattr(packet, "__name__", "")
        if name == "type" and any(_is_the_default_type(x) for x in (*args, *kwargs.values())):
            return args[0].to("cpu", own)
        if name not in _AFFECTED and not isinstance(packet, _Packet):
            return function(*args, **kwargs)
        if name in _IN_STEPS and not torch.compiler.is_dynamo_compiling():
            tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
            if any(_is_whole(tensor.dtype) for tensor in tensors):
                with _EachStep(own):
                    return function(*args, **kwargs)
        return _call(function, packet, args, kwargs, own)


class _EachStep(TorchDispatchMode):  # type: ignore[misc]
    """Sees the operators that another one is made of, which a torch function mode does not."""

    def __init__(self, own: Any) -> None:
        super().__init__()
        self.own = own

    def __torch_dispatch__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _call(function, function.overloadpacket, args, kwargs, self.own)


def _call(function: Any, packet: Any, args: Any, kwargs: Any, own: Any) -> Any:
    """What `function` gives if `own` is the default. `packet` has all of its overloads."""
    name = packet.__name__
    operands = [*args, *[value for key, value in kwargs.items() if key != "out"]]
    is_a_factory = name in FACTORIES or name in FROM_NUMBERS
    if kwargs.get("dtype") is not None or name in _ALWAYS_DOUBLE:
        return function(*args, **kwargs)
    if name in FROM_DATA:
        return _from_data(function, args, kwargs, FROM_DATA[name], own)
    if not is_a_factory and _decides_the_dtype(operands):
        return function(*args, **kwargs)
    asked = [_like(_dtype_of(x), own) for x in operands if not _is_whole(_dtype_of(x))]
    # Complex if one of the numbers is. But `1j / x` begins with the reciprocal of `x` alone.
    dtype = own if name in ("__rdiv__", "__rtruediv__") else _promoted([own, *asked])
    if is_a_factory or name == "normal":
        if kwargs.get("out") is None and (asked or name not in FROM_NUMBERS):
            if name == "full" and dtype == torch.complex32:
                dtype = torch.complex64
            kwargs = {**kwargs, "dtype": dtype if name in _MAY_BE_COMPLEX else own}
        return function(*args, **kwargs)
    if name == "where" and asked:  # its first operand is the condition
        args = [_as_tensor(value, own, operands[0].device) for value in args]
        kwargs = {key: _as_tensor(value, own, operands[0].device) for key, value in kwargs.items()}
        return packet(*args, **kwargs)
    if name in _COMPARISONS and asked:
        result = _with_first_cast(function, args, kwargs, dtype)
        return args[0].copy_(result) if name in _IN_PLACE else result
    if name in _TOLERANT and not _has_no_tolerance(*args, **kwargs):
        return function(*[tensor.to(own) for tensor in args[:2]], *args[2:], **kwargs)
    if _decides_the_dtype(kwargs.get("out")) and any(_holds_a_tensor(x) for x in operands):
        # Only a run without `out` shows whether the numbers are computed in the default dtype.
        others = {key: value for key, value in kwargs.items() if key != "out"}
        found = _dtype_in_result(_on_whole_numbers(packet, args, others, own, dtype))
        if found == _like(found, own):
            return _with_first_cast(function, args, kwargs, dtype)
        return function(*args, **kwargs)
    return _on_whole_numbers(function, args, kwargs, own, dtype)


def _has_no_tolerance(
    input: Any, other: Any, rtol: Any = 1, atol: Any = 1, *_: Any, **__: Any
) -> Any:
    return rtol == 0 and atol == 0


def _in_the_real_dtype(function: Any, args: Any, kwargs: Any, own: Any) -> Any:
    """Torch can do less in half precision, so an error may be due to another thread's dtype."""
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        if real_default() not in (own, torch.float32, torch.float64):
            error.args = (f"{error}\n{explanation(own, 'in which this call was tried first')}",)
        raise


def _from_data(function: Any, args: Any, kwargs: Any, position: int, own: Any) -> Any:
    result = _in_the_real_dtype(function, args, kwargs, own)
    if _is_whole(result.dtype):
        return result
    named = [kwargs[key] for key in ("data", "obj", "values") if key in kwargs]
    data = args[position] if position < len(args) else named
    # Later versions of `asarray` take a buffer's dtype from its format, as this trial shows.
    is_a_buffer = isinstance(data, (array, memoryview)) and function is torch.asarray
    if is_a_buffer and _is_whole(function(array("b", bytes(8))).dtype):
        return result
    dtype = _promoted(_dtypes_in(data, own, result.dtype) or [own])
    if dtype == result.dtype and not torch.compiler.is_dynamo_compiling():
        return result
    return function(*args, **{**kwargs, "dtype": dtype})


def _on_whole_numbers(function: Any, args: Any, kwargs: Any, own: Any, dtype: Any) -> Any:
    result = _in_the_real_dtype(function, args, kwargs, own)
    found = _dtype_in_result(result)
    # Dynamo's fake tensors ask Python for the default, and hide what the graph would do.
    if _is_whole(found) or (found == own and not torch.compiler.is_dynamo_compiling()):
        return result
    again = _with_first_cast(function, args, kwargs, dtype)
    # If the cast makes no difference, the operator has a dtype of its own, as `dequantize` does.
    return again if _dtype_in_result(again) == _like(found, own) else result


def _dtype_in_result(result: Any) -> Any:
    first = result[0] if isinstance(result, (list, tuple)) and len(result) > 0 else result
    if isinstance(first, torch.Tensor):
        return first.dtype
    return first if isinstance(first, torch.dtype) else torch.int64


def _as_tensor(value: Any, own: Any, device: Any) -> Any:
    if isinstance(value, torch.Tensor) or _is_whole(_dtype_of(value)):
        return value
    return torch.scalar_tensor(value, dtype=_like(_dtype_of(value), own), device=device)


def _with_first_cast(function: Any, args: Any, kwargs: Any, dtype: Any) -> Any:
    """The other operands stay as they are, for they may be indices, masks or counts."""
    values = [*args, *kwargs.values()]
    places = [i for i, value in enumerate(values) if _holds_a_tensor(value)]
    if not places:  # as in `torch.div(1, 3)`
        values[0] = torch.scalar_tensor(values[0], dtype=dtype)
    elif isinstance(values[places[0]], torch.Tensor):
        values[places[0]] = values[places[0]].to(dtype)
    else:
        values[places[0]] = [tensor.to(dtype) for tensor in values[places[0]]]
    keywords = {key: values[len(args) + place] for place, key in enumerate(kwargs)}
    try:
        return function(*values[: len(args)], **keywords)
    except RuntimeError as error:
        error.args = (f"{error}\n{explanation(dtype, 'so an operand was converted')}",)
        raise


def _holds_a_tensor(value: Any) -> bool:
    first = value[0] if isinstance(value, (list, tuple)) and len(value) > 0 else value
    return isinstance(first, torch.Tensor)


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


def range_for(dtype: Any, ask_this_thread: Callable[[], Any]) -> Callable[..., Any]:
    """What `torch.range`, which no mode sees, is to a thread that imitates `dtype`."""
    get_default_dtype = getter_for(dtype, ask_this_thread)

    def range(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dtype") is None and kwargs.get("out") is None:
            kwargs["dtype"] = get_default_dtype()
        return _range(*args, **kwargs)

    return range
