"""The races of recompile_limits, its checks for harm and its known limits."""

from patches.scenarios import Scenarios

scenarios = Scenarios("recompile_limits")
