"""Further races in transformers, accelerate, peft, sentence-transformers and Lightning."""

import multiprocessing
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import nn

from fxtl_autopatch._patches.libraries.peft_requests.race import stop_at_own_gate, with_adapters
from fxtl_autopatch._races.harness import (
    TIMEOUT,
    Gate,
    Worker,
    crossed,
    during,
    expect,
    same,
    scenario,
)
from fxtl_autopatch._races.libraries import library
from fxtl_autopatch._races.work import X

from .loading import loader, tiny_diffuser, tiny_transformer
from .sharing import at_own_gate, idle_thread

DATA = [{"x": torch.full((4,), row / 8), "labels": torch.tensor([row % 3.0])} for row in range(8)]


def _bystander_keeps_its_dtype(make):
    gate = Gate()
    model, made = during(gate, loader(make)(torch.bfloat16)(gate), lambda: torch.tensor([1001.0]))
    expect(made.dtype == torch.float32, "a bystander got the load's dtype")
    expect(model.table.weight.dtype == torch.bfloat16, "the model lacks the load's dtype")


for _make in (tiny_transformer, tiny_diffuser):
    scenario("model_loading", "load's dtype", name=f"tensor_beside_a_{_make.__name__}")(
        lambda make=_make: _bystander_keeps_its_dtype(make)
    )


@scenario("(unharmed)")
def load_waits_for_a_helpers_load():
    load = loader(tiny_transformer)

    class Nested(Gate):
        def stop(self):
            self.inner = Worker(load(torch.float64)(Gate(armed=False))).result()

    gate = Nested()
    outer = Worker(load(torch.float16)(gate)).result()
    found = outer.table.weight.dtype, gate.inner.table.weight.dtype
    expect(found == (torch.float16, torch.float64), "a model has the wrong dtype")


@scenario("(unharmed)")
def helpers_build_empty_layers():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result(TIMEOUT)
        with library("accelerate").init_empty_weights():
            layers = (
                pool.submit(nn.Linear, 2, 2).result(TIMEOUT),
                Worker(lambda: nn.Linear(2, 2)).result(),
            )
        expect(all(layer.weight.is_meta for layer in layers), "a helper built real weights")
        expect(not pool.submit(nn.Linear, 2, 2).result(TIMEOUT).weight.is_meta, "it stayed empty")


@scenario("(alone)")
def real_model_loaded_beside_an_idle_thread():
    transformers = library("transformers")
    idle_thread()
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 16}
    config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaModel(config).save_pretrained(folder)
        models = [
            transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16),
            transformers.AutoModel.from_config(config, dtype=torch.float64),
        ]
    tensors = [t for model in models for t in (*model.parameters(), *model.buffers())]
    return hash(tuple(tuple(t.flatten().tolist()) for t in tensors)), [t.dtype for t in tensors]


@scenario("model_loading", "embedding|meta")
def sentence_transformers_loaded_side_by_side():
    transformers, encoders = library("transformers"), library("sentence_transformers")
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 128}
    stock = transformers.T5EncoderModel.post_init
    transformers.T5EncoderModel.post_init = lambda self: (stop_at_own_gate(), stock(self))[1]
    with tempfile.TemporaryDirectory() as folder:
        transformers.T5EncoderModel(transformers.T5Config(**sizes)).save_pretrained(folder)
        transformers.ByT5Tokenizer(extra_ids=0).save_pretrained(folder)

        def embed():
            model = encoders.SentenceTransformer(folder, device="cpu", local_files_only=True)
            return model.encode("one", convert_to_tensor=True)

        wanted = embed()
        found = *crossed(at_own_gate(embed), at_own_gate(embed)), embed()
    expect(all(same(each, wanted) for each in found), "an embedding is wrong")


def _lightning_precision(precision, dtype):
    fabric, gate = library("lightning").Fabric(accelerator="cpu", precision=precision), Gate()

    def trial():
        with fabric.init_module():
            gate.stop()
            return nn.Linear(2, 2)

    layers = during(gate, trial, lambda: nn.Linear(2, 2))
    found = [layer.weight.dtype for layer in layers]
    expect(found == [dtype, torch.float32], "a layer has the other trial's precision")


for _precision, _dtype in {"bf16-true": torch.bfloat16, "64-true": torch.float64}.items():
    scenario("model_loading", "precision", name=f"layer_beside_lightnings_{_precision[:-5]}")(
        lambda arguments=(_precision, _dtype): _lightning_precision(*arguments)
    )


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(4, 1), 0
        nn.init.constant_(self.layer.weight, 0.3), nn.init.zeros_(self.layer.bias)

    def forward(self, x, labels):
        self.calls += 1
        if self.calls == 2:  # a trainer that accumulates two batches is about to step
            stop_at_own_gate()
        return {"loss": (self.layer(x).float() - labels).square().mean()}


def arguments(**options):
    quiet = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    options = {"per_device_train_batch_size": 1, "max_steps": 3, "learning_rate": 0.1} | options
    return library("transformers").TrainingArguments(
        tempfile.gettempdir(), use_cpu=True, **quiet | options
    )


