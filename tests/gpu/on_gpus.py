"""Further races on two or more GPUs, real or pretend. test_gpus.py runs each in a new process."""

import dataclasses
import faulthandler
import os
import queue
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import torch
from gpus import launches
from torch._inductor import async_compile, compile_fx
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from fxtl_autopatch._patches.compiling import parallel_compiles
from fxtl_autopatch._patches.random.generator_lock.race import at_each_collection
from fxtl_autopatch._races.harness import (
    TIMEOUT,
    Counting,
    Gate,
    Worker,
    crossed,
    during,
    expect,
    need,
    scenario,
    start,
    wait,
)
from fxtl_autopatch._races.on_device import calls_of, devices, dropout_at, place_in_stream, together


def unrelated_thread():
    """Returns a function that has a thread, which works for nobody, call its argument."""
    requests, answers = queue.Queue(), queue.Queue()
    Worker(lambda: [answers.put(work()) for work in iter(requests.get, None)])
    return lambda work: (requests.put(work), answers.get(timeout=TIMEOUT))[1]


@dataclasses.dataclass
class Batch:
    tokens: torch.Tensor


class Holder(torch.nn.Module):
    def forward(self):
        return self.tokens.sin()


@scenario("recompile_limits", "ran eagerly")
def tensors_arrive_in_any_way():
    def on_self(x):
        holder = Holder()
        holder.tokens = x
        return holder

    ways = [
        (lambda batch: batch["x"][0].sin(), lambda x: {"x": [x]}),
        (lambda batch: batch.tokens.sin(), Batch),
        (Holder.forward, on_self),
    ]
    torch._dynamo.config.accumulated_recompile_limit = 8
    for function, wrap in ways:
        compiled = torch.compile(function, backend=(counting := Counting()), dynamic=False)
        for device in devices(2):
            for size in range(2, 8):
                compiled(wrap(torch.ones(size, device=device)))
        expect(len(counting.runs) == 12, "a call ran eagerly")


@scenario("recompile_limits", "stopped another")
def one_gpu_at_its_limit():
    counting, gate = Counting(), Gate()
    compiled = torch.compile(lambda x: x.sin(), backend=counting, dynamic=False)

    def call(device, size):
        return compiled(torch.ones(size, device=device))

    first, second = devices(2)
    for size in range(2, 14):
        call(first, size)
    expect(len(counting.graphs) == 8, "the limit is not where stock has it")
    for size in range(2, 14):
        call(second, size)
    expect(len(counting.graphs) == 16, "one GPU's limit stopped another")
    compiling = torch.compile(lambda x: x.cos(), backend=Counting(gate))
    during(gate, lambda: compiling(torch.ones(2)), partial(call, first, 20))  # it must not wait


@scenario("current_gpu", "another GPU|on the same device")
def block_mask_on_the_current_gpu():
    make = torch.compile(create_block_mask, backend="aot_eager")

    def mask(number):
        torch.cuda.set_device(devices()[number])
        return make(lambda b, h, q, kv: q >= kv, None, None, 128, 128, "cuda").kv_indices.device

    found = [Worker(partial(mask, number)).result() for number in range(len(devices()))]
    expect(found == devices(), "a mask came out on another GPU")
    indexed = torch.compile(lambda x: x + torch.ones(2, device=x.device), backend=Counting())
    with torch._dynamo.config.patch(error_on_recompile=True):
        for device in devices():
            with torch.cuda.device(device):
                indexed(torch.ones(2, device=devices()[0]))


@scenario("random_state", "rewound|stayed")
def autotuning_draws_on_the_graphs_gpu():
    """Inductor times this product on random inputs, padded and not."""
    (first, second), gate = devices(2), Gate()
    x, weight = (torch.ones(2048, n, dtype=torch.bfloat16, device=second) for n in (2048, 4099))
    options = {"joint_custom_pre_pass": lambda graph: gate.stop()}
    project, before = torch.compile(torch.mm, options=options), place_in_stream(second)

    def draw():
        torch.rand(4, device=first)
        return place_in_stream(first)

    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        reached = during(gate, partial(project, x, weight), draw)[1]
    expect(place_in_stream(first) == reached, "the compile rewound another GPU")
    expect(place_in_stream(second) == before, "the compile's draws stayed")


