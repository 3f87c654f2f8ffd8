"""The races of cudagraph_override, its checks for harm and its known limits."""

from patches.scenarios import Scenarios

scenarios = Scenarios("cudagraph_override")
