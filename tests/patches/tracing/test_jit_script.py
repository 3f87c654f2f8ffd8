"""The races of jit_script, its checks for harm and its known limits."""

from patches.scenarios import Scenarios

scenarios = Scenarios("jit_script")