@scenario("random_streams", "seed was lost|another dropout mask")
def seeded_trainers_share_one_gpu():
    def train(seed, gate):
        def block(x):
            gate.stop()
            x = torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
            places.append(place_in_stream(x.device))
            return torch.nn.functional.dropout(x).sin()

        torch.manual_seed(seed)
        places = []
        x = torch.ones(1, 2, 8, 8, device=devices()[0], dtype=torch.bfloat16, requires_grad=True)
        checkpoint(block, x, use_reentrant=False).sum().backward()
        expect(places[0] == places[1], "backward used another dropout mask")
        return places

    torch.backends.cuda.enable_cudnn_sdp(False)  # the stub has no cuDNN
    alone = train(1, Gate()), train(2, Gate())
    beside = crossed(*(lambda gate, seed=seed: partial(train, seed, gate) for seed in (1, 2)))
    expect(beside == alone, "a trainer's seed was lost")


@scenario("random_streams", "another dropout mask")
def unseeded_threads_share_one_gpu():
    """Another thread draws in the middle of each pass of a checkpoint that holds a second one."""
    device, first, second = devices()[0], [], []

    def draw():
        for _ in range(len(drawn) + 1):
            torch.nn.functional.dropout(torch.ones(8, device=device))
        return place_in_stream(device)

    def layer(places, x):
        for _ in range(2):
            drawn.append(stranger(draw))
            x = torch.nn.functional.dropout(x).sin()
            places.append(place_in_stream(device))
        return x

    def block(reentrant, x):
        return checkpoint(partial(layer, second), layer(first, x), use_reentrant=reentrant).sin()

    stranger, drawn = unrelated_thread(), []
    for reentrant in (False, True):
        x = torch.ones(8, device=device, requires_grad=True)
        with set_checkpoint_early_stop(False):
            checkpoint(partial(block, reentrant), x, use_reentrant=reentrant).sum().backward()
        repeated = first == first[:2] * 2 and second == second[:2] * 3
        expect(repeated, "backward used another dropout mask")
        drawn += [*first[:2], *second[:2], draw()]
        expect(len({*drawn}) == len(drawn), "numbers were drawn twice")
        first.clear(), second.clear()


@scenario("random_streams", "another dropout mask")
def compiled_checkpoint_on_a_shared_gpu():
    """Calls the operators with which a compiled graph saves a draw's state and repeats the draw."""
    device, operators = devices()[0], torch._prims.rng_prims
    x, generator = torch.ones(8, device=device), torch.cuda.default_generators[0]

    def dropout(gate, x):
        gate.stop()
        torch.nn.functional.dropout(x)
        return generator.get_offset()

    def beside_a_draw(operator):
        gate, draw = Gate(), partial(torch.nn.functional.dropout, x)
        return during(gate, partial(operator, partial(dropout, gate)), draw)[0]

    state, forward = beside_a_draw(lambda op: operators.run_and_save_rng_state(op, x))
    backward = beside_a_draw(lambda op: operators.run_with_rng_state(state, op, x))
    own = generator.clone_state().set_state(state)
    lent = beside_a_draw(lambda op: operators.graphsafe_run_with_rng_state(op, x, rng_state=own))
    alone = operators.run_with_rng_state(state, partial(dropout, Gate()), x)
    expect(forward == backward == lent == alone, "backward used another dropout mask")


@scenario("(unharmed)")
def checkpoint_that_seeds_beside_an_idle_thread():
    """It also draws past every patch, as a C++ extension does."""
    device, places = devices()[0], []

    def block(x):
        generator = torch.cuda.default_generators[0]
        generator.set_offset(generator.get_offset() + 8)
        x = torch.nn.functional.dropout(x)
        places.append(place_in_stream(device))
        torch.manual_seed(5)
        x = torch.nn.functional.dropout(x)
        places.append(place_in_stream(device))
        return x.sin()

    unrelated_thread()
    for reentrant in (False, True):
        torch.manual_seed(3)
        x = torch.ones(8, device=device, requires_grad=True)
        loss = checkpoint(block, x, use_reentrant=reentrant).sum()
        torch.nn.functional.dropout(x)
        loss.backward()
        places.append(place_in_stream(device))
    expect(places == [(3, 12), (5, 4), (3, 12), (5, 4), (5, 8)] * 2, f"it drew at {places}")


def real_place(device):
    """What a C++ extension would find in the GPU's generator."""
    generator = torch.cuda.default_generators[device.index]
    return generator.initial_seed(), generator.get_offset()


