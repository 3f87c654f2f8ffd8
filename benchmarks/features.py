"""Times one feature while its patches are at work, stock or patched as the environment has it.

python features.py FEATURE small | deep | wide

It prints the seconds of one call for each line that it reads, so that two processes can be timed in
turn. `compare` does that.
"""

import itertools
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
import timeit
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import Any, NamedTuple

Work = Callable[[], object]
Timer = Callable[[], float]  # gives the seconds of one call
_SLICE = 0.02  # seconds for which one side runs before the other has its turn
_FEWEST_TURNS = 15
_DEPTHS = [step * 59 % 150 for step in range(150)]  # any run of these is spread over the range


class Size(NamedTuple):
    layers: int
    width: int
    batch: int


SIZES = {"small": Size(3, 64, 32), "deep": Size(100, 64, 32), "wide": Size(6, 512, 128)}
FEATURES: dict[str, tuple[str, Callable[[Size], Timer]]] = {}


def feature(title: str) -> Callable[[Any], Any]:
    return lambda function: FEATURES.setdefault(function.__name__, (title, function))[1]


def _beneath(frames: int, timed: Timer) -> float:
    return _beneath(frames - 1, timed) if frames else timed()


def timer(work: Work, calls_in_one: int = 1) -> Timer:
    """Each turn runs at another depth of the stack. CPython keeps frames in chunks of 16 kB, and a
    loop that lies at the edge of one maps and unmaps the next at every call. So the same work can
    take twice as long at one depth as at another, and patches shift the depth."""
    work()
    times = max(1, int(_SLICE / timeit.timeit(work, number=1)))
    turn, depths = (
        partial(timeit.timeit, work, "gc.enable()", number=times),
        itertools.cycle(_DEPTHS),
    )
    return lambda: _beneath(next(depths), turn) / times / calls_in_one


def network(size: Size, *, dropout: bool = False) -> tuple[Any, Any]:
    """A stack of linear layers, and an input for it."""
    import torch
    from torch import nn

    kinds = [partial(nn.Linear, size.width, size.width), *[nn.ReLU, nn.Dropout] * dropout]
    model = nn.Sequential(*(kind() for _ in range(size.layers) for kind in kinds))
    return model, torch.ones(size.batch, size.width)


