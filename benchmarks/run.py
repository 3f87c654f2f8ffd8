"""Measures what the package costs, and compares it with the other ways to cope with threads.

    python benchmarks/run.py [PART ...] [--runs N]

Run it with the Python of an environment that has the package's `test` extra, on a machine that
has Valgrind and nothing else to do. It prints Markdown tables, and `threads` redraws the chart.
"""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import chart
import features
import start_up
import workers
from instructions import counted

HERE = Path(__file__).resolve().parent
STOCK, PATCHED = {"FXTL_DISABLE": "1"}, {"FXTL_DISABLE": ""}
OURS, LOCK = "fxtl_autopatch", "every-step lock"
RIVALS = ["stock torch", "first-step lock", "error_on_nested_fx_trace=False", "wrapper module"]

# The key in overhead.py's output, and what it measures.
OVERHEAD = {
    "import torch": "`import torch`",
    "first compile": "The first compile, with its imports",
    "warm call": "A warm compiled `t + 1`",
    "warm step": "A warm compiled forward and backward",
    "warm model": "A warm compiled model of 100 `nn.Linear` layers",
    "module call": "An eager `nn.Linear` call",
    "bystander": "The same beside a trace, against stock with none",
    "parameter": "A parameter look-up",
    "idle threads": "A compile beside 1,000 idle threads",
    **{
        f"{trace} {layers}": f"`{trace}`, {layers:,} layers"
        for trace in ("symbolic_trace", "make_fx")
        for layers in (100, 1000)
    },
}
DRAWS = {
    "alone": "In one thread",
    "idle": "After a seed, beside an idle thread",
    "worker": "In a seeded worker",
}

Row = Iterable[object]


def table(*rows: Row) -> None:
    head, *body = [list(map(str, row)) for row in rows]
    lines = [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body)]
    print(*lines, "", sep="\n", flush=True)


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"


def script(name: str, *arguments: object, **variables: str) -> Any:
    command = [sys.executable, str(HERE / name), *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode > 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])  # a signal


def start_up_cost(runs: int) -> None:
    ratios = start_up.ratios()
    kinds = ("standard-library", "two-line")
    measures = ["`python -c pass`", *(f"Importing {start_up.MODULES} {k} modules" for k in kinds)]
    table(
        ["Against no hook", *ratios],
        *(
            [name, *(f"{hook[i]:.3f}" for hook in ratios.values())]
            for i, name in enumerate(measures)
        ),
    )


def overhead(runs: int) -> None:
    def column(variables: dict[str, str]) -> tuple[dict[str, float], dict[str, float]]:
        peaks = [script("overhead.py", "memory", **variables) for _ in range(3)]
        output = counted([sys.executable, str(HERE / "overhead.py"), "instructions"], **variables)
        return json.loads(output[1]), {key: median(p[key] for p in peaks) for key in peaks[0]}

    with ThreadPoolExecutor(2) as pool:
        (stock, stock_peak), (patched, patched_peak) = pool.map(column, (STOCK, PATCHED))
    more = {key: (patched_peak[key] - stock_peak[key]) / 1024 for key in stock_peak}
    table(
        ["Against stock", "Stock, instructions", "Ratio"],
        *(
            [name, f"{stock[k]:,.0f}", f"{patched[k] / stock[k]:.3f}"]
            for k, name in OVERHEAD.items()
        ),
    )
    table(
        ["Peak memory after", "More than stock"],
        *([OVERHEAD[key], f"{megabytes:.1f} MB"] for key, megabytes in more.items()),
    )


def _train(runs: int) -> dict[str, list[dict[str, Any]]]:
    killed = {"crashed": True, "wrong": 0, "eager": 0, "rate": None}
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in (*RIVALS, LOCK, OURS)}
    with tempfile.TemporaryDirectory() as folder:
        reference = Path(folder, "reference.pt")
        script("strategies.py", "reference", reference, **STOCK)
        for _ in range(runs):  # in rotation, so that a drift in the machine's speed falls on all
            for name, found in results.items():
                variables = PATCHED if name == OURS else STOCK
                found.append(script("strategies.py", name, reference, **variables) or killed)
    return results


