"""`check`: one real race for each patch, on stock PyTorch and as this environment has it."""

import importlib.util
import json
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from .. import _scenarios
from .._patches import PATCHES
from .environment import find_pth, why_not_loaded
from .text import show

_WORDS = {"ok": "ok", "fault": "FAULT", "skip": "n/a"}

Row = dict[str, str]


def _run_column(environment: dict[str, str], results: "SimpleQueue[Row]") -> None:
    done = 0
    with tempfile.TemporaryFile("w+") as errors:
        try:
            for result in _scenarios.run("first", environment=environment, errors=errors):
                results.put(result)
                done += 1
        finally:
            errors.seek(0)
            last = ["no output", *errors.read().strip().splitlines()][-1]
            for _ in range(done, len(PATCHES)):
                results.put({"scenario": "", "result": "fault", "detail": f"did not run: {last}"})


def _races() -> Iterator[tuple[str, Row, Row]]:
    stock: SimpleQueue[Row] = SimpleQueue()
    patched: SimpleQueue[Row] = SimpleQueue()
    with ThreadPoolExecutor(2) as pool:
        pool.submit(_run_column, {"FXTL_DISABLE": "1"}, stock)
        pool.submit(_run_column, {}, patched)
        for patch in PATCHES:
            yield patch, stock.get(), patched.get()


def main(*, as_json: bool) -> int:
    if importlib.util.find_spec("torch") is None:
        print("fxtl-autopatch check: torch is not installed: pip install torch", file=sys.stderr)
        return 1
    print(f"Running {len(PATCHES)} races, twice each; importing torch...", file=sys.stderr)
    rows = []
    for patch, stock, patched in _races():
        columns = {
            column: {"result": row["result"], "detail": row["detail"]}
            for column, row in (("stock", stock), ("patched", patched))
        }
        rows.append({"patch": patch, "scenario": patched["scenario"], **columns})
        if as_json:
            print(f"{len(rows)}/{len(PATCHES)} {patch}", file=sys.stderr)
            continue
        if len(rows) == 1:
            print(f"{'PATCH':23}{'STOCK':7}{'PATCHED':9}WHAT WENT WRONG")
        detail = next((r["detail"] for r in (patched, stock) if r["result"] == "fault"), "")
        verdicts = f"{patch:23}{_WORDS[stock['result']]:7}{_WORDS[patched['result']]:9}"
        detail = detail if len(detail) <= 40 else f"{detail[:37]}..."
        print((verdicts + detail).rstrip(), flush=True)
    faults = {c: sum(row[c]["result"] == "fault" for row in rows) for c in ("stock", "patched")}  # type: ignore[index]
    if as_json:
        print(json.dumps({"clean": not faults["patched"], "races": rows}, indent=2))
    else:
        print(f"\n{faults['stock']} faults on stock PyTorch, {faults['patched']} patched.")
        if faults["patched"]:
            cause, cure = why_not_loaded(find_pth()) or ("", "")
            show("", f"{cause}: {cure}." if cause else "`status` may say why.", 0)
    return int(bool(faults["patched"]))
