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
from collections import Counter
from itertools import islice

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

from fxtl_autopatch._patches.switches.default_dtype._imitating import imitate

# A thread's dtype, and the process's.
PAIRS = [
    (torch.float64, torch.float32),
    (torch.bfloat16, torch.float32),
    (torch.float16, torch.float64),
    (torch.float32, torch.bfloat16),
]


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
    counts, wrong, refused = Counter(), {}, set()
    for op in op_db:
        if options.names and op.name not in options.names:
            continue
        todo = list(calls(op, options.samples))
        for dtype in (torch.float64, torch.bfloat16) if options.floats else ():
            found = samples(op, dtype, options.samples, requires_grad=op.supports_autograd)
            todo += [(with_backward(op), *sample) for sample in found]
        counts["operators"] += bool(todo)
        for call in todo:
            for own, real in PAIRS:
                wanted, got = outcome(call, own), outcome(call, real, own)
                counts["calls"] += 1
                if got == "refused":
                    refused |= {op.name} if wanted != "raised" else set()
                elif got != wanted:
                    forms = [getattr(x, "dtype", type(x).__name__) for x in call[1]], [*call[2]]
                    case = f"{own} beside {real}, {forms}: {summary(got)}, not {summary(wanted)}"
                    wrong.setdefault(op.name, []).append(case.replace("torch.", ""))
                elif wanted != "raised" and wanted != outcome(call, real):
                    counts["calls that the default dtype changes"] += 1
    for name, cases in wrong.items():
        print(name, *list(dict.fromkeys(cases))[:4], sep="\n    ")
    print(json.dumps({**counts, "refused": sorted(refused), "wrong": sorted(wrong)}))
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
