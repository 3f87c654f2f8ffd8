"""The races of model_loading, its checks for harm and its known limits."""

import logging
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import nn

from fxtl_autopatch._patches.libraries.peft_requests.race import (
    own,
    stop_at_own_gate,
)
from fxtl_autopatch._races.harness import (
    TIMEOUT,
    Gate,
    Worker,
    crossed,
    during,
    expect,
    same,
    start,
)
from fxtl_autopatch._races.libraries import library
from patches.scenarios import Scenarios
from patches.shared.dtypes import evaluate
from patches.shared.threads import at_own_gate, idle_thread
from patches.shared.trainers import IMPORT_NAMES, fit, regressor

scenarios = Scenarios("model_loading")


def tiny_transformer():
    transformers = library("transformers")

    class Config(transformers.PretrainedConfig):
        model_type = "tiny"

    class Tiny(transformers.PreTrainedModel):
        config_class = Config
        _tied_weights_keys = {"head.weight": "table.weight"}  # noqa: RUF012

        def __init__(self, config):
            super().__init__(config)
            stop_at_own_gate()
            self.table, self.head = nn.Embedding(8, 4), nn.Linear(4, 8, bias=False)
            self.post_init()

        def get_input_embeddings(self):
            return self.table

        def get_output_embeddings(self):
            return self.head

    return Tiny(Config(tie_word_embeddings=True)), "dtype"


def tiny_diffuser():
    diffusers = library("diffusers")

    class Tiny(diffusers.ModelMixin, diffusers.ConfigMixin):
        @diffusers.configuration_utils.register_to_config
        def __init__(self, width=4):
            super().__init__()
            stop_at_own_gate()
            self.table = nn.Embedding(8, width)
            self.register_buffer("made", torch.ones(1), persistent=False)

    return Tiny(), "torch_dtype"


def loader(make):
    (model, option), folder = make(), tempfile.TemporaryDirectory()
    model.save_pretrained(folder.name)

    def loading(dtype):
        def load(gate):
            own.gate = gate
            return type(model).from_pretrained(folder.name, **{option: dtype})

        return lambda gate: lambda: load(gate)

    return loading


def swappable():
    return [nn.Module.register_parameter, nn.init.kaiming_uniform_, torch.linspace, torch.empty]


def loads_overlap(make):
    loading = loader(make)
    before, dtypes = swappable(), (torch.float16, torch.float64)
    for model, dtype in zip(crossed(*map(loading, dtypes)), dtypes, strict=True):
        found = {tensor.dtype for tensor in (*model.parameters(), *model.buffers())}
        expect(found == {dtype}, "a load left something changed: the other's dtype")
        tied = not hasattr(model, "head") or model.head.weight is model.table.weight
        expect(tied, "a load left something changed: the weights are untied")
    unchanged = (swappable(), torch.get_default_dtype()) == (before, torch.float32)
    expect(unchanged, "a load left something changed: torch's functions, or the default dtype")


def layer_built_during_a_load(make):
    def build():
        weight = nn.Parameter(torch.zeros(4, 4))
        nn.init.kaiming_uniform_(weight)
        tied = make is tiny_diffuser or (model.tie_weights(), model.head.weight)[1] is table
        return bool(weight.any()) and tied and not nn.Linear(2, 2).weight.is_meta

    model, gate = make()[0], Gate()
    table, model.head = model.table.weight, nn.Linear(4, 8, bias=False)
    expect(
        during(gate, loader(make)(torch.float32)(gate), build)[1], "a bystander's layer is wrong"
    )


for _make in (tiny_transformer, tiny_diffuser):
    scenarios.race("left something changed", name=f"loads_of_a_{_make.__name__}")(
        lambda make=_make: loads_overlap(make)
    )
    scenarios.race("layer is wrong", name=f"layer_beside_a_{_make.__name__}")(
        lambda make=_make: layer_built_during_a_load(make)
    )


@scenarios.race("no weights")
def layer_built_during_pefts_empty_weights():
    empty, before = library("peft").utils.integrations.init_empty_weights, swappable()

    def skeleton(gate):
        def build():
            with empty(include_buffers=True):
                gate.stop()
                return nn.BatchNorm1d(2)

        return build

    gate = Gate()
    hollow, real = during(gate, skeleton(gate), lambda: nn.BatchNorm1d(2))
    expect(not real.weight.is_meta and not real.running_var.is_meta, "a bystander has no weights")
    expect(hollow.weight.is_meta, "the skeleton has weights")
    expect(all(layer.weight.is_meta for layer in crossed(skeleton, skeleton)), "one has weights")
    expect(swappable() == before, "a function was left swapped")


def _bystander_keeps_its_dtype(make):
    gate = Gate()
    model, made = during(gate, loader(make)(torch.bfloat16)(gate), lambda: torch.tensor([1001.0]))
    expect(made.dtype == torch.float32, "a bystander got the load's dtype")
    expect(model.table.weight.dtype == torch.bfloat16, "the model lacks the load's dtype")


for _make in (tiny_transformer, tiny_diffuser):
    scenarios.race("load's dtype", name=f"tensor_beside_a_{_make.__name__}")(
        lambda make=_make: _bystander_keeps_its_dtype(make)
    )


@scenarios.harmless()
def load_waits_for_a_helpers_load():
    load = loader(tiny_transformer)

    class Nested(Gate):
        def stop(self):
            self.inner = Worker(load(torch.float64)(Gate(armed=False))).result()

    gate = Nested()
    outer = Worker(load(torch.float16)(gate)).result()
    found = outer.table.weight.dtype, gate.inner.table.weight.dtype
    expect(found == (torch.float16, torch.float64), "a model has the wrong dtype")


@scenarios.harmless()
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


@scenarios.as_on_stock()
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


@scenarios.race("embedding|meta")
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
    scenarios.race("precision", name=f"layer_beside_lightnings_{_precision[:-5]}")(
        lambda arguments=(_precision, _dtype): _lightning_precision(*arguments)
    )


def _step_in(precision):
    def step():
        found = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)  # a scope of the program's own
        torch.set_default_dtype(found)
        seen.append(evaluate())

    logging.disable(logging.CRITICAL)
    seen, name = [], IMPORT_NAMES[0]
    with tempfile.TemporaryDirectory() as root:
        options = {"precision": precision, "enable_progress_bar": False, "max_steps": 1}
        fit(name, regressor(name, step=step), root, **options)
    return seen, torch.ones(1).dtype


for _precision in ("64-true", "bf16-true"):
    scenarios.as_on_stock(name=f"step_in_{_precision}")(partial(_step_in, _precision))


@scenarios.race("the step's dtype")
def newcomer_during_a_step_in_the_real_dtype():
    """The dtype is real beside a thread that has never used torch, but not for that thread."""
    from torch import get_default_dtype

    def step():
        real = get_default_dtype()
        gate.opened.set()
        return real, newcomer.result()

    gate = Gate()
    newcomer = start(lambda: (gate.stop(), nn.Linear(2, 2), torch.ones(1))[1:], gate)
    with library("lightning.pytorch.plugins").DoublePrecision().forward_context():
        real, (layer, ones) = step()
    expect(real == torch.float64, "the dtype was imitated beside an idle thread")
    expect(layer.weight.dtype == ones.dtype == torch.float32, "a newcomer got the step's dtype")
