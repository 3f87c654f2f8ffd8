"""The races of mmap_options, its checks for harm and its known limits."""

from patches.scenarios import Scenarios

scenarios = Scenarios("mmap_options")
