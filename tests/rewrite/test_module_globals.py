"""The mechanism on its own, without torch."""

import importlib.util
import inspect
import pickle
import random
import sys
import textwrap
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import pytest

from fxtl_autopatch._errors import Unfamiliar
from fxtl_autopatch._rewrite.edits import substitute
from fxtl_autopatch._rewrite.source import Source
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.blocks import Switch
from fxtl_autopatch._state.slots import MutableSlot, Slot

PRELUDE = """
import contextlib, functools
G = 0
other = 100
registry = []

def decorate(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args), G
    return wrapper
"""

# Each defines F(n), which uses the global G in some way, or only seems to.
SHAPES = [
    "def F(n):\n    return G + n",
    "def F(n):\n    global G\n    G = n",
    "def F(n):\n    global G, other\n    G += n\n    return G",
    "def F(n):\n    global G\n    del G",
    "def F(n):\n    global G\n    G, (a, *b) = n, (1, 2)\n    return a, b",
    "def F(n):\n    global G\n    for G in range(n):\n        pass",
    "def F(n):\n    global G\n    with contextlib.nullcontext(n) as G:\n        return G",
    "def F(G):\n    return G",
    "def F(n):\n    G = n\n    return (lambda: G)()",
    "def F(n):\n    G: int = n\n    return G",
    "def F(n):\n    [(G := k) for k in range(n + 1)]\n    return G",
    "def F(n):\n    def inner(a: G = G) -> 'G':\n        return a\n    return inner()",
    "def F(n):\n    G = 5\n    def inner():\n        nonlocal G\n        G += n\n    inner()\n"
    "    return G",
    "def F(n):\n    import math as G\n    return G.floor(n)",
    "def F(n):\n    try:\n        1 / 0\n    except Exception as G:\n        return str(G)",
    "def F(n):\n    match n:\n        case G:\n            return G",
    "@decorate\n@decorate\ndef F(n):\n    return G - n",
    "@functools.lru_cache(0)\ndef F(n):\n    return G * n",
    "def F_make(k):\n    def closure(n):\n        global G\n        G = k + n\n"
    "    return closure\nF = F_make(7)",
    "def F_steps(n):\n    global G\n    for _ in range(n):\n        G = G + 1\n        yield G\n"
    "def F(n):\n    return list(F_steps(n))",
    "@contextlib.contextmanager\ndef F_set(n):\n    global G\n    old, G = G, n\n    try:\n"
    "        yield\n    finally:\n        G = old\n"
    "def F(n):\n    with F_set(n):\n        return G",
    "class F_Base:\n    def m(self):\n        return G\n"
    "class F_Child(F_Base):\n    __p = 3\n"
    "    def m(self):\n        return super().m() + self.__p + G\n"
    "    @property\n    def p(self):\n        return G\n"
    "    @staticmethod\n    def s():\n        return G\n"
    "def F(n):\n    return F_Child().m(), F_Child().p, F_Child.s()",
    "@registry.append\ndef F(n):\n    return G, n\ndef F(n, at=len(registry) - 1):\n"
    "    return registry[at](n)",
    'def F(n):\n    """G, in words."""\n    return G, """\nG at the margin\n"""',
    "def F(\n    n,\n):\n    return (\n        G\n    )  # é",
]
# These use the global, and also have a G of their own.
WITH_NAMESAKES = [
    "def F(n):\n    return [G for G in range(n)], G",
    "def F(n):\n    return [G for G in [G, n]], {k: G for k in range(2) if G}",
    "def F(n):\n    return (lambda G=G: G + n)(), f'{G=}'",
    "def F(n):\n    G = 5\n    def inner():\n        global G\n        G = n\n    inner()\n"
    "    return G",
    "def F(n):\n    class C:\n        G = n\n        a = G\n        def m(self):\n"
    "            return G\n    return C.a, C().m()",
]


@pytest.fixture
def load(tmp_path):
    def load(text, name="sample"):
        path = tmp_path / f"{name}.py"
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        spec = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return load


def isolate(module, slot=None, *, quick_in=(), late=False):
    target = Target(Source(module, late=late), (0, 0))
    target.isolate({"G": slot or Slot(0)}, quick_in=quick_in)
    return target


def elsewhere(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(60)


def perform(module, action, function, n):
    try:
        if action == "call":
            return getattr(module, function)(n)
        if action == "get":
            return module.G
        if action == "set":
            module.G = n
        elif action == "delete":
            del module.G
        else:
            with mock.patch.object(module, "G", n):
                result = getattr(module, function)(n)
                module.G = n  # mock cannot take back a property that was deleted under it
            return result
    except (NameError, AttributeError) as error:
        return type(error)


@pytest.mark.parametrize("seed", range(40))
def test_each_thread_behaves_as_with_a_stock_module_of_its_own(load, seed):
    rng = random.Random(seed)
    shapes = rng.sample(SHAPES, 12)
    future = rng.choice(["", "from __future__ import annotations\n"])
    text = future + PRELUDE
    for number, shape in enumerate(shapes):
        text += "\n" * rng.randint(1, 3) + shape.replace("F", f"f{number}") + "\n"
    shared, private = load(text), [load(text) for _ in range(3)]
    isolate(shared, quick_in=[f"f{n}" for n in range(12) if rng.random() < 0.5])
    with ExitStack() as stack:
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in private]
        for _ in range(200):
            who = rng.randrange(3)
            action = rng.choice(["call"] * 8 + ["get", "set", "set", "delete", "mock"])
            if action == "mock":  # it saves what is in the dict, which is the last writer's value
                for module in (shared, private[who]):
                    threads[who].submit(setattr, module, "G", 0).result(60)
            step = action, f"f{rng.randrange(len(shapes))}", rng.randrange(4)
            got = threads[who].submit(perform, shared, *step).result(60)
            assert got == perform(private[who], *step), (step, text)


