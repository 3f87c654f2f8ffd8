"""Several edits of one function compose, or the later one is a misfit."""

import ast
import importlib.util

import pytest
from helpers import python

from fxtl_autopatch._errors import Unfamiliar
from fxtl_autopatch._rewrite.edits import prologue, substitute, surround, wrap_body
from fxtl_autopatch._rewrite.source import Source
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.slots import Slot

TEXT = """
weight, bias = 1, 100

def compute(flag):
    total = 0
    if True:
        total += weight
    return total
"""


@pytest.fixture
def target(tmp_path):
    (path := tmp_path / "sample.py").write_text(TEXT)
    spec = importlib.util.spec_from_file_location("sample", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return Target(Source(module), (0, 0))


def results(target):
    return [target.module.compute(flag) for flag in (False, True)]


def test_an_edit_reaches_what_an_earlier_one_put_in(target):
    target.edit("compute", prologue("if flag: return weight + weight"))
    target.edit("compute", substitute("weight", by="HERE * 10"))
    assert results(target) == [10, 20]


def test_an_edit_reaches_a_word_that_only_a_template_has(target):
    target.edit("compute", substitute("weight", by="HERE + bias"))
    target.edit("compute", substitute("bias", by="HERE * 2"))
    assert results(target) == [201, 201]


def test_an_isolated_global_is_isolated_in_templates_too(target):
    target.edit("compute", substitute("weight", by="HERE + bias"))
    target.isolate({"bias": (slot := Slot(100))})
    slot.set(5)
    assert results(target) == [6, 6]


@pytest.mark.parametrize(
    "later",
    [
        substitute("weight", by="HERE * 10"),
        surround("return total", by="BODY", returning="HERE * 10"),
        wrap_body("BODY", returning="HERE * 10"),
    ],
)
def test_a_body_that_stands_twice_is_edited_once(target, later):
    target.edit("compute", wrap_body("if flag:\n    BODY\nelse:\n    BODY"), later)
    assert results(target) == [10, 10]


@pytest.mark.parametrize("later", [substitute("weight", by="HERE * 10"), prologue("abs(weight)")])
def test_an_edit_that_would_hold_on_one_path_only_is_a_misfit(target, later):
    target.edit("compute", substitute("weight", by="HERE if flag else bias"))
    with pytest.raises(Unfamiliar, match="`weight`"):
        target.edit("compute", later)
    assert results(target) == [100, 1]


def test_a_parse_that_another_threads_has_spoilt_is_repeated(target, monkeypatch):
    def parse_every_other_time(text, stock=ast.parse):
        spoilt.append(text)
        if len(spoilt) % 2:
            raise SystemError("AST constructor recursion depth mismatch")
        return stock(text)

    spoilt = []
    with monkeypatch.context() as patch:
        patch.setattr(ast, "parse", parse_every_other_time)
        target.edit("compute", substitute("weight", by="HERE + 6"))
    assert spoilt and results(target) == [7, 7]


def test_no_edit_of_the_installed_libraries_misses_code():
    """Each edit must replace all that it wants, in the source and in any other edit's template.
    This counts by a plain walk of the tree, and shares none of the editor's shortcuts."""
    code = """
        import ast, fxtl_autopatch
        from fxtl_autopatch._rewrite.recompile import edited, edits_of
        from fxtl_autopatch._runtime import apply
        fxtl_autopatch.assert_active()
        apply.import_targets(libraries=True)
        assert not [p for p in fxtl_autopatch.status().values() if "two edits" in p["reason"]]
        targets = [target for name in apply.WANTED for target in apply.applied(name)]
        sources = {function: target.source for target in targets for function, _ in target.edits}
        checked = 0
        for function, source in sources.items():
            edits = list(dict.fromkeys(edits_of(function)))
            for number, edit in enumerate(edits):
                if edit.changes is None or len(edits) == 1:
                    continue
                checked += 1
                tree = edited(function, source, edits[:number])
                wanted = set(filter(edit.changes, ast.walk(tree)))
                inner = {node for outer in wanted for node in list(ast.walk(outer))[1:]}
                if edit.apply(tree, source) < len(wanted - inner):
                    print(function.__qualname__, "misses", edit.expected)
                for later in edits[number + 1 :]:
                    if any(map(edit.changes, ast.walk(ast.parse(later.template)))):
                        print(function.__qualname__, "gets back", edit.expected)
        print(checked)
    """
    *misses, checked = python(code).stdout.splitlines()
    assert misses == [] and int(checked) > 40


def test_no_patch_replaces_a_helper_that_another_has_given_a_module():
    code = """
        import sys, fxtl_autopatch
        from fxtl_autopatch._rewrite.target import Target

        def provide(target, /, **helpers):
            for name, helper in helpers.items():
                if vars(target.module).get(f"_fxtl_{name}", helper) != helper:
                    print(target.module.__name__, name)
            stock(target, **helpers)

        stock, Target.provide = Target.provide, provide
        fxtl_autopatch.assert_active()
        sys.modules["fxtl_autopatch._runtime.apply"].import_targets(libraries=True)
    """
    assert python(code).stdout == ""
