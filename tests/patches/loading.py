"""Further races with loading. Those for model_loading use the real libraries."""

import io
import tempfile

import torch
from torch import nn

from fxtl_autopatch._patches.libraries.peft_requests.race import own, stop_at_own_gate
from fxtl_autopatch._patches.loading.safe_globals.race import allowing_settings, loads_settings
from fxtl_autopatch._races.harness import Gate, crossed, during, expect, scenario
from fxtl_autopatch._races.libraries import library
from fxtl_autopatch._races.work import Net, X, inside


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
    scenario("model_loading", "left something changed", name=f"loads_of_a_{_make.__name__}")(
        lambda make=_make: loads_overlap(make)
    )
    scenario("model_loading", "layer is wrong", name=f"layer_beside_a_{_make.__name__}")(
        lambda make=_make: layer_built_during_a_load(make)
    )


@scenario("model_loading", "no weights")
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


@scenario("(unharmed)")
def load_beside_anothers_safe_globals():
    gate, allowing = Gate(), allowing_settings()
    loaded = during(gate, inside(lambda: allowing)(gate), loads_settings)[1]
    expect(loaded, "a loader thread was refused a class that an open block allows")


@scenario("onnx_export", "AssertionError")
def overlapping_script_exports():
    onnx = library("onnx")

    def exporting(opset):
        def export(gate):
            file = io.BytesIO()
            torch.onnx.export(Net(gate), (X,), file, dynamo=False, opset_version=opset)
            return onnx.load_from_string(file.getvalue()).opset_import[0].version

        return lambda gate: lambda: export(gate)

    expect(crossed(exporting(13), exporting(17)) == (13, 17), "a file has another's opset")


@scenario("onnx_export", "a bystander")
def inference_during_dynamo_export():
    library("onnxscript")
    gate = Gate()
    net = Net(gate).eval()
    exporting = lambda: torch.onnx.export(net, (X,), dynamo=True, verbose=False)  # noqa: E731
    expect(not during(gate, exporting, torch.onnx.is_in_onnx_export)[1], "a bystander saw the flag")