def trainer(made):
    return library("transformers").Trainer(Regression(), made, train_dataset=DATA)


def train(made):
    made.train()
    return made.model.layer.weight.tolist()


@scenario("accelerate_state", "differs|has no attribute")
def trainers_built_in_their_threads():
    trials = [lambda n=n: train(trainer(arguments(gradient_accumulation_steps=n))) for n in (2, 3)]
    wanted = tuple(trial() for trial in trials)
    expect(crossed(*map(at_own_gate, trials)) == wanted, "a trial differs from its run alone")


@scenario("accelerate_state", "differs|has no attribute")
def trainers_built_on_the_main_thread():
    options = [{"gradient_accumulation_steps": steps} for steps in (2, 3)]
    wanted = tuple(train(trainer(arguments(**each))) for each in options)
    trials = [lambda made=trainer(arguments(**each)): train(made) for each in options]  # noqa: B008
    expect(crossed(*map(at_own_gate, trials)) == wanted, "a trial differs from its run alone")


@scenario("accelerate_state", "precision|has no attribute")
def arguments_keep_their_precision():
    def trial(**options):
        made = arguments(**options)
        stop_at_own_gate()
        return trainer(made).accelerator.mixed_precision

    found = crossed(at_own_gate(trial), at_own_gate(lambda: trial(bf16=True)))
    expect(found == ("no", "bf16"), "a trial has the other's precision")


@scenario("accelerate_state", "another's count")
def accelerators_built_on_the_main_thread():
    def job(steps):
        accelerator = library("accelerate").Accelerator(cpu=True, gradient_accumulation_steps=steps)
        model = nn.Linear(4, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))

        def run():
            for _ in range(6):
                with accelerator.accumulate(model):
                    accelerator.backward(model(X).sum())
                    stop_at_own_gate()
                    optimizer.step()
            return int(optimizer.state[model.weight]["step"])

        return at_own_gate(run)

    expect(crossed(job(2), job(3)) == (3, 2), "a trainer made another's count of steps")


@scenario("(alone)")
def accelerators_on_one_thread_share_their_state():
    accelerate = library("accelerate")
    idle_thread()
    first = accelerate.Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
    second = accelerate.Accelerator(gradient_accumulation_steps=3)
    first.prepare(nn.Linear(2, 2))
    in_worker = Worker(lambda: accelerate.state.AcceleratorState().mixed_precision).result()
    found = first.gradient_accumulation_steps, second.mixed_precision, in_worker
    accelerate.state.AcceleratorState._reset_state(True)
    return found, vars(first.state), accelerate.Accelerator(cpu=True).mixed_precision


@scenario("(alone)")
def worker_trains_with_the_first_of_two_accelerators():
    make = partial(library("accelerate").Accelerator, cpu=True, gradient_accumulation_steps=2)
    accelerator, model = make(mixed_precision="bf16"), nn.Linear(1, 1)
    batches = torch.utils.data.DataLoader(torch.ones(5, 1))
    model, batches = accelerator.prepare(model, batches)
    second = make()

    def train():
        stepped = []
        for _ in batches:
            with accelerator.accumulate(model):
                stepped.append(accelerator.sync_gradients)
        return stepped

    helpers_precision = Worker(lambda: make().mixed_precision).result()
    return Worker(train).result(), helpers_precision, second.mixed_precision


@scenario("(alone)")
def compiled_request_with_adapter_names():
    torch.manual_seed(0)
    model = with_adapters("first").requires_grad_(False)
    layers = model.get_base_model()
    layers.forward = torch.compile(lambda x: layers.layer(x), backend="eager", fullgraph=True)
    return [model(X, adapter_names=[name, "default"]).tolist() for name in ("first", "default")]


@scenario("(alone)")
def lone_trainer_saves_and_resumes():
    multiprocessing.set_start_method("fork", force=True)  # no worker imports torch anew
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_steps": 6, "save_strategy": "steps", "save_steps": 3}
        made = arguments(dataloader_num_workers=2, gradient_accumulation_steps=2, **options)
        made.output_dir = folder
        whole, resumed = train(trainer(made)), trainer(made)
        resumed.train(resume_from_checkpoint=f"{folder}/checkpoint-3")
    return whole, resumed.model.layer.weight.tolist(), torch.rand(2).tolist()


@scenario("peft_requests", "another's adapter")
def overlapping_requests_for_two_adapters():
    model = with_adapters("first", "second")
    requests = [lambda n=name: model(X, adapter_names=[n, n]) for name in ("first", "second")]
    wanted = [request() for request in requests]
    answers = crossed(*map(at_own_gate, requests))
    expect(all(map(same, answers, wanted)), "a request was answered by another's adapter")


@scenario("(unharmed)")
def request_hands_its_layer_to_a_helper():
    model = with_adapters("first")
    wanted, layers = model(X, adapter_names=["first"] * 2), model.get_base_model()
    layers.forward = lambda x: Worker(lambda: layers.layer(x)).result()
    idle_thread()
    expect(same(model(X, adapter_names=["first"] * 2), wanted), "the helper lost the adapter")
