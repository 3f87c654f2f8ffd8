"""The races of fake_kernel_context, its checks for harm and its known limits."""

from patches.scenarios import Scenarios

scenarios = Scenarios("fake_kernel_context")
