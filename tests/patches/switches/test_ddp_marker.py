"""The races of ddp_marker, its checks for harm and its known limits."""

from patches.scenarios import Scenarios

scenarios = Scenarios("ddp_marker")
