"""The race that `fxtl-autopatch check` runs for safe_globals."""

from contextlib import AbstractContextManager

import torch

from fxtl_autopatch._races.files import saved
from fxtl_autopatch._races.harness import Gate, Work, crossed, expect, need, scenario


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
