"""The race that `fxtl-autopatch check` runs for nested_trace_note."""

import torch

from fxtl_autopatch._races.harness import expect, need, scenario


@scenario("nested_trace_note", "does not explain")
def nested_trace_is_explained() -> None:
    need(BaseException, "add_note")
    compiled = torch.compile(lambda t: t + 1, backend="eager")
    notes = None
    try:
        torch.fx.symbolic_trace(lambda x: compiled(x))
    except RuntimeError as error:
        notes = getattr(error, "__notes__", [])
    expect(notes is not None, "a real nested trace raised nothing")
    expect("threads are not the cause" in str(notes), "the error does not explain itself")
