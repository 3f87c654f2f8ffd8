"""Slots, blocks and holds, without torch."""

import math
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from fxtl_autopatch._state import shared_changes
from fxtl_autopatch._state.blocks import Switch, TemporarySwitch
from fxtl_autopatch._state.helpers import lent
from fxtl_autopatch._state.namespaces import MATH, attributes_of, behind
from fxtl_autopatch._state.slots import MutableSlot, Slot, copy_for_helper
from fxtl_autopatch._state.threads import current


def elsewhere(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(60)


@pytest.fixture
def stranger():
    """Runs a function in a thread that is already there, and so works for nobody."""
    requests, answers = queue.SimpleQueue(), queue.SimpleQueue()

    def serve():
        while function := requests.get(timeout=60):
            answers.put(function())

    (thread := threading.Thread(target=serve)).start()
    yield lambda function: requests.put(function) or answers.get(timeout=60)
    requests.put(None)
    thread.join(60)


@pytest.mark.parametrize("seed", range(20))
def test_blocks_may_end_in_any_order_and_any_thread(seed):
    rng, switch, blocks = random.Random(seed), Switch("shared"), []
    with ExitStack() as stack:
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(3)]
        for number in range(60):
            thread = rng.choice(threads)
            if blocks and rng.random() < 0.45:
                thread.submit(blocks.pop(rng.randrange(len(blocks)))[1].close).result(60)
            else:
                blocks.append((thread, thread.submit(switch.open, value=number).result(60)))
            for thread in threads:
                own = ["shared", *(block.shared for owner, block in blocks if owner is thread)]
                assert thread.submit(switch.get).result(60) == own[-1]
    assert len(switch.holders) == len(blocks)


def test_a_restore_does_not_pin_what_a_public_block_gave():
    switch = TemporarySwitch(False)

    def flip_and_restore():
        before = switch.get()
        switch.set(not before)
        switch.set(before)

    with ThreadPoolExecutor(1) as pool:
        with switch.open(by_user=True, value=True):
            pool.submit(flip_and_restore).result(60)
        assert pool.submit(switch.get).result(60) is False


def test_a_helper_starts_with_the_values_and_keeps_its_changes():
    slot, table = Slot(0), MutableSlot(dict)
    slot.set(1)
    table.get()["a"] = 1

    def helper(values):
        with lent(values):
            seen = slot.get(), dict(table.get())
            slot.set(2)
            table.get().clear()
        return seen, slot.get()

    values = copy_for_helper(current())
    assert elsewhere(lambda: helper(values)) == ((1, {"a": 1}), 0)
    assert (slot.get(), table.get()) == (1, {"a": 1})
    slot.set(0)


def test_math_is_replaced_for_one_thread_and_its_dict_never(stranger):
    real = math.sqrt
    MATH.sqrt = abs
    seen = math.sqrt, stranger(lambda: math.sqrt), vars(math)["sqrt"]
    MATH.sqrt = real
    assert (seen, type(math)) == ((abs, real, real), type(random))


def test_a_dispatcher_gives_each_thread_its_function(stranger):
    class Owner:
        def method(self):
            return "real"

    real, view = Owner.method, attributes_of(Owner)
    view.method = own = lambda self: "own"
    assert (Owner().method(), stranger(Owner().method)) == ("own", "real")
    assert elsewhere(Owner().method) == "own"  # a helper
    assert (behind(Owner.method), stranger(lambda: behind(Owner.method))) == (own, real)
    view.method = real
    assert Owner.method is real


def test_another_wrapper_on_top_of_ours_stays():
    owner = SimpleNamespace(function="stock")
    with shared_changes.holding(
        "key", lambda: shared_changes.assignment(owner, "function", "ours")
    ):
        owner.function = "theirs"
    assert owner.function == "theirs"