def test_a_function_keeps_its_identity_and_lines(load):
    module = load("G = 0\n\n\ndef f(a, *, b=2):\n    'doc'\n    return a / G\nalias = f")
    before = module.f, inspect.signature(module.f), inspect.getsource(module.f), "doc"
    isolate(module)
    f = module.alias
    assert (f, inspect.signature(f), inspect.getsource(f), f.__doc__) == before
    with pytest.raises(ZeroDivisionError) as caught:
        f(1)
    assert traceback.extract_tb(caught.tb)[-1][1:] == (6, "f", "return a / G")


def test_the_module_still_imports_lists_and_pickles(load, monkeypatch):
    module = load("G = 3")
    monkeypatch.setitem(sys.modules, "sample", module)
    isolate(module)
    from sample import G

    assert (G, "G" in dir(module)) == (3, True)
    assert pickle.loads(pickle.dumps(module)) is module


def test_mutable_values_are_fresh_in_each_thread(load):
    module = load("G = ['first']\ndef add(x):\n    G.append(x)\n    return G")
    isolate(module, MutableSlot(list))
    assert elsewhere(lambda: module.add(1)) == [1]
    assert module.add(2) == ["first", 2]


def test_a_switch_is_shared_except_while_it_is_open(load):
    module, switch = load("G = 0\ndef get():\n    return G"), Switch()
    isolate(module, switch, quick_in=["get"])
    module.G = 1
    block = switch.open()
    module.G = 2
    assert (module.get(), elsewhere(module.get)) == (2, 1)
    block.close()
    assert module.get() == 1


def test_undo_gives_back_the_stock_module(load):
    module = load("G = 0\ndef get():\n    return G")
    code, target = module.get.__code__, isolate(module)
    module.G = 4
    target.undo()
    assert (module.get.__code__, type(module), elsewhere(module.get)) == (code, type(sys), 4)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("H = 0", "it has no G"),
        ("G = 0\nf = lambda: G", "lambda"),
        ("import contextvars\nG = contextvars.ContextVar('G')", "is now a ContextVar"),
        ("G = 0\ndef f():\n    global G\n    import os as G", "unusual"),
        ("G = 0\ndef f():\n    global G\n    return (G := 1)", "unusual"),
    ],
)
def test_what_cannot_be_rewritten_is_refused_and_undone(load, text, cause):
    module = load(f"def first():\n    return G\n{text}")
    code, target = module.first.__code__, Target(Source(module), (0, 0))
    with pytest.raises(Unfamiliar, match=cause):
        target.isolate({"G": Slot(0)})
    target.undo()
    assert (module.first.__code__, type(module)) == (code, type(sys))


def test_generated_methods_are_passed_over(load):
    module = load("""
        import dataclasses
        @dataclasses.dataclass
        class Counter:
            count: int = 0
        def read(counter):
            return counter.count
    """)
    Target(Source(module), (0, 0)).edit_naming("count", substitute("counter.count", by="HERE + 1"))
    assert module.read(module.Counter(4)) == 5


def test_a_file_edited_since_its_import_is_refused(load):
    module = load("G = 0\ndef f():\n    return G")
    load("G = 0\ndef f():\n    return abs(G) + 1000")
    with pytest.raises(Unfamiliar, match="changed on disk"):
        isolate(module, late=True)


def test_a_call_under_way_is_refused(load):
    module = load("G = 0\ndef f():\n    yield\n    yield G")
    generator = module.f()
    next(generator)
    with pytest.raises(Unfamiliar, match="is running"):
        isolate(module, late=True)
    assert next(generator) == 0


def test_after_a_late_start_a_call_under_way_sees_the_latest_value_as_on_stock(load):
    module = load("G = 0\ndef f(gate):\n    gate.wait(60)\n    gate.wait(60)\n    return G")
    gate = threading.Barrier(2)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(module.f, gate)
        gate.wait(60)
        isolate(module, late=True)
        module.G = 1
        gate.wait(60)
        assert (call.result(60), module.G) == (1, 1)


@pytest.mark.parametrize("shape", WITH_NAMESAKES)
def test_a_function_with_a_namesake_of_the_global_is_refused(load, shape):
    with pytest.raises(Unfamiliar, match="has its own G"):
        isolate(load(PRELUDE + shape))
