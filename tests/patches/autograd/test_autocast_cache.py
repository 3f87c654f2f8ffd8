"""The races of autocast_cache, its checks for harm and its known limits."""

from patches.scenarios import Scenarios

scenarios = Scenarios("autocast_cache")