def dropout_on(device):
    torch.nn.functional.dropout(torch.ones(8, device=device))
    return real_place(device)


@scenario("random_streams", "another seed")
def graph_replay_follows_each_threads_seed():
    """The main thread's attention, which has no dropout, must not take the generator."""
    device, graph = devices()[0], torch.cuda.CUDAGraph()
    x = torch.ones(1, 2, 8, 8, device=device, dtype=torch.bfloat16)
    torch.backends.cuda.enable_cudnn_sdp(False)  # the stub has no cuDNN
    with torch.cuda.graph(graph):
        torch.nn.functional.dropout(x)
    workers = {seed: unrelated_thread() for seed in (7, 8)}
    for seed, worker in workers.items():
        worker(partial(torch.manual_seed, seed))
    found = [workers[seed](lambda: (graph.replay(), real_place(device))[1]) for seed in (7, 8, 7)]
    torch.nn.functional.scaled_dot_product_attention(x, x, x)
    step = found[0][1]
    wanted = [(7, step), (8, step), (7, 2 * step), (7, 2 * step)]
    expect([*found, real_place(device)] == wanted, "a replay drew from another seed")


@scenario("random_streams", "another seed")
def named_default_generator_and_seeds_before_cuda_starts():
    def draw(index):
        torch.cuda.init()
        torch.rand(4, device=f"cuda:{index}", generator=torch.cuda.default_generators[index])
        return torch.cuda.default_generators[index].initial_seed()

    first, second = unrelated_thread(), unrelated_thread()
    second(partial(torch.manual_seed, 11))
    first(lambda: (torch.manual_seed(10), torch.cuda.manual_seed(10)))
    second(partial(torch.cuda.manual_seed, 11))
    last = torch.cuda.device_count() - 1
    found = first(partial(draw, 0)), second(partial(draw, last))
    expect(found == (10, 11), "a trainer drew from another seed")


@scenario("random_streams", "swapped")
def seed_leaves_alone_a_gpu_on_which_another_thread_draws():
    trainer, device = unrelated_thread(), devices()[0]
    reached = trainer(lambda: (torch.manual_seed(1), dropout_on(device))[1])
    unrelated_thread()(partial(torch.manual_seed, 2))
    expect(real_place(device) == reached, "the trainer's generator was swapped")


@scenario("random_state", "rewound")
def compile_that_only_reads_from_the_trainers_gpu():
    (own, theirs), gate = devices(2), Gate()
    distance = torch.compile(lambda a, b: a - b.to(a.device), backend=Counting(gate))
    tensors = torch.ones(8, device=own), torch.ones(8, device=theirs)
    with torch.cuda.device(theirs):
        compiling = partial(torch.cuda.set_device, theirs), partial(distance, *tensors)
        first = during(gate, lambda: [step() for step in compiling], partial(dropout_on, theirs))[1]
    expect(dropout_on(theirs) != first, "the compile rewound the trainer")


@scenario("(unharmed)")
def seed_during_a_compiled_recompute():
    device, gate, operators = devices()[0], Gate(), torch._prims.rng_prims
    x, lent = torch.ones(8, device=device), torch.cuda.default_generators[0].clone_state()

    def slow(x):
        gate.stop()
        return torch.rand_like(x)

    for repeat in (
        partial(operators.run_with_rng_state, torch.cuda.get_rng_state(), slow, x),
        partial(operators.graphsafe_run_with_rng_state, slow, x, rng_state=lent),
    ):
        gate = Gate()
        during(gate, repeat, partial(torch.manual_seed, 1))  # it hangs if a lock is held


@scenario("(unharmed)")
def lone_thread_seeds_every_gpu():
    torch.cuda.init()
    Worker(lambda: torch.manual_seed(7)).result()
    seeds = {generator.initial_seed() for generator in torch.cuda.default_generators}
    expect(seeds == {7}, "a GPU was left out")


