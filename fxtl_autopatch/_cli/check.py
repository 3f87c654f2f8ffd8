"""`check`: one real race for each patch, on stock PyTorch and as this environment has it."""

import importlib.util
import json
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from queue import SimpleQueue
from typing import Any

from .. import _races, status
from .._patches import AREAS, PATCHES
from .._races import ON_DEVICE, Row
from .._runtime.settings import no_such_patch, patch_names, with_areas
from .environment import find_pth, package_version, why_not_loaded
from .text import show

_WORDS = {"ok": "ok", "fault": "FAULT", "skip": "n/a"}
_STOCK = {"FXTL_DISABLE": "1"}
# These explain or warn. Stock's silence is no race, so it is left out of the count.
_NO_RACE = ("nested_trace_note", "race_warnings", "shared_seeds")
_LIST_GPUS = """
import json, torch
print(json.dumps([torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]))
"""

Race = tuple[str, Row, Row]  # a patch, and what happened on stock and patched


def _run_column(patches: list[str], environment: dict[str, str], rows: "SimpleQueue[Row]") -> None:
    done = 0
    with tempfile.TemporaryFile("w+") as errors:
        try:
            for row in _races.run(*patches, environment=environment, errors=errors):
                rows.put(row)
                done += 1
        finally:
            errors.seek(0)
            last = ["no output", *errors.read().strip().splitlines()][-1]
            for _ in patches[done:]:
                rows.put({"scenario": "", "result": "fault", "detail": f"did not run: {last}"})


def _on_the_cpu(patches: list[str]) -> Iterator[Race]:
    stock: SimpleQueue[Row] = SimpleQueue()
    patched: SimpleQueue[Row] = SimpleQueue()
    with ThreadPoolExecutor(2) as pool:
        pool.submit(_run_column, patches, _STOCK, stock)
        pool.submit(_run_column, patches, {}, patched)
        for patch in patches:
            yield patch, stock.get(), patched.get()


def _on_the_device(names: list[str], device: str) -> Iterator[Race]:
    with ThreadPoolExecutor(_races.AT_ONCE) as pool:
        started = []
        for name in names:
            race = partial(_races.run_on_device, name, device)
            stock, patched = (pool.submit(race, environment=e) for e in (_STOCK, {}))
            started.append((ON_DEVICE[name], stock, patched))
        for patch, stock, patched in started:
            yield patch, stock.result(), patched.result()


def _gpus() -> list[str]:
    done = subprocess.run([sys.executable, "-c", _LIST_GPUS], capture_output=True, check=False)
    return json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else []


def _why_no_fault(patch: str, stock: Row, patched: Row) -> str:
    """In brackets, why this row shows no fault on stock. The reason is the one of `status`."""
    if patched.get("state") == "not_needed":
        return f"(not needed: {patched['reason']})"
    if skipped := [row["detail"] for row in (patched, stock) if row["result"] == "skip"]:
        return f"({skipped[0]})"
    if patched["scenario"] in ON_DEVICE:
        return f"({patched['detail'] or 'these threads run freely, and did not collide'})"
    is_support = PATCHES[patch].area == "support"
    return "(it mends what other patches would break)" if is_support else "(no fault this time)"


def _print_row(patch: str, stock: Row, patched: Row) -> None:
    """A fault is printed in full, for a bug report."""
    detail = next((row["detail"] for row in (patched, stock) if row["result"] == "fault"), "")
    if "skip" in (stock["result"], patched["result"]) or not detail:
        detail = detail if patched["result"] == "fault" else _why_no_fault(patch, stock, patched)
    if patched["scenario"] in ON_DEVICE:
        print(f"\n{patched['scenario']}")
        if patched["result"] == "ok" and patched["detail"] not in detail:
            detail += f" ({patched['detail']})"
    show(f"{patch:23}{_WORDS[stock['result']]:7}{_WORDS[patched['result']]}", detail, 39)
    if patched["result"] == "fault":
        print(patched.get("traceback", ""), flush=True)


def _choose(only: Sequence[str], *, on_gpus: bool) -> tuple[list[str], list[str]]:
    """The patches whose race on the CPU is to run, and the races on the GPUs."""
    patches, races = list(status()), list(ON_DEVICE) * on_gpus
    if not only:
        return patches, races
    named = patch_names(" ".join(only))
    if unknown := [name for name in named if name not in (*AREAS, *patches, *races)]:
        if unknown[0] in PATCHES or unknown[0] in ON_DEVICE:
            raise ValueError(f"--only: {unknown[0]} needs FXTL_ENABLE, or --device cuda")
        raise ValueError(f"--only: {no_such_patch(unknown[0], races)}")
    names = with_areas(named)
    races = [race for race in races if race in names or ON_DEVICE[race] in names]
    return [patch for patch in patches if patch in names], races


def main(*, as_json: bool, device: str, only: Sequence[str] = ()) -> int:
    if importlib.util.find_spec("torch") is None:
        print("fxtl-autopatch check: torch is not installed: pip install torch", file=sys.stderr)
        return 1
    gpus = _gpus() if device == "cuda" else []
    if device == "cuda" and not gpus:
        reason = f"torch {package_version('torch')} sees no GPU"
        print(f"fxtl-autopatch check: {reason}; leave out --device cuda", file=sys.stderr)
        return 1
    try:
        patches, races = _choose(only, on_gpus=bool(gpus))
    except ValueError as error:
        print(f"fxtl-autopatch check: {error}", file=sys.stderr)
        return 2
    total = len(patches) + len(races)
    print(f"Running {total} races, twice each; importing torch...", file=sys.stderr)
    if gpus and not as_json:
        versions = [
            f"{name} {package_version(name)}" for name in ("fxtl-autopatch", "torch", "triton")
        ]
        show("", ", ".join([*versions, f"Python {platform.python_version()}", *gpus]), 0)
    rows: list[dict[str, Any]] = []
    for patch, stock, patched in chain(
        _on_the_cpu(patches) if patches else (), _on_the_device(races, device)
    ):
        columns = {
            column: {"result": row["result"], "detail": row["detail"]}
            for column, row in (("stock", stock), ("patched", patched))
        }
        rows.append({"patch": patch, "scenario": patched["scenario"], **columns})
        if as_json:
            print(f"{len(rows)}/{total} {patch}", file=sys.stderr)
            continue
        if len(rows) == 1:
            print(f"{'PATCH':23}{'STOCK':7}{'PATCHED':9}WHAT WENT WRONG")
        _print_row(patch, stock, patched)
    on_stock = sum(r["stock"]["result"] == "fault" and r["patch"] not in _NO_RACE for r in rows)
    left = sum(row["patched"]["result"] == "fault" for row in rows)
    if as_json:
        print(json.dumps({"clean": not left, "races": rows, "gpus": gpus}, indent=2))
    else:
        print(f"\n{on_stock} faults on stock PyTorch, {left} patched.")
        if left:
            cause, cure = why_not_loaded(find_pth()) or ("", "")
            show("", f"{cause}: {cure}." if cause else "`status` may say why.", 0)
    return int(bool(left))
