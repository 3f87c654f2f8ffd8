"""The races of graph_modules, its checks for harm and its known limits."""

from patches.scenarios import Scenarios

scenarios = Scenarios("graph_modules")
