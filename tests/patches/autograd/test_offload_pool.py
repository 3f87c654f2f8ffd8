"""The races of offload_pool, its checks for harm and its known limits."""

from patches.scenarios import Scenarios

scenarios = Scenarios("offload_pool")
