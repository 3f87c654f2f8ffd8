"""The deadlock on the generator's lock. It keeps the GIL, so only a watchdog in C can end it."""

import sys

import pytest
from helpers import python

pytestmark = pytest.mark.skipif(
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
def test_a_checkpointed_step_finishes(reentrant, enabled):
    done = python(PROGRAM.format(work=f"step({reentrant})"), FXTL_ENABLE=enabled)
    assert done.stdout == "finished\n"


@pytest.mark.parametrize("disabled", ["1", "generator_lock,random_state,random_streams"])
def test_it_deadlocks_without_the_patch(disabled):
    stacks = python(PROGRAM.format(work="step(False)"), FXTL_DISABLE=disabled, status=1).stderr
    assert "Timeout (0:00:10)" in stacks
    assert "in get_rng_state" in stacks
    assert "in other_thread" in stacks
