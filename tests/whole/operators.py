"""Runs torch's own list of operators, `op_db`, under a real and an imitated default dtype.

    python tests/whole/operators.py [--samples N] [--floats] [NAME ...]

Each operator gets whole numbers, in its samples' forms and with Python's floats for operands. Each
factory is called without its dtype. The imitation must give the real dtype's result bit for bit, or
raise an error that names the cause. `--floats` adds floating-point samples and their backwards.
"""

import argparse
import json
import sys
import warnings
from array import array
from collections import Counter, deque
from itertools import islice

import numpy
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves, tree_map

from fxtl_autopatch._patches.switches.default_dtype._imitating import imitate

# A thread's dtype, and the process's.
PAIRS = [
    (torch.float64, torch.float32),
    (torch.bfloat16, torch.float32),
    (torch.float16, torch.float64),
    (torch.float32, torch.bfloat16),
]

# Autograd never gives it whole numbers. With those, only the sign of a zero would differ.
LEFT_OUT = ("native_dropout_backward",)
# Each factory is tried with each of these.
FACTORY_ARGUMENTS = """
(); (5,); (3, 4); ((2, 3),); (0.1,); (0.1j,); (1, 9); (0.1, 9.7); (0.1, 9.7, 0.7); (0.1, 9.7, 7)
(0, 1j, 7); (0, 9, (3,)); (9, (3,)); (0.1, 2.0, (3,)); ((2,), 0.1); ((2,), 1); ((2,), 0.1j)
((2,), 3e38); ((2,), 1e300); ((2,), np.float32(0.1)); ((2,), np.int64(1)); (np.float64(2.5),)
((2,), torch.tensor(0.1, dtype=torch.float32)); (np.int64(3),); (np.float32(2.5),); ((2, 3), (3, 1))
((2, 3), (1, 0)); ([],); ([[]],); ([1, 0.1],); ([[0.1], [2.0]],); ([[True]],); ([0.1, 1j],)
([np.float16(1), 0.1],); ([0.1, np.float32(1)],); ([np.float32(1), 1],); ([np.int32(1), 0.1],)
([0.1, torch.ones((), dtype=torch.float16)],); ([torch.ones(1, dtype=torch.float32)],)
(np.ones(2, "float32"),); (np.array(0.1),); (range(3),); (deque([0.1]),); (array("f", [0.1, 0.2]),)
([[0]], [0.1]); ([[0]], [1]); ([[0]], np.ones(1, "float32")); (torch.tensor([[0]]), [0.1], (2,))
([0, 1], [0], [0.1]); ([0, 1], [0], [1]); ([0, 1], [0], [[[0.1]]]); (sys.executable, False, 2)
"""


def is_whole(value):
    return torch.is_tensor(value) and not (value.is_floating_point() or value.is_complex())