@scenario("(unharmed)")
def triton_kernels_are_built_while_the_next_thread_traces():
    put_off = calls_of(parallel_compiles._Kernel, "__init__")
    empty = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=empty.name, TRITON_CACHE_DIR=empty.name)
    torch._inductor.config.compile_threads = 2
    async_compile.AsyncCompile.use_process_pool()
    async_compile.AsyncCompile.process_pool().submit(int).result(TIMEOUT)
    counters, gate = torch._dynamo.utils.counters, Gate()

    def first(x):
        return x.sin().sum()

    def step(function, device):
        launches(device.index)  # the stub lists them from here on
        torch.compile(function)(torch.ones(64, device=device, requires_grad=True)).backward()
        return {name for name in launches(device.index) if "triton" in name}

    def lower(*args, stock=compile_fx.fx_codegen_and_compile, **kwargs):
        gate.stop()
        return stock(*args, **kwargs)

    compile_fx.fx_codegen_and_compile = lower
    one, other = devices(2)
    steps = partial(step, first, one), partial(step, lambda x: x.cos().mean(), other)
    together = during(gate, *steps, may_wait=True)
    if os.environ.get("FXTL_DISABLE") != "1":
        expect(put_off, "no build was put off")
    torch.compiler.reset()
    expect(together == tuple(run() for run in steps), f"other kernels are cached than {together}")
    expect(counters["inductor"]["fxgraph_cache_hit"] == 4, "the cache lacks a graph")


@scenario("generator_lock", "the process died" if sys.version_info < (3, 12) else "")
def collection_while_a_gpus_state_is_read():
    def meanwhile():
        faulthandler.dump_traceback_later(10, exit=True)
        Worker(torch.cuda.default_generators[0].clone_state).result()
        faulthandler.cancel_dump_traceback_later()

    torch.cuda.init()
    at_each_collection(lambda: (torch.cuda.get_rng_state(), [{0} for _ in range(99)]), meanwhile)


@scenario("(unharmed)")
def fork_rng_and_checkpoint_beside_an_idle_thread():
    def block(x):
        y = torch.nn.functional.dropout(x)
        offsets.append(torch.cuda.default_generators[0].get_offset())
        return y * y

    unrelated_thread()
    torch.manual_seed(0)
    x, offsets = torch.ones(64, device="cuda:0", requires_grad=True), []
    with torch.random.fork_rng(devices=[0]):
        torch.rand(64, device="cuda:0")
    checkpoint(block, x, use_reentrant=True).sum().backward()
    expect(offsets == [4, 4], f"the forward and its recompute ended at the offsets {offsets}")


@scenario("(unharmed)")
def autocast_names_no_gpu():
    def block(x):
        with torch.autocast(x.device.type, enabled=False):
            return x.sin().cos()

    counting, x = Counting(), torch.ones(4, device="cuda:1", requires_grad=True)
    checkpoint(torch.compile(block, backend=counting), x, use_reentrant=False).sum().backward()
    expect(len(counting.graphs) == 1, "the recompute compiled again")


@scenario("(unharmed)")
def routed_operators_raise_what_stocks_do():
    def errors():
        on_gpu, gpus = torch.ones(2, device="cuda:0"), torch.Generator("cuda:0")
        for draw in (
            lambda: torch.randn(2, generator=gpus),
            lambda: torch.randperm(2, generator=gpus),
            lambda: on_gpu.normal_(generator=torch.default_generator),
            lambda: on_gpu.uniform_(1, 0),
            lambda: torch.ones(2, dtype=torch.int64).normal_(),
            lambda: torch.multinomial(on_gpu, 3),
        ):
            try:
                draw()
            except Exception as error:
                yield type(error), str(error)

    unrouted = list(errors())
    routed = Worker(lambda: (torch.manual_seed(0), list(errors()))[1]).result()
    expect(len(unrouted) == 6 and routed == unrouted, f"{routed} are not {unrouted}")


@scenario("(unharmed)")
def seed_stays_on_a_gpu_that_fork_rng_has_not_saved():
    unrelated_thread()
    for _ in ("before CUDA starts", "after"):
        torch.manual_seed(1)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(2)
        expect(dropout_at(devices()[0]) == (2, 4), "the seed was taken back")


def after_another_threads_seed(work):
    """Run `work` in a trainer with seed 100, once a second one has seeded every GPU with 101."""

    def train():
        torch.manual_seed(100)
        gate.stop()
        return work()

    torch.cuda.init()
    gate = Gate()
    return during(gate, train, partial(torch.manual_seed, 101))[0]


class SeedAt(torch.overrides.TorchFunctionMode):
    """Notes the seed in torch's own generator as that function is called."""

    def __init__(self, function):
        self.function, self.seeds = function, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is self.function:
            self.seeds.append(torch.cuda.default_generators[0].initial_seed())
        return function(*args, **kwargs or {})


