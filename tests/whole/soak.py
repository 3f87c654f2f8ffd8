"""A free-running mix of everything that threads do with PyTorch, each step checking itself.

    python tests/whole/soak.py --seconds 600

The seed fixes each thread's choice of work, though not how the threads interleave. Nothing but
`torch` is imported beforehand, so the threads make the first imports of the compiler themselves.
"""

import argparse
import builtins
import copy
import faulthandler
import gc
import io
import logging
import math
import os
import random
import sys
import threading
import time
import traceback
import tracemalloc
import warnings
from collections import Counter
from types import FunctionType

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxtl_autopatch

HANG = 600  # seconds for one step; a cold Inductor compile on a busy machine takes a while
SIZES = (2, 3, 5)
mine = threading.local()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.second(nn.functional.silu(self.first(x))) / math.sqrt(4)


def loss_of(net, x):
    return net(x).square().sum()


class Compiled:
    """`loss_of` under new code, so that it compiles afresh. Calls must run a graph."""

    def __init__(self, backend, shapes):
        self.backend, self.shapes, self.graphs = backend, shapes, []
        function = FunctionType(loss_of.__code__.replace(), dict(globals()))
        self.function = torch.compile(function, backend=self.compile, dynamic=False)

    def compile(self, graph, inputs):
        self.graphs.append(None)
        compiled = torch._dynamo.lookup_backend(self.backend)(graph, inputs)

        def run(*args):
            mine.ran = True
            return compiled(*args)

        return run

    def __call__(self, net, x):
        mine.ran = False
        loss = self.function(net, x)
        assert mine.ran, "a call silently ran eagerly"
        assert len(self.graphs) <= self.shapes, (
            f"{len(self.graphs)} compiles of {self.shapes} shapes"
        )
        return loss


shared = {}


def compiled(use, backend, rng):
    """All threads share one function for each use, and now and then it is replaced."""
    if (use, backend) not in shared or rng.random() < 0.1:
        shared[use, backend] = Compiled(backend, len(SIZES) * (2 if use == "device" else 1))
    return shared[use, backend]


def close(got, wanted):
    assert type(got) is torch.Tensor and torch.allclose(got, wanted, atol=1e-5), "a wrong result"


def train(net, x, rng, backend="aot_eager"):
    weight = net.first.weight
    (got,) = torch.autograd.grad(compiled("train", backend, rng)(net, x), weight)
    close(got, *torch.autograd.grad(loss_of(net, x), weight))


def train_with_inductor(net, x, rng):
    train(net, x, rng, "inductor")


def train_on_a_device(net, x, rng):
    """The reentrant checkpoint has a device's thread compile, and run a backward of its own."""
    import stand_in

    net, x = copy.deepcopy(net).to(stand_in.DEVICES[0]), x.to(stand_in.DEVICES[0]).requires_grad_()
    function = compiled("device", "aot_eager", rng)
    # Rewinding the generator under other threads is a known limit.
    checkpoint(function, net, x, use_reentrant=True, preserve_rng_state=False).backward()
    close(x.grad.cpu(), torch.autograd.grad(loss_of(net, x), x)[0].cpu())


def serve(net, x, rng):
    function = compiled("serve", "eager", rng)
    with torch.no_grad():
        for _ in range(50):
            close(function(net, x), loss_of(net, x))
            assert not torch.compiler.is_compiling()


def serve_max(net, x, rng):
    """Another thread's export may make this compile again, but neither fail nor go wrong."""
    code = (lambda t: t * max(t.shape[0], 3) - min(t.shape[0], 3)).__code__.replace()
    function = FunctionType(code, dict(globals()))
    close(torch.compile(function, backend="eager", dynamic=True, fullgraph=True)(x), function(x))


def calls(graph):
    return [str(node.target) for node in graph.nodes if node.op.startswith("call")]


def symbolic_trace(net, x, rng):
    traced = torch.fx.symbolic_trace(net)
    assert calls(traced.graph)[::2] == ["first", "second"], calls(traced.graph)
    close(traced(x), net(x))


def make_fx(net, x, rng):
    from torch.fx.experimental.proxy_tensor import make_fx

    table = rng.choice([{}, {torch.ops.aten.silu.default: lambda t: t * t.sigmoid()}])
    traced = make_fx(net, decomposition_table=table)(x)
    assert ("aten.silu.default" in calls(traced.graph)) != bool(table), calls(traced.graph)
    close(traced(x), net(x))


def export(net, x, rng):
    program = torch.export.export(net, (x,), strict=rng.random() < 0.3)
    if rng.random() < 0.2:
        program = program.run_decompositions()
        assert "aten.linear.default" not in calls(program.graph)
    if rng.random() < 0.2:
        file = io.BytesIO()
        torch.export.save(program, file)
        program = torch.export.load(io.BytesIO(file.getvalue()))
    close(program.module()(x), net(x))


