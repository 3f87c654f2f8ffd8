"""The races of sparse_loading, its checks for harm and its known limits."""

from patches.scenarios import Scenarios

scenarios = Scenarios("sparse_loading")
