"""The races of default_dtype, its checks for harm and its known limits."""

import functools
import sys
import threading
import weakref
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxtl_autopatch._patches.switches.default_dtype.race import default_dtype
from fxtl_autopatch._races.harness import (
    TIMEOUT,
    Gate,
    Worker,
    during,
    expect,
    need,
    start,
    wait,
)
from fxtl_autopatch._races.libraries import library
from fxtl_autopatch._races.work import inside
from patches.scenarios import Scenarios
from patches.shared.devices import on_devices
from patches.shared.dtypes import evaluate

scenarios = Scenarios("default_dtype")


def every_operator():
    """The dtype and the values that each of torch's functions gives for whole numbers."""
    whole, found = torch.arange(1001, 1005).reshape(2, 2), {}
    skipped = ("empty", "rand", "set_", "from_", "sparse", "quant", "nest", "get_", "as_str")
    for space in (torch, torch.special, torch.fft, torch.linalg, torch.Tensor):
        for function in torch.overrides.get_overridable_functions().get(space, ()):
            name = getattr(function, "__name__", "")
            if name.endswith("_") and not name.endswith("__"):
                continue
            if any(
                word in name
                for word in (
                    *skipped,
                    "__i",
                    "__del",
                    "resize",
                    "ctc",
                    "bernoulli",
                    "sym_",
                    "lstsq",
                )
            ):
                continue
            for form, arguments in enumerate([(), (whole + 1,), (0.3,), (0.3j,)]):
                with suppress(Exception):
                    value = function(whole.clone(), *arguments)
                    if type(value) is torch.Tensor:
                        key = space.__name__, name, form
                        found[key] = value.dtype, str(value.tolist())
    return found


def _imitation_is_exact(dtype, evaluate=evaluate):
    def scoped():
        with default_dtype(dtype):
            gate.stop()
            return evaluate()

    gate = Gate(armed=False)
    wanted = scoped()
    first, gate = Gate(), Gate()
    holder = start(inside(lambda: default_dtype(torch.float32))(first), first)
    worker = start(scoped, gate)
    expect(torch.ones(1).dtype == torch.float32, "the first thread got another's dtype")
    gate.opened.set()
    found = worker.result()
    first.opened.set()
    holder.result()
    wrong = {
        key: (found.get(key), value) for key, value in wanted.items() if found.get(key) != value
    }
    expect(not wrong, f"the imitation differs: {wrong}")
    expect("__new__" not in vars(torch.Tensor), "the imitation was left in place")


for _dtype in (torch.bfloat16, torch.float64):
    scenarios.race("another's dtype", name=f"imitation_of_{str(_dtype)[6:]}")(
        lambda dtype=_dtype: _imitation_is_exact(dtype)
    )


scenarios.race("another's dtype", name="imitation_of_every_operator")(
    lambda: _imitation_is_exact(torch.float64, every_operator)
)


def numpy_scalars():
    whole, found = torch.arange(1000, 1003), {}
    for number in (numpy.float64(0.1), numpy.float32(0.1), numpy.int64(7)):
        values = whole * number, whole / number, whole > number + 1000, whole.clamp(min=number)
        found[repr(number)] = [(value.dtype, value.tolist()) for value in values]
    sized = torch.Tensor(numpy.prod([2, 3]), 4), torch.Tensor(size=(2, 3)), torch.Tensor(whole)
    return found | {"sizes": [(value.dtype, value.shape) for value in sized]}


def constructors():
    values = {
        "csr": torch.sparse_csr_tensor([0, 1], [0], values=[0.1], size=(1, 1)).to_dense(),
        "nested": torch.nested.nested_tensor([[0.1]])[0],
        "jagged": torch.nested.nested_tensor([[0.1]], layout=torch.jagged).values(),
        "buckets": torch.bucketize(1001.3, torch.arange(999, 1005)),
        "list": torch._foreach_sqrt([torch.arange(3)])[0],
    }
    return {name: (value.dtype, value.tolist()) for name, value in values.items()}


