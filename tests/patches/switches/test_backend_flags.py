"""The races of backend_flags, its checks for harm and its known limits."""

import warnings

import torch

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import Gate, Worker, crossed, during, expect, need
from fxtl_autopatch._races.work import inside
from patches.scenarios import Scenarios

scenarios = Scenarios("backend_flags")


@scenarios.as_on_stock()
def overlapping_flags_give_no_warning_that_stock_does_not():
    """Writing oneDNN's TF32 switch warns, on a build that lacks it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        crossed(inside(torch.backends.mkldnn.flags), inside(torch.backends.mkldnn.flags))
        torch.backends.mkldnn.enabled = True
    return sorted({(str(each.message), each.filename) for each in caught})


@scenarios.race("undone")
def assignment_beside_a_flags_block():
    gate, cudnn = Gate(), torch.backends.cudnn
    during(gate, inside(cudnn.flags)(gate), lambda: setattr(cudnn, "deterministic", True))
    expect(cudnn.deterministic and cudnn.enabled, "an assignment was undone")


@scenarios.race("stayed")
def overlapping_precision_blocks():
    need(torch.backends, "fp32_precision")
    lowered = inside(lambda: torch.backends.flags(fp32_precision="tf32"))
    crossed(lowered, lowered)
    expect(torch.backends.fp32_precision == "none", "the lower precision stayed")


@scenarios.race("stayed off")
def export_beside_a_flags_block():
    crossed(inside(torch.backends.mkldnn.flags), work.export)
    expect(torch.backends.mkldnn.enabled, "oneDNN stayed off")


@scenarios.as_on_stock()
def helpers_block_inside_a_block_of_lower_precision():
    def in_a_block():
        with torch.backends.mkldnn.flags(allow_tf32=None):
            pass

    need(torch.backends, "fp32_precision")
    with torch.backends.flags(fp32_precision="tf32"):
        Worker(in_a_block).result()
    return torch.backends.mkldnn.fp32_precision
