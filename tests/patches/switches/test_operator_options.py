"""The races of operator_options, its checks for harm and its known limits."""

import torch
from torch._dynamo import config

from fxtl_autopatch._races.harness import crossed, expect
from fxtl_autopatch._races.work import inside
from patches.scenarios import Scenarios

scenarios = Scenarios("operator_options")


@scenarios.race("stayed set")
def overlapping_operator_environments():
    before, calling = (
        config.get_config_copy(),
        inside(torch._higher_order_ops.utils._set_compilation_env),
    )
    crossed(calling, calling)
    expect(config.get_config_copy() == before, "an option stayed set")
