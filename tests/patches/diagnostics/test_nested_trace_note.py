"""The races of nested_trace_note, its checks for harm and its known limits."""

from patches.scenarios import Scenarios

scenarios = Scenarios("nested_trace_note")
