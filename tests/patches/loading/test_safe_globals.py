"""The races of safe_globals, its checks for harm and its known limits."""

import torch

from fxtl_autopatch._patches.loading.safe_globals.race import (
    Settings,
    allowing_settings,
    loads_settings,
)
from fxtl_autopatch._races.harness import Gate, Worker, during, expect, need
from fxtl_autopatch._races.work import inside
from patches.scenarios import Scenarios

scenarios = Scenarios("safe_globals")


@scenarios.harmless()
def load_beside_anothers_safe_globals():
    gate, allowing = Gate(), allowing_settings()
    loaded = during(gate, inside(lambda: allowing)(gate), loads_settings)[1]
    expect(loaded, "a loader thread was refused a class that an open block allows")


@scenarios.as_on_stock()
def safe_globals_in_one_thread():
    allowing, seen = need(torch.serialization, "safe_globals"), []
    with allowing([Settings]):
        seen.append(Settings in torch.serialization.get_safe_globals())
        torch.serialization.clear_safe_globals()
        seen.append(loads_settings())
    torch.serialization.add_safe_globals([Settings])
    seen.append(Worker(loads_settings).result())
    with allowing([Settings]):
        pass
    return [*seen, loads_settings()]
