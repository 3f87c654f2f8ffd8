"""The races of onnx_export, its checks for harm and its known limits."""

import io
from contextlib import contextmanager

import torch

from fxtl_autopatch._patches.libraries.peft_requests.race import stop_at_own_gate
from fxtl_autopatch._races.harness import Gate, crossed, during, expect
from fxtl_autopatch._races.libraries import library
from fxtl_autopatch._races.work import Net, X
from patches.scenarios import Scenarios
from patches.shared.threads import at_own_gate
from patches.shared.tracers import LOST_PATCHER

scenarios = Scenarios("onnx_export")


@scenarios.race("AssertionError")
def overlapping_script_exports():
    onnx = library("onnx")

    def exporting(opset):
        def export(gate):
            file = io.BytesIO()
            torch.onnx.export(Net(gate), (X,), file, dynamo=False, opset_version=opset)
            return onnx.load_from_string(file.getvalue()).opset_import[0].version

        return lambda gate: lambda: export(gate)

    expect(crossed(exporting(13), exporting(17)) == (13, 17), "a file has another's opset")


@scenarios.race("a bystander")
def inference_during_dynamo_export():
    library("onnxscript")
    gate = Gate()
    net = Net(gate).eval()
    exporting = lambda: torch.onnx.export(net, (X,), dynamo=True, verbose=False)  # noqa: E731
    expect(not during(gate, exporting, torch.onnx.is_in_onnx_export)[1], "a bystander saw the flag")


@scenarios.race(f"the other's graph|Error when translating node|{LOST_PATCHER}")
def overlapping_dynamo_exports():
    evaluator = library("onnxscript.evaluator")
    stock = evaluator.default_as  # which names, in a global, the graph that gets the next nodes

    @contextmanager
    def default_as(recorder):
        with stock(recorder):
            stop_at_own_gate()
            yield

    evaluator.default_as = default_as
    exporting = at_own_gate(lambda: torch.onnx.export(Net().eval(), (X,), dynamo=True))
    for program in crossed(exporting, exporting):
        kinds = [node.op_type for node in program.model.graph]
        expect(kinds.count("Relu") == 1, "a node went into the other's graph")
