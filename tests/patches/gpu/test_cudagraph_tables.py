"""The races of cudagraph_tables, its checks for harm and its known limits."""

from patches.scenarios import Scenarios

scenarios = Scenarios("cudagraph_tables")