def samples(op, dtype, count, **options):
    """Spread over the operator's samples, of which the first are often empty."""
    if dtype not in op.supported_dtypes("cpu"):
        return []
    found = list(islice(op.sample_inputs("cpu", dtype, **options), 8 * count))
    return [((s.input, *s.args), s.kwargs) for s in found[:: -max(1, len(found) // count)][:count]]


def calls(op, count):
    """The forms in which the operator may consult the default dtype."""
    for dtype in (torch.int64, torch.bool):
        for args, kwargs in samples(op, dtype, count):
            kwargs = {key: value for key, value in kwargs.items() if key != "dtype"}
            yield op.op, args, kwargs
    for args, kwargs in samples(op, torch.int64, 2):
        if not is_whole(args[0]) or args[0].layout != torch.strided:
            continue
        large = args[0] * 37 + 1001  # more digits than half precision has
        if op.name.startswith("special.") or "pow" in op.name or len(args) < 3:
            yield op.op, (large, *args[1:]), kwargs
        if len(args) > 1 and is_whole(args[1]):
            for function in filter(None, (op.op, op.inplace_variant, op.operator_variant)):
                yield function, (large, 1001.3, *args[2:]), kwargs
            yield op.op, (large, large + 1, *args[2:]), kwargs
            yield op.op, (1001.3, large, *args[2:]), kwargs
            yield op.op, (large, 0.3j, *args[2:]), kwargs
            yield op.op, (large.double(), *args[1:]), kwargs
            yield op.op, (args[0].bfloat16(), *args[1:]), kwargs
        if op.supports_out:
            yield op.op, args, kwargs | {"out": torch.empty(0, dtype=torch.float64)}
    for args, kwargs in samples(op, torch.float32, count) if takes_a_dtype(op) else ():
        yield op.op, args, {key: value for key, value in kwargs.items() if key != "dtype"}


def takes_a_dtype(op):
    return any("dtype" in kwargs for _, kwargs in samples(op, torch.float32, 1))


def factories():
    """Torch's list of constructors, and each operator that can make a tensor out of no other."""
    found = {function.__name__: function for function in _device_constructors()}
    for schema in torch._C._jit_get_all_schemas():
        space, _, name = schema.name.partition("::")
        types = {argument.name: str(argument.type) for argument in schema.arguments}
        if space == "aten" and {"dtype", "layout"} <= {*types} and "Tensor" not in str(types):
            found[f"aten.{name}"] = getattr(torch.ops.aten, name)
            found |= {name: getattr(torch, name)} if hasattr(torch, name) else {}
    # The imitation takes this one's place in `torch`, so it is looked up at each call.
    found["range"] = lambda *args: torch.range(*args)
    found |= {"Tensor": torch.Tensor, "Subclass": type("Subclass", (torch.Tensor,), {})}
    # These need a quantized dtype, or a GPU.
    return {n: f for n, f in found.items() if "quantized" not in n and "cudnn" not in n}


def factory_calls(function):
    names = {"np": numpy, "torch": torch, "sys": sys, "deque": deque, "array": array}
    for text in filter(None, map(str.strip, FACTORY_ARGUMENTS.replace("\n", ";").split(";"))):
        args = eval(text, names)
        if isinstance(function, type) and all(isinstance(x, int | numpy.integer) for x in args):
            yield lambda *sizes: function(*sizes).zero_(), args, {}
        else:
            yield function, args, {}


def everything(options):
    """Each operator's name, with its calls."""
    for name, function in factories().items():
        yield name, factory_calls(function)
    for op in op_db:
        if op.name not in LEFT_OUT:
            yield op.name, calls(op, options.samples)
            for dtype in (torch.float64, torch.bfloat16) if options.floats else ():
                found = samples(op, dtype, options.samples, requires_grad=op.supports_autograd)
                yield op.name, [(with_backward(op), *sample) for sample in found]


def with_backward(op):
    def call(*args, **kwargs):
        outputs = [x for x in tree_leaves(op.op(*args, **kwargs)) if torch.is_tensor(x)]
        inputs = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.requires_grad]
        if not (ends := [x for x in outputs if x.requires_grad]):
            return outputs
        seeds = [torch.full_like(x, 0.7) for x in ends]
        return outputs, torch.autograd.grad(ends, inputs, seeds, allow_unused=True)

    return call


def copied(value):
    if not torch.is_tensor(value):
        return value
    return value.detach().clone().requires_grad_(value.requires_grad)


def described(value):
    if not torch.is_tensor(value):
        return repr(value)
    if value.is_nested:
        return [described(part) for part in value.unbind()]
    if value._is_zerotensor() or (value.layout == torch.sparse_coo and not value._nnz()):
        return value.dtype, value.shape
    dense = value.detach().to_dense().resolve_conj().resolve_neg()
    flat = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).flatten()
    return value.dtype, value.shape, flat.view(torch.uint8).numpy().tobytes()


def outcome(call, real, own=None):
    function, args, kwargs = call
    args, kwargs = tree_map(copied, (args, kwargs))
    torch.default_generator.manual_seed(0)
    torch._C._set_default_dtype(real)
    imitate(own)
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        return "refused" if "fxtl_autopatch" in str(error) else "raised"
    finally:
        imitate(None)
        torch._C._set_default_dtype(torch.float32)
    return [described(value) for value in tree_leaves(result)]


def summary(found):
    return found if isinstance(found, str) else [str(value[0]) for value in found[:3]]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=3, help="for each operator and dtype")
    parser.add_argument("--floats", action="store_true")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # Memory that an operator leaves uninitialised is then filled with one value.
    torch.use_deterministic_algorithms(True, warn_only=True)
    counts, wrong, refused, affected, accepted = Counter(), {}, set(), set(), set()
    for name, todo in everything(options):
        for call in todo if name in (options.names or [name]) else ():
            for own, real in PAIRS:
                wanted, got = outcome(call, own), outcome(call, real, own)
                counts["calls"] += 1
                if got == "refused":
                    refused |= {(name, str(real))} if wanted != "raised" else set()
                elif got != wanted == "raised":
                    accepted.add(name)
                elif got != wanted:
                    forms = [x.dtype if torch.is_tensor(x) else x for x in call[1]], [*call[2]]
                    case = f"{own} beside {real}, {forms}: {summary(got)}, not {summary(wanted)}"
                    wrong.setdefault(name, []).append(case.replace("torch.", ""))
                elif name not in affected and "raised" != wanted != outcome(call, real):
                    affected.add(name)
    for name, cases in wrong.items():
        print(name, *list(dict.fromkeys(cases))[:4], sep="\n    ")
    # Accepted are the calls that succeed, though the real dtype would have raised an error.
    lists = {"affected": affected, "refused": refused, "accepted": accepted, "wrong": wrong}
    print(json.dumps({**counts} | {key: sorted(names) for key, names in lists.items()}))
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
