"""The races of isolated_draws, its checks for harm and its known limits."""

from random import random

import torch

from fxtl_autopatch._races.harness import expect
from fxtl_autopatch._races.libraries import library
from patches.neighbours import Exporter
from patches.scenarios import Scenarios
from patches.shared.draws import draw
from patches.shared.threads import server, until_all_wait

scenarios = Scenarios("isolated_draws")


@scenarios.race("drawn twice")
def isolate_rng_rewinds_no_helper_of_torchs_stream():
    ask = server(draw)
    with library("lightning").pytorch.utilities.seed.isolate_rng():
        first = ask()
    expect(ask() != first, "numbers were drawn twice")


@scenarios.harmless()
def isolate_rng_undoes_draws_of_imported_names_beside_a_resting_thread():
    isolate_rng = library("lightning").pytorch.utilities.seed.isolate_rng
    rand = library("numpy").random.rand
    Exporter(torch.nn.Identity)
    until_all_wait()
    with isolate_rng():
        inside = random(), rand()
    expect((random(), rand()) == inside, "the draws were not undone")