@scenario("random_streams", "another's seed")
def rnn_finds_its_seed_in_place():
    """The stub has no cuDNN. What matters to it is that no state is set inside the operator."""

    def run():
        with SeedAt(torch.lstm) as mode:
            layers(torch.ones(1, 1, 2, device="cuda:0"))
        return mode.seeds

    torch.backends.cudnn.enabled = False
    layers = torch.nn.LSTM(2, 2, num_layers=2, dropout=0.5).to("cuda:0")
    expect(after_another_threads_seed(run) == [100], "an RNN began from another's seed")


@scenario("random_streams", "another's seed")
def cudnns_attention_follows_its_threads_seed():
    """The stub has no cuDNN, so the operator fails, but only once the draw has been routed."""

    def attend():
        x = torch.ones(1, 1, 8, 64, device="cuda:0", dtype=torch.float16)
        with suppress(RuntimeError):
            torch.ops.aten._cudnn_attention_forward(x, x, x, None, None, None, 8, 8, False, 0.5)
        return torch.cuda.default_generators[0].initial_seed()

    expect(after_another_threads_seed(attend) == 100, "attention drew from another's seed")


@scenario("random_streams", "another's seed")
def accelerator_reads_its_threads_stream():
    def seeds():
        states = random.get_rng_state(0), random.get_rng_state_all()[1]
        return [random.initial_seed(0), *(int(state.view(torch.int64)[0]) for state in states)]

    random = need(torch.accelerator, "random")
    expect(after_another_threads_seed(seeds) == [100] * 3, "it read another's seed")


@scenario("random_streams", "another's seed")
def accelerators_graph_replays_from_its_threads_stream():
    """No tested build of torch has such graphs for CUDA yet, so a CUDAGraph does the C++ part."""

    class OnCuda(need(torch._C, "_acceleratorGraph")):
        def capture_begin(self, **options):
            torch._C._CUDAGraph.capture_begin(inner, pool=None, capture_error_mode="global")

        def replay(self):
            torch._C._CUDAGraph.replay(inner)

    def replay():
        graph.replay()
        return torch.cuda.default_generators[0].initial_seed()

    kind = type("Graph", (torch.accelerator.Graph, OnCuda), {})
    inner, graph = torch.cuda.CUDAGraph(), kind.__new__(kind)
    graph.graph_pool = graph.capture_error_mode = None
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        torch.rand(4, device="cuda:0")
        torch._C._CUDAGraph.capture_end(inner)
    expect(after_another_threads_seed(replay) == 100, "a replay drew from another's seed")


def _trainers(work):
    """Two of them, one a GPU. `work` is given the GPU, and a function that waits for the other."""
    torch.cuda.init()
    both = threading.Barrier(2, timeout=TIMEOUT)
    return together(lambda number: work(devices()[number], both.wait), 2)


@scenario("random_streams", "other numbers")
def main_thread_saves_and_resumes_its_trainers():
    def train(gpu):
        torch.manual_seed(100 + gpu.index)
        places = []
        for _ in range(3):
            places.append(dropout_at(gpu))
            everyone.wait(), everyone.wait()
        return places

    torch.cuda.init()
    everyone = threading.Barrier(3, timeout=TIMEOUT)
    trainers = [Worker(partial(train, gpu)) for gpu in devices(2)]
    everyone.wait()
    saved = [state.clone() for state in torch.cuda.get_rng_state_all()]
    everyone.wait(), everyone.wait()
    torch.cuda.set_rng_state_all(saved)
    everyone.wait(), everyone.wait(), everyone.wait()
    wanted = [[(seed, 4), (seed, 8), (seed, 8)] for seed in (100, 101)]
    expect([trainer.result() for trainer in trainers] == wanted, "trainers drew other numbers")


@scenario("random_streams", "other numbers")
def each_trainer_restores_every_gpu_as_a_process_would():
    def train(gpu, meet):
        saved = [torch.tensor([100 + gpu.index, 40]).view(torch.uint8)] * 3
        for turn in devices(2):
            if turn == gpu:
                torch.cuda.set_rng_state_all(saved)
                dropout_at(gpu)
            meet()
        return dropout_at(gpu)

    expect(_trainers(train) == [(100, 48), (101, 48)], "a trainer drew other numbers")


@scenario("random_streams", "was rewound")
def putting_back_every_gpu_rewinds_no_other_trainer():
    def train(gpu, meet):
        dropout_at(gpu), meet()
        states = torch.cuda.get_rng_state_all()
        meet(), dropout_at(gpu), meet()
        if gpu.index == 0:
            torch.cuda.set_rng_state_all(states)
        meet()
        return dropout_at(gpu)[1]

    expect(_trainers(train) == [8, 12], "the other trainer was rewound")