def training_step(size: Size) -> Work:
    import torch

    model, x = network(size, dropout=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def step() -> None:
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    return step


def start_idle_thread(first: Work = int) -> None:
    ready = threading.Event()
    threading.Thread(target=lambda: (first(), ready.set(), time.sleep(1e6)), daemon=True).start()
    ready.wait()


@feature("`functional_call` of every parameter, beside an idle thread")
def functional_call(size: Size) -> Timer:
    import torch

    model, x = network(size)
    start_idle_thread()
    return timer(partial(torch.func.functional_call, model, dict(model.named_parameters()), x))


@feature("`torch.func.grad` over it")
def grad(size: Size) -> Timer:
    import torch

    model, x = network(size)
    start_idle_thread()
    gradient = torch.func.grad(lambda given: torch.func.functional_call(model, given, x).sum())
    return timer(partial(gradient, dict(model.named_parameters())))


@feature("`torch.export.export`, beside an idle thread")
def export(size: Size) -> Timer:
    import torch

    model, x = network(size)
    start_idle_thread()
    return timer(partial(torch.export.export, model, (x,)))


@feature("A checkpointed step with dropout, beside an idle thread")
def checkpoint(size: Size) -> Timer:
    from torch.utils.checkpoint import checkpoint_sequential

    model, x = network(size, dropout=True)
    start_idle_thread()
    forward = partial(checkpoint_sequential, model, 3, x, use_reentrant=False)
    return timer(lambda: forward().sum().backward())


def _seeded_workers(count: int, size: Size) -> Timer:
    import torch

    pools = [
        ThreadPoolExecutor(1, initializer=torch.manual_seed, initargs=(0,)) for _ in range(count)
    ]
    timers = [pool.submit(lambda: timer(training_step(size))).result() for pool in pools]
    return lambda: max(
        task.result() for task in list(map(ThreadPoolExecutor.submit, pools, timers))
    )


@feature("A seeded worker's step with dropout")
def worker(size: Size) -> Timer:
    return _seeded_workers(1, size)


@feature("The same in two seeded workers at once")
def two_workers(size: Size) -> Timer:
    return _seeded_workers(2, size)


@feature("A step while another thread compiles")
def beside_a_compile(size: Size) -> Timer:
    """The backend is "eager", since stock PyTorch cannot call a module beside any other."""
    import torch

    step, pool, lengths = training_step(size), ThreadPoolExecutor(1), itertools.count(2)
    layer = torch.nn.TransformerEncoderLayer(64, 2, 128, 0.0, batch_first=True)
    compiled = torch.compile(lambda x: layer(x), backend="eager", dynamic=False)

    def compile_again() -> None:
        with torch._dynamo.config.patch(cache_size_limit=100):
            compiled(torch.ones(2, next(lengths), 64))

    def steps_during_one_compile() -> float:
        start, steps, other = time.perf_counter(), 0, pool.submit(compile_again)
        while not other.done():
            step()
            steps += 1
        other.result()
        return (time.perf_counter() - start) / max(steps, 1)

    compile_again()
    return steps_during_one_compile


@feature("`from_pretrained` in bfloat16, beside an idle thread")
def load(size: Size) -> Timer:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.GPT2Config(
        n_layer=size.layers, n_embd=size.width, n_head=2, vocab_size=512
    )
    kind, folder = transformers.GPT2Model, tempfile.TemporaryDirectory()
    kind(config).save_pretrained(folder.name)
    start_idle_thread()
    return timer(lambda: kind.from_pretrained(folder.name, dtype=torch.bfloat16))


@feature("A Lightning step in `64-true`, beside a thread that uses torch")
def lightning_step(size: Size) -> Timer:
    import lightning
    import torch

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    (layers, x), steps = network(size), 20

    class Model(lightning.LightningModule):  # type: ignore[misc]
        def training_step(self, batch: Any) -> Any:
            return self.layers(batch).sum()

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=0)

    (model := Model()).layers = layers
    start_idle_thread(torch.nn.Identity)
    trainer = partial(lightning.Trainer, max_epochs=1, precision="64-true", barebones=True)
    return timer(lambda: trainer().fit(model, iter([x] * steps)), steps)


@feature("A fast tokenizer's call, in a worker")
def tokenizer(size: Size) -> Timer:
    """The batch has a text for each layer, with as many words as a layer is wide."""
    import tokenizers
    import transformers

    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its own threads make the time vary
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "word": 1}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
    call = partial(fast, ["word " * size.width] * size.layers, padding=True)
    pool = ThreadPoolExecutor(1)
    timed = pool.submit(timer, call).result()
    return lambda: pool.submit(timed).result()


@feature("`submit` and `result` of one forward, after a worker has seeded")
def submit(size: Size) -> Timer:
    import torch

    (model, x), pool = network(size), ThreadPoolExecutor(1)
    pool.submit(torch.manual_seed, 0).result()
    return timer(lambda: pool.submit(model, x).result())


def compare(name: str, size: str, *sides: dict[str, str], seconds: float) -> tuple[float, float]:
    """The first side's median time, and the median of the second's time over the first's. They take
    short turns, so that a drift in the machine's speed falls on both."""
    command, pipe = [sys.executable, __file__, name, size], subprocess.PIPE
    run = partial(subprocess.Popen, command, stdin=pipe, stdout=pipe, text=True)

    def turn(process: Any) -> float:
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    with run(env=os.environ | sides[0]) as first, run(env=os.environ | sides[1]) as second:
        turn(first), turn(second)
        times, end = [], time.monotonic() + seconds
        while len(times) < _FEWEST_TURNS or time.monotonic() < end:
            times.append((turn(first), turn(second)))
    return median(one for one, _ in times), median(other / one for one, other in times)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    timed = FEATURES[sys.argv[1]][1](SIZES[sys.argv[2]])
    for _ in sys.stdin:
        print(timed(), flush=True)
