"""The races of first_imports, its checks for harm and its known limits."""

from patches.scenarios import Scenarios

scenarios = Scenarios("first_imports")