def _summaries(runs: int) -> Iterator[tuple[chart.Bar, str]]:
    results = _train(runs)
    rates = {name: [r["rate"] for r in found if r["rate"]] for name, found in results.items()}
    for name, found in results.items():
        speeds = [rate / median(rates[LOCK]) for rate in rates[name]]
        bar = chart.Bar(
            name,
            runs,
            clean=sum(not (r["crashed"] or r["wrong"] or r["eager"]) for r in found),
            crashed=sum(r["crashed"] for r in found),
            wrong=sum(r["wrong"] for r in found),
            eager=sum(r["eager"] for r in found),
            speed=median(speeds) if speeds else None,
        )
        yield bar, f"{min(speeds):.2f} to {max(speeds):.2f}" if speeds else "-"


def threads(runs: int) -> None:
    summaries = list(_summaries(runs))
    bars = [bar for bar, _ in summaries]
    table(
        ["Strategy", "Clean runs", "Crashed runs", "Wrong steps", "Eager calls", "Speed", "Range"],
        *(
            [b.name, f"{b.clean} of {runs}", b.crashed, b.wrong, b.eager, b.speed_text, spread]
            for b, spread in summaries
        ),
    )
    title = f"Training in four threads: torch {version('torch')}, {os.cpu_count()} cores"
    (HERE.parent / "docs" / "strategies.svg").write_text(chart.svg(title, bars), encoding="utf-8")


def _latency(runs: int, *options: str) -> str:
    locked, free = (
        median(script("contention.py", "latency", *lock, *options, **env) for _ in range(runs))
        for lock, env in ((["lock"], STOCK), ([], PATCHED))
    )
    return f"{locked / free:.1f} times shorter ({free * 1e3:.0f} ms, {locked * 1e3:.0f} ms)"


def contention(runs: int) -> None:
    alone, stock, ours = (
        script("contention.py", "cold", count, **variables)
        for count, variables in ((1, STOCK), (8, STOCK), (8, PATCHED))
    )
    stock_start, our_start = (
        median(script("contention.py", "start", 256, **variables) for _ in range(runs))
        for variables in (STOCK, PATCHED)
    )
    table(
        ["Measure", "Result"],
        ["The slowest call, against the every-step lock", _latency(runs)],
        ["The same, with `gc.freeze()` after warming up", _latency(runs, "frozen")],
        ["A cold start of 256 threads, against stock", f"{our_start / stock_start:.2f}"],
        [
            "Compiles for 8 threads on the same 5 shapes",
            f"{ours} (one thread: {alone}; stock: {stock})",
        ],
    )


def draws(runs: int) -> None:
    rows: list[Row] = []
    for where, title in DRAWS.items():
        pairs = [[script("draws.py", where, **c) for c in (STOCK, PATCHED)] for _ in range(runs)]
        stock, ours = map(min, zip(*pairs, strict=True))
        rows.append([title, f"{stock * 1e6:.1f} µs", f"{ours / stock:.2f}"])
    table(["`torch.rand(1)`", "Stock", "Ratio"], *rows)


def each_feature(runs: int) -> None:
    def cell(name: str, size: str) -> str:
        seconds, ratio = features.compare(name, size, STOCK, PATCHED, seconds=1.5 * runs)
        return f"{ratio:.2f} ({duration(seconds)})"

    table(
        ["Against stock (stock's time)", *map(str.capitalize, features.SIZES)],
        *(
            [title, *(cell(name, size) for size in features.SIZES)]
            for name, (title, _) in features.FEATURES.items()
        ),
    )


def gpu_calls(runs: int) -> None:
    found = script("../tests/gpus.py", HERE / "gpu_calls.py", **PATCHED)
    table(
        ["The package's calls, of all Python calls", "3 blocks", "100 blocks"],
        *([name, *(f"{own:,} of {total:,}" for own, total in row)] for name, row in found.items()),
    )


def strict_import(runs: int) -> None:
    command = [sys.executable, "-c", "import os, torch; os._exit(0)"]
    with ThreadPoolExecutor(2) as pool:
        settings = STOCK, {**PATCHED, "FXTL_STRICT": "1"}
        stock, strict = pool.map(lambda variables: counted(command, **variables)[0], settings)
    row = ["A process that imports torch under `FXTL_STRICT=1`", f"{strict / stock:.3f}"]
    table(["Against stock", "Instructions"], row)


