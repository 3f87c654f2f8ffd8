"""The race that `fxtl-autopatch check` runs for stream_registry."""

import importlib

import torch

from fxtl_autopatch._races.harness import Gate, Skip, Work, crossed, expect, scenario


@scenario("stream_registry", "another's stream")
def stream_table_is_not_shared() -> None:
    try:
        table = importlib.import_module("torch._dynamo.graph_bytecode_inputs")
    except ImportError:
        raise Skip("this torch has no stream registry") from None

    def calling(gate: Gate) -> Work:
        def call() -> None:  # what the code around a graph does, and then the graph
            stream = torch.Stream(device="cpu")
            table.store_user_object_weakrefs(stream)
            gate.stop()
            expect(table.get_external_object_by_index(0) is stream, "a graph got another's stream")

        return call

    crossed(calling, calling)
