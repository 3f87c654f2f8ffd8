"""The races of collectives, its checks for harm and its known limits."""

from patches.scenarios import Scenarios

scenarios = Scenarios("collectives")