def backwards(device="cpu"):
    """What each kind of code gets that a backward runs."""

    def block(x):
        with default_dtype(torch.float32):  # as in a layer that makes a table
            made.append(torch.ones(1).dtype)
        made.append(((torch.arange(3) / 7).tolist(), torch.get_default_dtype()))
        return (x * torch.tensor([0.1] * 4).to(x.device)).sin()

    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: block(gradient))

    def hooked(x):
        (y := x.clone()).register_hook(block)
        return y

    found = {}
    for name, run in {
        "reentrant": lambda x: checkpoint(block, x, use_reentrant=True),
        "not reentrant": lambda x: checkpoint(block, x, use_reentrant=False),
        "function": Custom.apply,
        "hook": hooked,
    }.items():
        made, x = [], torch.ones(4, device=device, requires_grad=True)
        run(run(x)).sum().backward()
        if name != "reentrant":
            made.append(torch.autograd.grad(run(x).sum(), x)[0].tolist())
        found[name] = made, x.grad.tolist(), torch.ones(1).dtype
    return found


def compiled_forms():
    """Dynamo traces the mode, and must get through each of its branches."""

    def forms(whole, x):
        return [
            *(whole.sqrt(), 7 / whole, whole > 1000.5, whole * 0.1, whole.float(), whole + whole),
            *(torch.where(whole > 1000, 0.1, 0.2), torch.full((2,), 0.1), torch.arange(3)),
            *(
                torch.tensor([[1, 0.1]]),
                torch.tensor([1]),
                torch.as_tensor(x),
                torch.zeros(2, 3),
            ),
            *(torch.cat([whole, whole]), torch.isclose(whole, whole + 1), x.view(-1, 1).sum(0)),
            *(torch.ops.aten.div.Tensor(whole, 3), torch.ops.aten.add(x, x), torch.trapezoid(x)),
            *(torch.eye(2), torch.arange(0, 1, 0.25), torch.linspace(0, 1, 5), torch.rand(2) * 0),
            *(torch.zeros(x.shape[0] + 1), whole / x.shape[0], nn.functional.relu(x)),
        ]

    found, arguments = {}, (torch.arange(1000, 1003), torch.ones(3))
    for dynamic in (False, True):
        torch._dynamo.reset()
        run = torch.compile(forms, backend="aot_eager", fullgraph=True, dynamic=dynamic)
        found |= {(dynamic, n): (x.dtype, x.tolist()) for n, x in enumerate(run(*arguments))}
    return found


def bodies_of_operators():
    """Dynamo traces these, even for an eager call."""

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * (torch.arange(4) / 3)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * (torch.arange(4) / 7)

    torch._dynamo.reset()
    whole, x, values = torch.arange(4), torch.ones(4, requires_grad=True), []
    if torch.__version__ >= "2.6":  # see docs/limits.md
        from torch.nn.attention.flex_attention import flex_attention

        values += [torch.cond(torch.tensor(True), lambda i: i / 3, lambda i: i / 7, (whole,))]
        query = torch.arange(256.0).reshape(1, 1, 16, 16).sin()
        values += [flex_attention(query, query, query, lambda s, b, h, i, j: s + (i - j) / 3)]
    scaled = torch.compile(lambda x: Scaled.apply(x), backend="aot_eager", fullgraph=True)
    values += torch.autograd.grad(scaled(x).sum(), x)
    return {number: (value.dtype, value.tolist()) for number, value in enumerate(values)}


def compiled_backward():
    def block(x):
        return (x * (torch.arange(4) / 7) + torch.full((4,), 0.1) + torch.Tensor([0.1])).sin()

    torch._dynamo.reset()
    run, x = torch.compile(block, backend="aot_eager"), torch.ones(4, requires_grad=True)
    checkpoint(run, x, use_reentrant=True).sum().backward()
    return {"gradient": x.grad.tolist()}


@functools.cache
def _custom_operator():
    @torch.library.custom_op("dtypes::add", mutates_args=())
    def add(whole: torch.Tensor, scale: float = 2.0) -> torch.Tensor:
        return whole / 7 + torch.ones(1) * scale

    add.register_fake(lambda whole, scale=2.0: whole / 7)
    return add


def custom_operators():
    add, whole = _custom_operator(), torch.arange(3)
    with torch.device("cpu"):
        values = [add(whole, scale=0.1)]
    torch._dynamo.reset()
    in_a_graph = torch.compile(lambda x: add(x) > 2.2, backend="aot_eager", fullgraph=True)
    values += add(whole), torch.ops.dtypes.add(whole), in_a_graph(whole)
    return {place: (value.dtype, value.tolist()) for place, value in enumerate(values)}


_WORK = numpy_scalars, constructors, backwards, compiled_forms, compiled_backward, custom_operators
_WORK += (bodies_of_operators,)


