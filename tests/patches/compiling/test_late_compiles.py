"""The races of late_compiles, its checks for harm and its known limits."""

from patches.scenarios import Scenarios

scenarios = Scenarios("late_compiles")
