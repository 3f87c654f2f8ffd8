"""The races of generator_lock, its checks for harm and its known limits."""

import sys
import warnings

import pytest
import torch
from helpers import python

from fxtl_autopatch._patches.random.generator_lock.race import LOCKED, draws_at_each_collection
from fxtl_autopatch._races.harness import Counting
from fxtl_autopatch._races.work import X
from patches.scenarios import Scenarios

scenarios = Scenarios("generator_lock")


@scenarios.as_on_stock()
def saved_generator_state_is_whole():
    """One normal draw leaves a second in store, which is part of the state."""
    torch.manual_seed(5)
    torch.randn(1), torch.randn(1, dtype=torch.float64)
    state = torch.get_rng_state()
    with torch.device("meta"), torch._subclasses.FakeTensorMode():
        under_modes = torch.get_rng_state()
    equal = [torch.equal(state, s) for s in (under_modes, torch.default_generator.get_state())]
    draws = [torch.randn(1).item(), torch.randn(1, dtype=torch.float64).item()]
    torch.set_rng_state(state)
    return equal, draws, torch.randn(1).item(), torch.randn(1, dtype=torch.float64).item()


@scenarios.as_on_stock()
def generator_state_saved_in_compiled_code():
    def replay(x):
        state = torch.get_rng_state()
        first = x + torch.rand(4)
        torch.set_rng_state(state)
        with torch.random.fork_rng(devices=[]):
            second = x + torch.rand(4)
        return first, second

    seen = []
    for function, arguments in ((replay, [X]), (torch.get_rng_state, [])):
        for fullgraph in (False, True):
            torch.compiler.reset()
            torch.manual_seed(0)
            counting = Counting()
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                try:
                    result = torch.compile(function, backend=counting, fullgraph=fullgraph)(
                        *arguments
                    )
                    seen.append([part.sum().item() for part in result[:2]])
                except Exception as error:
                    seen.append([type(error).__name__, str(error).partition("\n")[0]])
            seen += [
                [len(g.graph.nodes) for g in counting.graphs],
                [str(w.message) for w in warned],
            ]
    return seen


@scenarios.limit(LOCKED, only_if=sys.version_info < (3, 12))
def direct_get_state_during_a_collection():
    draws_at_each_collection(torch.default_generator.get_state)


# The deadlock itself keeps the GIL, so only a watchdog in C can end it.
before_3_12 = pytest.mark.skipif(
    sys.version_info >= (3, 12), reason="this Python does not collect inside an allocation"
)
# At every allocation of the work, another thread takes the generator's lock, as its own
# checkpoint would.
PROGRAM = """
import faulthandler, queue, threading, torch
from torch.utils.checkpoint import checkpoint
from fxtl_autopatch._patches.random.generator_lock.race import at_each_collection

asked, done = queue.SimpleQueue(), queue.SimpleQueue()

def other_thread():
    while asked.get(timeout=300):
        done.put(torch.default_generator.clone_state())

def meanwhile():
    faulthandler.dump_traceback_later(10, exit=True)
    asked.put(True)
    done.get(timeout=60)
    faulthandler.cancel_dump_traceback_later()

def step(reentrant):
    x = torch.ones(8, requires_grad=True)
    block = lambda t: torch.nn.functional.dropout(t).sin()
    checkpoint(block, x, use_reentrant=reentrant).sum().backward()

state = torch.get_rng_state()
work = lambda: {work}
work()  # for its imports
threading.Thread(target=other_thread, daemon=True).start()
at_each_collection(work, meanwhile)
print("finished")
"""


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("enabled", ["", "thread_seeds"])
@before_3_12
def test_a_checkpointed_step_finishes(reentrant, enabled):
    done = python(PROGRAM.format(work=f"step({reentrant})"), FXTL_ENABLE=enabled)
    assert done.stdout == "finished\n"


@pytest.mark.parametrize("disabled", ["1", "generator_lock,random_state,random_streams"])
@before_3_12
def test_it_deadlocks_without_the_patch(disabled):
    stacks = python(PROGRAM.format(work="step(False)"), FXTL_DISABLE=disabled, status=1).stderr
    assert "Timeout (0:00:10)" in stacks
    assert "in get_rng_state" in stacks
    assert "in other_thread" in stacks
