"""The races that `check --device` adds. They run freely on an accelerator, one thread a device.

They are written for any device that has autograd threads. Without CUDA they use AOTAutograd in
Inductor's place, and leave out streams. They judge by generator offsets, launches and compile
counts as well as by values, so they can be tested on a pretend GPU whose kernels compute nothing.
"""

import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from . import harness
from .harness import TIMEOUT, Counting, Skip, Worker, expect, need, scenario, wait

THREADS = 3
device_type = "cuda"  # the runner sets it


def devices(count: int = THREADS) -> list[Any]:
    present = getattr(torch, device_type).device_count()
    return [torch.device(device_type, number % present) for number in range(count)]


def compiler(**options: object) -> Callable[[Any, Any], Any]:
    if device_type == "cuda":
        from torch._inductor.compile_fx import compile_fx

        return partial(compile_fx, config_patches=options)
    return torch._dynamo.lookup_backend("aot_eager")  # type: ignore[no-any-return]


def compiled(function: Any, **options: Any) -> Any:
    if device_type == "cuda":
        return torch.compile(function, **options)
    return torch.compile(function, backend="aot_eager")


def own_stream(device: Any) -> AbstractContextManager[object]:
    if device_type != "cuda":
        return nullcontext()
    torch.cuda.synchronize(device)
    return torch.cuda.stream(torch.cuda.Stream(device))  # type: ignore[no-any-return]


def data(seed: int, device: Any, *shape: int) -> Any:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape, generator=generator).to(device).requires_grad_()


def together(work: Callable[[int], Any], count: int = THREADS) -> list[Any]:
    start = threading.Barrier(count, timeout=TIMEOUT)

    def run(number: int) -> Any:
        start.wait()
        return work(number)

    return [worker.result() for worker in [Worker(partial(run, n)) for n in range(count)]]


@cache
def kernels_compute() -> bool:
    numbers = torch.arange(1009.0, 1019.0)
    return bool(torch.equal((numbers.to(devices()[0]) * 7).cpu(), numbers * 7))


def close(got: Any, wanted: Any, tolerance: float = 1e-3) -> bool:
    """Where kernels compute nothing this cannot fail, and the race's result says so."""
    if not kernels_compute():
        harness.remarks.add("values not judged: this GPU's kernels compute nothing")
    return not kernels_compute() or torch.allclose(got.cpu(), wanted.cpu(), tolerance, tolerance)


def place_in_stream(device: Any) -> tuple[int, ...]:
    """The seed and the offset of the GPU's generator. Equal places mean equal dropout masks."""
    if device_type != "cuda":
        return ()
    return tuple(torch.cuda.get_rng_state(device).view(torch.int64).tolist())


def only_on_cuda() -> None:
    if device_type != "cuda":
        raise Skip("this needs CUDA")


def calls_of(owner: Any, method: str) -> list[Any]:
    """From now on, the object of each call of that method."""
    stock, calls = getattr(owner, method), []

    def counted(self: Any, *args: Any, **kwargs: Any) -> Any:
        calls.append(self)
        return stock(self, *args, **kwargs)

    setattr(owner, method, counted)
    return calls


@scenario("autograd_threads")
def flex_attention_under_checkpointing() -> None:
    if torch.__version__ < "2.5":
        raise Skip("this torch has no flex_attention")
    from torch.nn.attention import flex_attention as flex

    calls: list[None] = []
    runs: list[None] = []
    graphs: list[None] = []
    inner = compiler()

    def backend(graph: Any, inputs: Any) -> Any:
        graphs.append(None)
        run = inner(graph, inputs)
        return lambda *args: (run(*args), runs.append(None))[0]  # type: ignore[func-returns-value]

    if device_type != "cuda":
        flex._validate_device = lambda *tensors: None
    attention = torch.compile(flex.flex_attention, backend=backend, dynamic=False)

    def block(x: Any) -> Any:
        output = attention(x, x.sin(), x.cos())
        calls.append(None)
        return output.tanh()

    def train(number: int) -> list[Any]:
        gradients = []
        for step, length in enumerate((128, 128, 256, 128)):
            x = data(10 * number + step, devices()[number], 1, 2, length, 16)
            checkpoint(block, x, use_reentrant=False).sum().backward()
            gradients.append(x.grad.cpu())
        return gradients

    threaded = together(train)  # first, while the cache is cold
    made, alone = len(graphs), [train(number) for number in range(THREADS)]
    pairs = [pair for a, b in zip(threaded, alone, strict=True) for pair in zip(a, b, strict=True)]
    expect(all(close(a, b, 0) for a, b in pairs), "gradients differ from a sequential run's")
    expect(len(runs) == len(calls), f"{len(calls) - len(runs)} calls ran eagerly")
    expect(made == len(graphs) == 2 * len(set(devices())), f"{len(graphs)} graphs were compiled")


