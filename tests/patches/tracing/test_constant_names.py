"""The races of constant_names, its checks for harm and its known limits."""

from patches.scenarios import Scenarios

scenarios = Scenarios("constant_names")