drawn = set()


def draw(net, x, rng):
    for _ in range(50):
        values = [tuple(torch.rand(2, dtype=torch.double).tolist())]
        if torch.__version__ < "2.12":  # later ones rewind it from C++: see docs/limits.md
            values.append(random.getrandbits(96))
        for value in values:
            assert value not in drawn, f"a random draw was repeated: {value}"
            drawn.add(value)


def switch(net, x, rng):
    from torch._dynamo import config

    limit = rng.randrange(100, 200)
    with config.patch(cache_size_limit=limit):
        net(x)
        assert config.cache_size_limit == limit, "another thread's option"
    assert config.cache_size_limit < 100, "an option stuck"
    if hasattr(torch.compiler, "set_stance"):
        # Others see a stance between its call and its `with`, unless that call is in a block.
        with torch.compiler.set_stance("default"), torch.compiler.set_stance("force_eager"):
            net(x)


JOBS = [
    train,
    train_with_inductor,
    train_on_a_device,
    serve,
    serve_max,
    symbolic_trace,
    make_fx,
    export,
    draw,
    switch,
]


def state():
    return {
        "nn.Module": (nn.Module.__call__.__code__, nn.Module.__getattr__.__code__),
        "math": dict(vars(math)),
        "builtins": (max, min, {type(key) for key in vars(builtins)}),
        "backends": (torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled),
        "modes": (torch.is_anomaly_enabled(), torch.compiler.is_compiling()),
        "functions": (random.setstate, torch.cuda.set_rng_state),
    }


def run_threads(count, until, jobs, seed, done, failures):

    def work(number):
        rng, net = random.Random(f"{seed}/{number}"), Net()
        while time.monotonic() < until:
            job = rng.choice(jobs)
            try:
                job(net, torch.randn(rng.choice(SIZES), 4), rng)
                done.append(job.__name__)
            except Exception:
                failures.append(f"{job.__name__}: {traceback.format_exc()}")

    threads = [threading.Thread(target=work, args=(n,), daemon=True) for n in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, until - time.monotonic()) + HANG)
        if thread.is_alive():
            faulthandler.dump_traceback()
            print("a thread hung", flush=True)
            os._exit(1)


def bytes_kept_per_thread(count, failures):
    """Memory that is still held after short-lived threads which touch each kind of state."""
    net, x, rng, function = Net(), torch.ones(2, 4), random.Random(0), Compiled("aot_eager", 1)

    def work(number):
        try:
            function(net, x).backward()
            switch(net, x, rng)
            if number % 100 == 0:
                torch.fx.Tracer().trace(net)  # FX itself keeps the source of each GraphModule
        except Exception:
            failures.append(f"short thread: {traceback.format_exc()}")

    def in_use_after(threads):
        for number in range(threads):
            thread = threading.Thread(target=work, args=(number,), daemon=True)
            thread.start()
            thread.join(HANG)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    work(0)
    tracemalloc.start()
    before = in_use_after(200)
    return (in_use_after(count) - before) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--short-threads", type=int, default=10_000)
    parser.add_argument("--without", nargs="+", default=[], choices=[j.__name__ for j in JOBS])
    args = parser.parse_args()
    faulthandler.enable()
    # The default from torch 2.5 on. Without it each thread's model is rightly compiled anew.
    os.environ["TORCHDYNAMO_INLINE_INBUILT_NN_MODULES"] = "1"
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)

    jobs = [job for job in JOBS if job.__name__ not in args.without]
    if torch.__version__ < "2.6":
        jobs = [job for job in jobs if job is not train_on_a_device]
    elif train_on_a_device in jobs:
        sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        import stand_in  # noqa: F401 (before the first backward)
    before, done, failures = state(), [], []
    # Switching threads every few bytecodes finds the races whose window is a line or two.
    for count, interval in ((8, 5e-3), (4, 1e-5), (16, 2e-4)):
        sys.setswitchinterval(interval)
        until = time.monotonic() + args.seconds / 3
        run_threads(count, until, jobs, f"{args.seed}/{count}", done, failures)
        failures += [f"left changed: {key}" for key, now in state().items() if now != before[key]]
    failures += [f"a false alarm: {race}" for race in fxtl_autopatch.report()["races"]]
    print(f"torch {torch.__version__}: {dict(Counter(done))}")
    if args.short_threads:
        kept = bytes_kept_per_thread(args.short_threads, failures)
        print(f"{kept:.1f} bytes kept for each of {args.short_threads} short-lived threads")
        # Less than the smallest object for each, once caches have had room to fill.
        if kept > 8 + 100_000 / args.short_threads:
            failures.append("memory grows with the number of threads")
    for failure, times in Counter(failures).most_common(20):
        print(f"--- {times} times: {failure}")
    print(f"{len(failures)} failures")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
