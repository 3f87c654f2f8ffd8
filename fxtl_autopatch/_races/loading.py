"""Races with loading."""

import io
import mmap
import os
import tempfile
from contextlib import AbstractContextManager
from typing import Any

import torch

from .harness import Gate, Work, crossed, during, expect, need, scenario
from .work import inside


def saved(value: object) -> io.BytesIO:
    torch.save(value, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


class Settings:
    """Not a class that torch.load allows of its own accord."""


def loads_settings() -> bool:
    try:
        return type(torch.load(saved(Settings()), weights_only=True)) is Settings
    except Exception as error:
        if "Settings" not in str(error):
            raise
        return False


def allowing_settings() -> AbstractContextManager[object]:
    return need(torch.serialization, "safe_globals")([Settings])  # type: ignore[no-any-return]


@scenario("safe_globals", "refused inside")
def overlapping_safe_globals() -> None:
    def loading(gate: Gate) -> Work:
        def load() -> bool:
            with allowing:
                gate.stop()
                return loads_settings()

        return load

    allowing = allowing_settings()
    expect(all(crossed(loading, loading)), "a class was refused inside its block")
    expect(not loads_settings(), "a class is still allowed")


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


@scenario("mmap_options", "overwritten")
def load_beside_anothers_mmap_options() -> None:
    options = torch.serialization.set_default_mmap_options
    need(options, "__enter__")
    gate = Gate()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        torch.save(torch.ones(4), path := os.path.join(folder, "checkpoint.pt"))
        sharing = inside(lambda: options(mmap.MAP_SHARED))
        during(gate, sharing(gate), lambda: torch.load(path, mmap=True).zero_())
        expect(torch.load(path).all(), "a checkpoint was overwritten on disk")
