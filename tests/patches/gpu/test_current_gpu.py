"""The races of current_gpu, its checks for harm and its known limits."""

from patches.scenarios import Scenarios

scenarios = Scenarios("current_gpu")