def checkpointed_dropout(**options: Any) -> None:
    """Another thread draws all the while, on the first GPU if there are two."""
    stop, (first, device) = threading.Event(), devices(2)
    if options == {"options": _WITHOUT_TREES}:  # a tree begins with an empty graph on purpose
        warnings.filterwarnings("error", "The CUDA Graph is empty")  # its replays would do nothing

    def draw_beside() -> list[tuple[int, ...]]:
        places = []
        while not stop.wait(0.01):
            # A draw on any GPU may spoil a capture, and only compiles are in question here.
            if first != device and device_type == "cuda" and not options:
                torch.rand(4, device=first)
                places.append(place_in_stream(first))
        return places

    def block(x: Any, weight: Any) -> Any:
        return torch.nn.functional.dropout(x @ weight, 0.5)

    def train() -> None:
        function, weight, places = compiled(block, **options), torch.eye(64).to(device), []

        def layer(x: Any) -> Any:
            y = function(x, weight).clone() * x  # the gradient is made of the recompute's output
            places.append(place_in_stream(device))
            return y

        for _ in range(3):
            x = torch.ones(64, 64, device=device, requires_grad=True)
            y = checkpoint(layer, x, use_reentrant=True)
            y.sum().backward()
            right = places[-2] == places[-1] and close(x.grad, 2 * y.detach())
            expect(right, "backward used another dropout mask")

    other = Worker(draw_beside)
    for context in (getattr(torch, device_type).device(device), nullcontext()):
        torch.compiler.reset()
        with context:
            train()
    stop.set()
    expect(all(a < b for a, b in pairwise(other.result())), "a compile rewound another GPU")


_WITHOUT_TREES = {"triton.cudagraphs": True, "triton.cudagraph_trees": False}
_MODES: dict[str, dict[str, object]] = {
    "checkpointed_dropout": {},
    "checkpointed_dropout_max_autotune": {"mode": "max-autotune"},
    "checkpointed_dropout_without_trees": {"options": _WITHOUT_TREES},
}
for _name, _options in _MODES.items():
    scenario("random_state", name=_name)(partial(checkpointed_dropout, **_options))


@scenario("stance")
def first_backwards_under_stances_and_streams() -> None:
    set_stance, stances = need(torch.compiler, "set_stance"), ("default", "force_eager", "default")
    forwards_done = threading.Barrier(THREADS, timeout=TIMEOUT)

    def block(x: Any) -> tuple[Any, bool]:
        return (x @ x).sin(), torch.compiler.is_dynamo_compiling()

    function = compiled(block)

    def train(number: int) -> None:
        x, was_compiled = data(number, devices()[number], 32, 32), []

        def noting(t: Any) -> Any:
            y, flag = function(t)
            was_compiled.append(flag)
            return y

        with own_stream(x.device), set_stance(stances[number]):
            try:
                loss = checkpoint(noting, x, use_reentrant=True).sum()
            finally:
                forwards_done.wait()
            loss.backward()
            gradient = x.grad.cpu()
        host = x.detach().cpu().requires_grad_()
        block(host)[0].sum().backward()
        expect(close(gradient, host.grad), "a gradient is wrong")
        expect(was_compiled == [stances[number] == "default"] * 2, "another thread's stance held")

    together(train)


@scenario("cuda_graphs")
def reduce_overhead_in_workers() -> None:
    """Two workers take turns, layer by layer, since they may have to share a device."""
    turns = [threading.Semaphore(1), threading.Semaphore(0)]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def hand_over(number: int) -> None:
        turns[1 - number].release()
        expect(turns[number].acquire(timeout=TIMEOUT), "a thread hung")

    def first(x: Any, pause: Callable[[], None]) -> Any:
        y = x.sin() * 2
        pause()
        return (y * y).sum()

    def second(x: Any, pause: Callable[[], None]) -> Any:
        y = x.sin() + x.sin()
        pause()
        return y.square().sum()

    def train(number: int) -> None:
        function = compiled((first, second)[number], mode="reduce-overhead")
        pause = torch.compiler.disable(lambda: hand_over(number))
        expect(turns[number].acquire(timeout=TIMEOUT), "a thread hung")
        try:
            for step in range(5):
                torch.compiler.cudagraph_mark_step_begin()
                x = data(step, devices()[number], 256)
                function(x, pause).backward()
                expect(close(x.grad, 4 * (2 * x.detach()).sin()), "a gradient is wrong")
                hand_over(number)
        finally:
            turns[1 - number].release(100)

    replays = calls_of(torch.cuda.CUDAGraph, "replay")
    together(train, 2)
    expect(replays or device_type != "cuda", "no CUDA graph was launched")


@scenario("autotuning")
def first_launch_in_two_threads() -> None:
    """The compile ends in one thread, and both then run the new kernels for the first time."""
    inner, meet = compiler(max_autotune_pointwise=True), threading.Barrier(2, timeout=TIMEOUT)

    def backend(graph: Any, inputs: Any) -> Any:
        run = inner(graph, inputs)
        return lambda *args: (meet.wait(), run(*args))[1]

    def block(x: Any) -> Any:
        return (x.sin() + x.T).softmax(-1)

    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    tuned = calls_of(CachingAutotuner, "autotune_to_one_config")
    function, x = torch.compile(block, backend=backend), data(0, devices()[0], 512, 512).detach()
    expect(all(close(y, block(x)) for y in together(lambda _: function(x), 2)), "a wrong result")
    expect(len(set(map(id, tuned))) == len(tuned), "two threads tuned one kernel")


