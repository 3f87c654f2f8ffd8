"""The races of isolated_draws, its checks for harm and its known limits."""

from fxtl_autopatch._races.harness import expect
from fxtl_autopatch._races.libraries import library
from patches.scenarios import Scenarios
from patches.shared.draws import draw
from patches.shared.threads import server

scenarios = Scenarios("isolated_draws")


@scenarios.race("drawn twice")
def isolate_rng_rewinds_no_helper_of_torchs_stream():
    ask = server(draw)
    with library("lightning").pytorch.utilities.seed.isolate_rng():
        first = ask()
    expect(ask() != first, "numbers were drawn twice")
