"""The README's commands work as printed, and the manual keeps up with the code."""

import os
import re
import sys

import pytest
import torch
from helpers import ROOT, TORCH, python, run

from fxtl_autopatch._patches import PATCHES

README = (ROOT / "README.md").read_text(encoding="utf-8")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = "".join(re.findall(r"```sh\n(.*?)```", README, re.DOTALL)).splitlines()
TEST_COMMAND = "python3 .ci/matrix.py 2.13"


def test_the_readmes_script_fails_on_stock_and_passes_patched():
    (script,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    assert python(script).stdout == "torch.Size([4])\n"
    error = "Detected that you are using FX" if TORCH < (2, 14) else "not installed as a submodule"
    assert error in python(script, status=1, FXTL_DISABLE=1).stderr and error in README


@pytest.mark.once
def test_readme_commands(new_venv, libraries, checkout):
    env = new_venv(libraries)
    launcher = env.folder / "bin" / "pip"
    launcher.write_text(f'#!/bin/sh\nexec "{env.python}" -m pip "$@"\n')
    launcher.chmod(0o755)
    path = f"{env.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
    quick_start, *others = (command for command in COMMANDS if command != TEST_COMMAND)
    too_old = torch.__version__ < "2.5"  # for the example's flex_attention
    if too_old:
        quick_start = quick_start.partition(" && ")[0]
    said = [run("sh", "-c", c, cwd=checkout, PATH=path).stdout for c in (quick_start, *others)]
    assert too_old or said[0].endswith(" 0 errors, 0 steps that differ, 0 eager calls\nclean\n")

    (check,) = (output for output in said if output.startswith("PATCH "))
    assert re.search(r"\n\d\d faults on stock PyTorch, 0 patched.\n$", check)
    assert max(map(len, check.splitlines())) < 80
    shown = README[README.index("PATCH  ") :].partition("```")[0]
    rows = [{tuple(line.split()[:3]) for line in text.splitlines()} for text in (shown, check)]
    assert {row for row in rows[0] if "FAULT" in row} & rows[1] == {("fx_patcher", "FAULT", "ok")}
    names = [line.split()[:1] for line in check.splitlines()]
    assert [name for name, p in PATCHES.items() if not p.opt_in and [name] not in names] == []


def test_ci_runs_the_readmes_test_command_and_the_long_tests():
    assert TEST_COMMAND in COMMANDS
    script = (ROOT / ".ci" / "run").read_text()
    assert re.search(f"\n{TEST_COMMAND}( [0-9.]+)*\n", script)
    assert f"\n{TEST_COMMAND} --long\n" in script


@pytest.mark.parametrize("page", ["patches.md", "versions.md"])
def test_every_patch_is_listed(page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    first_column = " ".join(re.findall(r"^\| (`.*?) \|", text, re.MULTILINE))
    assert set(PATCHES) <= set(re.findall(r"`(\w+)`", first_column))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def leads_somewhere(path, anchor):
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not leads_somewhere(*link)] == []


def anchors_of(page):
    """As GitHub makes them from headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.once
def test_the_index_and_the_tables_of_patches_are_up_to_date():
    assert run(sys.executable, ROOT / ".ci/write_index.py", "--check").stdout == ""


@pytest.mark.once
@pytest.mark.parametrize("page", ["training", "sweeps", "serving", "random-numbers"])
def test_the_code_on_a_page_runs(page, tmp_path):
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert any("assert" in block for block in blocks)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    run(sys.executable, "page.py", cwd=tmp_path)