for _work in _WORK:
    for _dtype in (torch.bfloat16, torch.float64):
        _name = f"{_work.__name__}_in_imitated_{str(_dtype)[6:]}"
        scenarios.race("another's dtype", name=_name)(
            functools.partial(_imitation_is_exact, _dtype, _work)
        )


@scenarios.race("another's dtype")
@on_devices
def imitation_reaches_device_threads(stand_in):
    _imitation_is_exact(torch.float64, lambda: backwards(stand_in.DEVICES[1]))


@scenarios.as_on_stock()
def finished_task_has_no_claim_on_the_dtype():
    def made():
        return torch.ones(1).dtype

    found, pool, other = [], ThreadPoolExecutor(1), ThreadPoolExecutor(1)
    pool.submit(torch.set_default_dtype, torch.float64).result(TIMEOUT)
    other.submit(torch.set_default_dtype, torch.float16).result(TIMEOUT)
    found += made(), torch._C.get_default_dtype(), pool.submit(made).result(TIMEOUT)
    torch.set_default_dtype(torch.float32)
    pool.submit(torch.set_default_dtype, torch.float64).result(TIMEOUT)
    torch.set_default_dtype(torch.bfloat16)
    return *found, made(), pool.submit(made).result(TIMEOUT)


@scenarios.race("another's dtype")
def dtype_that_a_hook_sets_outlasts_the_backward():
    def work():
        x = torch.ones(1, requires_grad=True)
        x.register_hook(lambda _: torch.set_default_dtype(torch.float64))
        x.sum().backward()
        gate.stop()
        return torch.ones(1).dtype

    torch.set_default_dtype(torch.float32)
    gate = Gate()
    found = during(gate, work, lambda: torch.ones(1).dtype)
    expect(found == (torch.float64, torch.float32), "a thread got another's dtype")


@scenarios.when_patched()
def lightning_steps_beside_an_idle_pool_are_not_imitated():
    """However the function that enters the step is named. The building of a model is imitated."""

    def dtypes_in(context):
        with context:
            return torch._C.get_default_dtype(), torch.ones(1).dtype

    def forward(plugin):
        return dtypes_in(plugin.module_init_context())

    pool = ThreadPoolExecutor(1)
    pool.submit(lambda: nn.Linear(2, 2)(torch.ones(2))).result(TIMEOUT)
    for package in ("lightning.pytorch", "lightning.fabric"):
        plugins = library(f"{package}.plugins")
        for plugin, dtype in (
            (plugins.DoublePrecision(), torch.float64),
            (plugins.HalfPrecision("bf16-true"), torch.bfloat16),
            (plugins.FSDPPrecision("bf16-true"), torch.bfloat16),
        ):
            expect(dtypes_in(plugin.forward_context()) == (dtype, dtype), "a step was imitated")
            plugins.FSDPPrecision("bf16-mixed").forward_context()
            expect(forward(plugin) == (torch.float32, dtype), "a model was built in the real dtype")


@scenarios.when_patched()
def thread_that_ends_takes_its_mode_off_the_stack():
    """If that is left to C++, it happens after the join, and may abort the process as it exits."""

    def work():
        torch.set_default_dtype(torch.float64)
        (imitation,) = torch.overrides._get_current_function_mode_stack()
        return weakref.ref(imitation, lambda _: dropped.append(threading.get_ident()))

    torch.set_default_dtype(torch.float32)
    sys.setswitchinterval(TIMEOUT)  # so that the thread cannot run again before the check
    for _ in range(20):
        dropped = []
        threading.Thread.join(worker := Worker(work), TIMEOUT)
        expect(dropped == [worker.ident], "the mode outlived its thread")
        torch.set_default_dtype(torch.float16)
        torch.set_default_dtype(torch.bfloat16)


def _makes_ones():
    return torch.ones(2)


@scenarios.race("another's dtype")
def torchscript_beside_another_dtype():
    def call():
        with default_dtype(torch.float64):
            gate.stop()
            try:
                return str(scripted().dtype)
            except RuntimeError as error:
                return str(error)

    def scoped(gate):
        return inside(lambda: default_dtype(torch.float16))(gate)

    scripted, first, gate = need(torch.jit, "script")(_makes_ones), Gate(), Gate()
    holder, caller = start(scoped(first), first), start(call, gate)
    expect(torch.ones(1).dtype == torch.float16, "the first thread got another's dtype")
    gate.opened.set()
    expect("Pass dtype=" in caller.result(), "TorchScript silently used the wrong dtype")
    first.opened.set()
    holder.result()


