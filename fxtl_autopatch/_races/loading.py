"""Races with loading."""

import importlib.util
import io
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from .. import RaceWarning
from .._state import race_log
from .harness import Gate, Skip, Work, crossed, during, expect, need, scenario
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


@scenario("model_loading", "no weights")
def layer_built_during_empty_weights() -> None:
    if importlib.util.find_spec("accelerate") is None:
        raise Skip("accelerate is not installed")
    gate, empty = Gate(), importlib.import_module("accelerate").init_empty_weights
    layer = during(gate, inside(empty)(gate), lambda: torch.nn.Linear(2, 2))[1]
    expect(not layer.weight.is_meta, "a bystander's layer has no weights")


def overlapping_dtype_scopes_of_a_loader() -> None:
    """The warning knows a loader by its module's name, so this needs no library."""
    loader = {"__name__": "transformers.stand_in", "torch": torch}
    set_dtype = eval("lambda dtype: torch.set_default_dtype(dtype)", loader)

    @contextmanager
    def loading() -> Iterator[None]:
        set_dtype(torch.float64)
        yield
        set_dtype(torch.float32)

    crossed(inside(loading), inside(loading))


@scenario("race_warnings", "unreported")
def overlapping_loads_are_reported() -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        race_log.mode = "warn"
        overlapping_dtype_scopes_of_a_loader()
    expect(RaceWarning in [w.category for w in caught], "overlapping loads went unreported")
