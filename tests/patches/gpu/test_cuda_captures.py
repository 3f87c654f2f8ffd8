"""The races of cuda_captures, its checks for harm and its known limits."""

from patches.scenarios import Scenarios

scenarios = Scenarios("cuda_captures")