def _side_by_side(pairs: list[Any], *measures: tuple[str, str, str]) -> list[Row]:
    """Each pair has the figures of threads and of processes."""
    if any(threads["results"] != processes["results"] for threads, processes in pairs):
        sys.exit("threads and processes gave different results")
    rows: list[Row] = []
    for name, key, unit in measures:
        ours, theirs = (median(pair[side][key] for pair in pairs) for side in (0, 1))
        digits = int(unit == "s")
        rows.append(
            [name, *(f"{n:,.{digits}f} {unit}" for n in (ours, theirs)), f"{ours / theirs:.2f}"]
        )
    return rows


_SIDES = ["", "Threads", "Stock processes", "Ratio"]


def processes(runs: int) -> None:
    usual = {k: v for k, v in os.environ.items() if k != "TORCHINDUCTOR_COMPILE_THREADS"}
    sides = ([[0, 1]], PATCHED), ([[0], [1]], STOCK)
    cold, warm = [], []
    with tempfile.TemporaryDirectory() as folder:
        # Every cache starts with Inductor's one-off probe of the CPU, and nothing else.
        cache, probed = Path(folder, "cache"), Path(folder, "probed")
        usual["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
        probe = "import torch; torch.compile(lambda x: x.sin() + 1)(torch.ones(8))"
        subprocess.run([sys.executable, "-c", probe], env=usual | STOCK, check=True)
        shutil.copytree(cache, probed)
        for _ in range(max(runs, 5)):
            cold.append([]), warm.append([])
            for groups, variables in sides:
                shutil.rmtree(cache), shutil.copytree(probed, cache)
                cold[-1].append(workers.measure("train", groups, usual | variables))
                timed = usual | variables | {"TIME_STEPS": "1"}
                warm[-1].append(workers.measure("train", groups, timed))
    table(
        _SIDES,
        *_side_by_side(cold, ("cold start", "seconds", "s"), ("memory", "megabytes", "MB")),
        *_side_by_side(
            warm,
            ("warm-cache start", "seconds", "s"),
            ("throughput", "rate", "steps/s"),
        ),
    )


def sweep(runs: int) -> None:
    save = (
        "import sys, transformers as t; config = t.GPT2Config(n_layer=2, n_head=2, n_embd=64, "
        "vocab_size=512); t.AutoModelForCausalLM.from_config(config).save_pretrained(sys.argv[1])"
    )
    sides = ([[0, 1, 2, 3]], PATCHED), ([[0], [1], [2], [3]], STOCK)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", save, folder], check=True, capture_output=True)
        usual = {**os.environ, "MODEL": folder}
        pairs = [
            [workers.measure("sweep", groups, usual | variables) for groups, variables in sides]
            for _ in range(runs)
        ]
    measures = (
        ("four trials, time", "seconds", "s"),
        ("four trials, memory", "megabytes", "MB"),
    )
    table(_SIDES, *_side_by_side(pairs, *measures))


def lightning(runs: int) -> None:
    sides = ([[0, 1, 2]], PATCHED), ([[0], [1], [2]], STOCK)
    pairs = [
        [workers.measure("lightning", groups, os.environ | column) for groups, column in sides]
        for _ in range(runs)
    ]
    measures = (
        ("three Lightning trials, time", "seconds", "s"),
        ("three Lightning trials, memory", "megabytes", "MB"),
    )
    table(_SIDES, *_side_by_side(pairs, *measures))


def lasting(runs: int) -> None:
    found = script("lasting.py", **PATCHED)
    table(
        ["After", "More objects", "More cache entries", "Cost of reading an option"],
        *(
            [name, objects, entries, f"{cost:.2f}"]
            for name, (objects, entries, cost) in found.items()
        ),
    )


PARTS = {
    "processes": processes,
    "sweep": sweep,
    "lightning": lightning,
    "lasting": lasting,
    "strict": strict_import,
    "start-up": start_up_cost,
    "overhead": overhead,
    "threads": threads,
    "contention": contention,
    "draws": draws,
    "features": each_feature,
}
WITH_A_CUDA_BUILD = {"gpu": gpu_calls}  # not run unless it is named


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    known = PARTS | WITH_A_CUDA_BUILD
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(known))
    parser.add_argument("--runs", type=int, default=3, help="of each timed job")
    args = parser.parse_args()
    if unknown := set(args.parts) - known.keys():
        parser.error(f"there is no part called {', '.join(unknown)}")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    print(f"torch {version('torch')}, Python {platform.python_version()}, {machine}\n")
    for part in args.parts or PARTS:
        known[part](args.runs)


if __name__ == "__main__":
    main()
