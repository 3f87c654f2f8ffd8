"""The races of stream_registry, its checks for harm and its known limits."""

from patches.scenarios import Scenarios

scenarios = Scenarios("stream_registry")