@scenario("random_streams", "other numbers")
def trial_resumes_on_a_gpu_that_another_uses():
    def other():
        torch.manual_seed(5)
        dropout_at(gpu), gate.stop()
        return dropout_at(gpu)

    def resuming():
        torch.manual_seed(6)
        torch.cuda.set_rng_state_all([torch.tensor([7, 40]).view(torch.uint8)] * 3)
        return dropout_at(gpu)

    gate, gpu = Gate(), devices()[0]
    expect(during(gate, other, resuming) == ((5, 8), (7, 44)), "a trial drew other numbers")


def _epochs_of_tasks(seed, results_in):
    """One task a GPU for each epoch, of which only the first seeds."""

    def epoch(gpu, is_first):
        if is_first:
            seed(gpu)
        both.wait()
        return dropout_at(gpu)

    torch.manual_seed(0)
    both, found = threading.Barrier(2, timeout=TIMEOUT), []
    with ThreadPoolExecutor(2) as pool:
        for is_first in (True, False, False):
            futures = [pool.submit(epoch, gpu, is_first) for gpu in devices(2)]
            found.append(sorted(future.result(TIMEOUT) for future in results_in(futures)))
    return found[-1], [state.view(torch.int64).tolist() for state in torch.cuda.get_rng_state_all()]


@scenario("(unharmed)")
def each_gpus_stream_outlives_its_task():
    def own_gpu(gpu):
        with torch.cuda.device(gpu):
            torch.cuda.manual_seed(10 + gpu.index)

    for seed, seeds in ((lambda _: torch.manual_seed(42), (42, 42)), (own_gpu, (10, 11))):
        for results_in in (list, reversed):
            drawn, saved = _epochs_of_tasks(seed, results_in)
            wanted = [[each, 12] for each in seeds]
            expect(list(map(list, drawn)) == saved[:2] == wanted, f"{drawn}, {saved}: not {wanted}")


@scenario("(unharmed)")
def states_of_every_gpu_are_set_as_on_stock():
    def state(seed):
        return torch.tensor([seed, 40]).view(torch.uint8)

    torch.manual_seed(22), torch.cuda.init()
    with torch.random.fork_rng(devices=range(3)):
        Worker(lambda: torch.cuda.set_rng_state_all([state(100)] * 3)).result()
    expect(dropout_at(devices()[1]) == (22, 4), "a helper's states outlasted fork_rng")
    with suppress(IndexError):
        torch.cuda.set_rng_state_all([state(100)] * 8)
    expect(dropout_at(devices()[1]) == (100, 44), "too many states kept any from being set")
    gate = Gate()
    start(lambda: (torch.manual_seed(7), dropout_at(devices()[2]), gate.stop()), gate)
    torch.cuda.set_rng_state(torch.cuda.get_rng_state_all()[2].clone(), 2)
    expect(dropout_at(devices()[2]) == (7, 8), "a copy of another trainer's state was ignored")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(5), torch.cuda.get_rng_state(0)
    expect(dropout_at(devices()[0]) == (5, 4), "fork_rng took back a seed that it had not saved")


@scenario("random_streams", "other numbers")
def trainer_restores_in_the_middle_of_anothers_restore():
    def restoring(gpu, gate):
        def pause(frame, event, argument):
            if event == "return" and frame.f_code is torch.cuda.set_rng_state.__code__:
                gate.stop()

        def work():
            torch.cuda.set_device(gpu), torch.manual_seed(0)
            sys.setprofile(pause)
            torch.cuda.set_rng_state_all(
                [torch.tensor([100 + gpu.index, 40]).view(torch.uint8)] * 3
            )
            sys.setprofile(None)
            return dropout_at(gpu)

        return work

    gate, (first, second) = Gate(), devices(2)
    found = during(gate, restoring(first, gate), restoring(second, Gate(armed=False)))
    expect(found == ((100, 44), (101, 44)), "a trainer drew other numbers")


