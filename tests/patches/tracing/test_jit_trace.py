"""The races of jit_trace, its checks for harm and its known limits."""

from patches.scenarios import Scenarios

scenarios = Scenarios("jit_trace")
