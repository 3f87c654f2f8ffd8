"""The race that `fxtl-autopatch check` runs for sparse_loading."""

import io
from typing import Any

import torch

from fxtl_autopatch._races.files import saved
from fxtl_autopatch._races.harness import Gate, during, expect, scenario


@scenario("sparse_loading", "another's file")
def sparse_check_beside_another_load() -> None:
    # Older versions refuse any sparse tensor with weights_only, and newer ones check only with it.
    options = {"weights_only": torch.__version__ >= "2.8"}
    out_of_range = torch.sparse_coo_tensor([[9]], [1.0], (3,), check_invariants=False)
    damaged, sound, gate = saved([out_of_range, torch.zeros(77)]), saved(torch.ones(2)), Gate()
    torch.sparse.check_sparse_tensor_invariants.enable()

    def place(storage: Any, location: str) -> Any:
        if storage.nbytes() == 77 * 4:  # the sparse tensor has been rebuilt by now
            gate.stop()
        return storage

    def accepts(file: io.BytesIO) -> bool:
        try:
            return torch.load(file, map_location=place, **options) is not None
        except RuntimeError:
            return False

    verdicts = during(gate, lambda: accepts(damaged), lambda: accepts(sound))
    expect(verdicts == (False, True), "a load was judged by another's file")