@scenarios.race("another's dtype")
def scope_that_ends_under_an_equal_one():
    def first():
        with default_dtype(torch.float64):
            gate.stop()
        return torch.ones(1).dtype

    def second():
        with default_dtype(torch.float64):
            gate.opened.set()
            return worker.result(), torch.ones(1).dtype

    gate = Gate()
    worker = start(first, gate)
    expect(second() == (torch.float32, torch.float64), "a thread got another's dtype")
    expect(torch.ones(1).dtype == torch.float32, "another's dtype stayed")


@scenarios.as_on_stock()
def bare_calls_still_set_the_dtype_for_everyone():
    def made():
        return torch.ones(1).dtype, Worker(lambda: torch.ones(1).dtype).result()

    Worker(lambda: torch.set_default_dtype(torch.float16)).result()
    found = [made()]
    torch.set_default_dtype(torch.float64)
    found.append(made())
    Worker(lambda: torch.set_default_dtype(torch.bfloat16)).result()
    return *found, made()


@scenarios.as_on_stock()
def helper_sets_the_dtype_once_its_parent_is_waiting():
    waits_in = {"result": threading.Event(), "join": threading.Event()}

    def helper(dtype, method):
        wait(waits_in[method])
        torch.set_default_dtype(dtype)

    def watch(frame, event, _):
        if frame.f_code.co_name in waits_in and frame.f_globals["__name__"] != Worker.__module__:
            waits_in[frame.f_code.co_name].set()

    torch.set_default_dtype(torch.float64)
    sys.setprofile(watch)
    pool = ThreadPoolExecutor(1)
    pool.submit(helper, torch.float16, "result").result(TIMEOUT)
    found = torch.ones(1).dtype
    Worker(lambda: helper(torch.bfloat16, "join")).result()
    return found, torch.ones(1).dtype


@scenarios.race("default_dtype state changed")
def compile_ends_beside_an_imitation():
    from fxtl_autopatch._races.work import backend

    def other():
        torch.set_default_dtype(torch.float64)
        gate.opened.set()
        compiling.result()
        return Worker(int).result()

    torch.set_default_dtype(torch.float32)
    gate, last = Gate(), Gate()
    compiling = start(backend(gate), gate)
    found = during(last, lambda: (other(), last.stop()), lambda: torch.ones(1).dtype)[1]
    expect(found == torch.float32, "the process got another's dtype")


@scenarios.limit("another thread's dtype")
def layer_built_beside_a_dtype_scope():
    gate = Gate()
    doubles = inside(lambda: default_dtype(torch.float64))
    layer = during(gate, doubles(gate), lambda: torch.nn.Linear(2, 2))[1]
    expect(layer.weight.dtype == torch.float32, "a layer got another thread's dtype")


@scenarios.race("another's dtype")
def each_pool_keeps_its_initializers_dtype():
    dtypes = [torch.float64, torch.bfloat16]
    pools = [
        ThreadPoolExecutor(1, initializer=torch.set_default_dtype, initargs=(d,)) for d in dtypes
    ]
    found = [pool.submit(lambda: torch.ones(1).dtype).result(TIMEOUT) for pool in pools * 2]
    expect(found == dtypes * 2, "a pool got another's dtype")


@scenarios.as_on_stock()
def the_latest_dtype_holds_after_a_late_wait():
    def finished(dtype):
        future = pool.submit(torch.set_default_dtype, dtype)
        futures.wait([future], TIMEOUT)
        return future

    pool, found = ThreadPoolExecutor(1), []
    torch.set_default_dtype(torch.float32)
    task = finished(torch.float64)
    torch.set_default_dtype(torch.float32)
    task.result(TIMEOUT)
    found.append(torch.ones(1).dtype)
    for order in (list, reversed):
        torch.set_default_dtype(torch.float32)
        for task in order([finished(torch.float64), finished(torch.bfloat16)]):
            task.result(TIMEOUT)
        found.append(torch.ones(1).dtype)
    torch.set_default_dtype(torch.float32)
    for task in [finished(torch.float64), finished(torch.float32)]:
        task.result(TIMEOUT)
    return found, torch.ones(1).dtype
