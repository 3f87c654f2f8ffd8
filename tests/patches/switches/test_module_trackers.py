"""The races of module_trackers, its checks for harm and its known limits."""

import torch
from torch import nn

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import Skip, crossed, expect
from fxtl_autopatch._races.work import X
from patches.scenarios import Scenarios

scenarios = Scenarios("module_trackers")


@scenarios.race("blind")
def tracker_after_overlapping_compiled_modules():
    if torch.__version__ < "2.6":
        raise Skip("this torch has no ModTracker")
    from torch.distributed._tools.mod_tracker import ModTracker

    def calling(gate):
        backend = lambda graph, inputs: work.pausing(gate, graph.forward)  # noqa: E731
        compiled = torch.compile(Sine(), backend=backend)
        compiled(X)
        return lambda: compiled(X)

    class Sine(nn.Module):
        def forward(self, x):
            return x.sin()

    crossed(calling, calling)
    seen, tracker = [], ModTracker()
    tracker.register_user_hooks(pre_fw_hook=lambda module, inputs: seen.append(module))
    with tracker:
        Sine()(X)
    expect(seen, "the tracker has gone blind")