@scenario("recompile_limits")
def five_shapes_on_each_gpu() -> None:
    only_on_cuda()
    counting = Counting()
    function = torch.compile(lambda x: x.sin(), backend=counting, dynamic=False)
    together(lambda n: [function(torch.ones(size, device=devices()[n])) for size in range(2, 7)])
    expect(len(counting.runs) == 5 * THREADS, f"only {len(counting.runs)} calls ran their graph")


@scenario("current_gpu")
def bare_cuda_on_each_gpu() -> None:
    only_on_cuda()
    function = torch.compile(lambda x: x.cuda() + torch.arange(4, device="cuda"))

    def call(number: int) -> Any:
        torch.cuda.set_device(devices()[number])
        return function(torch.ones(4)).device

    expect(together(call) == devices(), "a result came out on another thread's GPU")


@scenario("random_streams")
def seeded_trainers_on_gpus() -> None:
    only_on_cuda()

    def train(number: int, meet: Callable[[], object] = int) -> list[tuple[int, ...]]:
        x, places = torch.ones(64, device=devices()[number]), []
        for step in range(3):
            torch.manual_seed(10 * number + step)
            meet()
            torch.nn.functional.dropout(x)
            meet()
            places.append(place_in_stream(x.device))
        return places

    alone, barrier = list(map(train, range(THREADS))), threading.Barrier(THREADS, timeout=TIMEOUT)
    expect(together(lambda n: train(n, barrier.wait)) == alone, "a trainer's seed was lost")


def dropout_at(device: Any) -> tuple[int, int]:
    """Draw, and say where that has left torch's own generator, which is what the kernel read."""
    torch.nn.functional.dropout(torch.ones(64, device=device))
    generator = torch.cuda.default_generators[device.index]
    return generator.initial_seed(), generator.get_offset()


@scenario("random_streams")
def first_draw_in_a_checkpoint() -> None:
    """Another trainer has seeded since, so the GPU's generator is not yet this one's."""
    only_on_cuda()
    torch.cuda.init()
    places: list[tuple[int, int]] = []

    def block(x: Any) -> Any:
        places.append(dropout_at(x.device))
        return x * x

    def train() -> None:
        torch.manual_seed(100)
        has_seeded.set()
        wait(other_has_seeded)
        x = torch.ones(4, device=devices()[0], requires_grad=True)
        checkpoint(block, x, use_reentrant=True).sum().backward()

    has_seeded, other_has_seeded = threading.Event(), threading.Event()
    trainer = Worker(train)
    wait(has_seeded)
    Worker(partial(torch.manual_seed, 101)).result()
    other_has_seeded.set()
    trainer.result()
    expect(places[0] == places[1], "backward used another dropout mask")
    expect(places[0][0] == 100, "a trainer's seed was lost")


@scenario("random_streams")
def seed_while_cuda_starts() -> None:
    """One trainer's seed begins before CUDA has started, and ends after the other has drawn."""
    only_on_cuda()
    is_seeding, has_drawn, has_seeded = (threading.Event() for _ in range(3))

    def pause(frame: Any, event: str, argument: object) -> None:
        if event == "call" and frame.f_code is torch.cuda._lazy_call.__code__:
            sys.setprofile(None)
            is_seeding.set()
            wait(has_drawn)

    def seed_slowly() -> int:
        sys.setprofile(pause)
        torch.manual_seed(101)
        has_seeded.set()
        wait(is_done)
        return dropout_at(devices()[1])[0]

    is_done, slow = threading.Event(), Worker(seed_slowly)
    wait(is_seeding)
    torch.manual_seed(100)
    dropout_at(devices()[0])
    has_drawn.set()
    wait(has_seeded)
    own = dropout_at(devices()[0])[0]
    is_done.set()
    expect((own, slow.result()) == (100, 101), "a trainer's seed was lost")


@scenario("random_streams")
def one_trainer_saves_and_resumes_all() -> None:
    only_on_cuda()
    count = min(torch.cuda.device_count(), THREADS)
    barrier, saved = threading.Barrier(count, timeout=TIMEOUT), list[Any]()

    def train(number: int, *, resumes: bool) -> tuple[int, int]:
        torch.cuda.set_device(number)
        torch.cuda.manual_seed(100 + number)
        if not resumes:
            dropout_at(devices()[number])
        barrier.wait()
        if number == 0 and resumes:
            torch.cuda.set_rng_state_all(saved)
        elif number == 0:
            saved.extend(state.clone() for state in torch.cuda.get_rng_state_all())
        barrier.wait()
        return dropout_at(devices()[number])

    unbroken, resumed = (together(partial(train, resumes=r), count) for r in (False, True))
    expect(resumed == unbroken, "a resumed trainer drew other numbers")