@scenario("(unharmed)")
def task_sets_every_gpu_for_a_while():
    def evaluate(kept):
        old = list(map(kept, torch.cuda.get_rng_state_all()))
        torch.cuda.set_rng_state_all([torch.tensor([99, 0]).view(torch.uint8)] * len(old))
        dropout_at(devices()[0])
        torch.cuda.set_rng_state_all(old)

    torch.manual_seed(1)
    with ThreadPoolExecutor(1) as pool:
        for epoch, kept in enumerate([torch.as_tensor, torch.as_tensor, torch.clone, torch.clone]):
            found = list(map(dropout_at, devices(2)))
            expect(found == [(1, 4 * epoch + 4)] * 2, f"the trainer was left at {found}")
            pool.submit(evaluate, kept).result(TIMEOUT)


@scenario("(unharmed)")
def seeded_trial_saves_before_its_first_draw():
    def trial(gpus):
        wait(go), torch.manual_seed(7)
        saved = [state.clone() for state in torch.cuda.get_rng_state_all()]
        first = list(map(dropout_at, gpus))
        torch.cuda.set_rng_state_all(saved)
        answers.put({*first, *map(dropout_at, gpus)})

    # A starter that goes on drawing keeps the GPUs other than the trial's current one.
    for gpus, meanwhile in ((devices(2), []), (devices()[:1], devices()[:1])):
        go, answers = threading.Event(), queue.Queue()
        torch.manual_seed(0), list(map(dropout_at, gpus))
        worker = Worker(partial(trial, gpus))
        list(map(dropout_at, meanwhile)), go.set()
        expect(answers.get(timeout=TIMEOUT) == {(7, 4)}, "a trial saved the main thread's state")
        worker.result()


@scenario("(unharmed)")
def main_thread_saves_a_trainer_whose_helpers_draw():
    """As the threads of DataParallel do, which end with each step."""

    def train():
        torch.manual_seed(7)
        for gpu in devices(2):
            Worker(partial(dropout_at, gpu)).result()
        gate.stop()

    torch.manual_seed(0), dropout_at(devices()[0])
    start(train, gate := Gate())
    saved = [state.view(torch.int64).tolist() for state in torch.cuda.get_rng_state_all()]
    expect(saved[:2] == [[7, 4]] * 2, f"{saved} are not the trainer's states")


@scenario("(unharmed)")
def state_stays_on_a_gpu_that_fork_rng_has_not_saved():
    torch.cuda.init(), torch.manual_seed(2), unrelated_thread()
    with torch.random.fork_rng(devices=[]):
        torch.cuda.set_rng_state(torch.tensor([1, 40]).view(torch.uint8))
    expect(dropout_at(devices()[0]) == (1, 44), "the state was taken back")


def _saved_places():
    return [tuple(state.view(torch.int64).tolist()) for state in torch.cuda.get_rng_state_all()[:2]]


@scenario("random_streams", "not the trainers'")
def seeded_workers_save_the_trainers_states():
    """After a helper of the coordinator's has drawn on a trainer's GPU, and after a resume."""

    def coordinate():
        torch.manual_seed(1)
        trainers = [unrelated_thread() for _ in gpus]
        for ask, gpu in zip(trainers, gpus, strict=True):
            ask(partial(torch.manual_seed, 100 + gpu.index)), ask(partial(dropout_at, gpu))
        Worker(partial(dropout_at, gpus[1])).result()
        found = [trainers[0](_saved_places)]
        trainers[0](lambda: torch.cuda.set_rng_state(torch.tensor([5, 40]).view(torch.uint8)))
        return [*found, _saved_places()]

    gpus = devices(2)
    found = Worker(coordinate).result()
    expect(found == [[(100, 4), (101, 4)], [(5, 40), (101, 4)]], f"{found}: not the trainers'")


@scenario("(unharmed)")
def seeded_trial_saves_its_own_state_after_another_thread_has_drawn():
    gpu, ask = devices()[0], unrelated_thread()
    torch.manual_seed(0)
    for seed, before in (7, int), (8, partial(torch.manual_seed, 5)):
        ask(before), ask(partial(dropout_at, gpu))
        found = Worker(lambda seed=seed: (torch.manual_seed(seed), _saved_places())).result()[1]
        expect(found[0] == (seed, 0), f"{found[0]}: not the trial's")


@scenario("random_streams", "not the trainers'")
def second_trainer_saves_the_main_threads_gpu():
    first, second = devices(2)
    torch.manual_seed(1), dropout_at(first)
    found = unrelated_thread()(lambda: (torch.manual_seed(2), dropout_at(second), _saved_places()))
    expect(found[2] == [(1, 4), (2, 4)], f"{found[2]}: not the trainers'")
