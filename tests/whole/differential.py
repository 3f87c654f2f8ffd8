"""Runs seeded programs of everyday steps on stock PyTorch and patched, and compares all they see.

    python tests/whole/differential.py --programs 200 --first 1000

After each step it compares the result or error, the warnings, the graphs compiled and run, both
random streams and the global settings. Odd programs are patched with FXTL_ENABLE=all.
For `--settings gpu`, start it through tests/gpus.py.
"""

import argparse
import asyncio
import functools
import hashlib
import json
import logging
import os
import random
import re
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import fxtl_autopatch

TIMEOUT = 300
SETTINGS = ("alone", "ticking", "inside", "busy", "pool", "instrumented", "device", "worker")
# In these no two jobs ever overlap, so nothing may be imitated either.
QUIET = ("idle pool", "to_thread", "unjoined")
SETTINGS += QUIET

# Every intended difference from stock that a program with one busy thread can see, and what keeps
# it out of the comparison. docs/patches.md gives the reasons.
INTENDED = {
    "the main thread's config assignments reach other threads": "they are made in the pool too",
    "a device thread reads its caller's config on 2.12 and later": "no limit is set for a device",
    "under an imitated dtype, C++'s warnings name the mode's file": "that step's files are cut",
    "the nested-trace error has a note": "notes are not compared",
    "a strict export keeps what another live thread compiled": "the pool has one worker",
}


_idle_pool = ThreadPoolExecutor(1)  # it has no thread until it is given work


def plain(value):
    """JSON-ready, with tensors as digests and no addresses."""
    import torch

    if isinstance(value, torch.Tensor):
        return hashlib.md5(repr(value.cpu().tolist()).encode()).hexdigest()[:8]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return re.sub(r"0x[0-9a-f]+|\d{12,}", "0x", str(value))


def program(number, setting):
    """A list of (block or None, [(step, its seed)])."""
    import everyday_steps as steps
    import torch

    rng = random.Random(number)
    left_out = []
    blocks = list(steps.BLOCKS)
    if setting == "device" and hasattr(torch.utils._config_module, "ContextVar"):
        left_out.append(steps.assign)
        blocks.remove("patch")
    if setting in ("warm pool", "unjoined"):  # only the main thread's assignments reach others
        left_out.append(steps.assign)
    usable = [step for step in steps.STEPS if step not in left_out]
    usable += [steps.checkpoint] * 15 * (setting == "device")
    parts = [(None, [(steps.seed, number)])]
    for _ in range(4):
        block = rng.choice(blocks) if rng.random() < 0.4 else None
        parts.append((block, [(rng.choice(usable), rng.random()) for _ in range(2)]))
    if setting in QUIET:
        newest = steps.STEPS[-4:][number % 4]
        parts.append((None, [(newest, rng.random()), (steps.imitations_in_use, 0)]))
    return parts


def observe(step, seed, seen_warnings):
    import everyday_steps as steps
    import torch

    try:
        result = plain(step(random.Random(seed)))
    except Exception as error:
        result = [type(error).__name__, plain(str(error).strip().partition("\n")[0])]
    assert not fxtl_autopatch.report()["races"], "a false alarm"
    streams = plain([torch.get_rng_state(), torch.tensor(random.getstate()[1])])
    counts = [steps.graphs[:], len(steps.runs)]
    said, seen_warnings[:] = seen_warnings[:], []
    return {"result": result, "warnings": said, "graphs": counts, "streams": streams} | plain(
        steps.settings()
    )


def run_program(number, setting):
    import everyday_steps as steps
    from patches import neighbours

    def tick():
        while not threading.Event().wait(0.001):
            pass

    if setting == "instrumented":
        import sentry_sdk
        from opentelemetry.instrumentation.threading import ThreadingInstrumentor

        sentry_sdk.init(dsn=None, auto_enabling_integrations=False)  # sends nothing
        ThreadingInstrumentor().instrument()
    if setting == "worker":  # blocks are opened off the main thread, around a pool that is warm
        with ThreadPoolExecutor(1) as outer:
            return outer.submit(run_program, number, "warm pool").result(TIMEOUT)
    if setting in ("inside", "busy"):  # wholly inside one worker, or beside a user of torch
        return neighbours.SETTINGS[f"@{setting}"](lambda: run_program(number, "alone"))
    if setting == "to_thread" and threading.current_thread() is threading.main_thread():
        neighbours.use_torch()
        return asyncio.run(asyncio.to_thread(run_program, number, setting))
    if setting == "idle pool":
        _idle_pool.submit(neighbours.use_torch).result(TIMEOUT)
    if setting in ("ticking", "instrumented"):
        threading.Thread(target=tick, daemon=True).start()
    if setting == "device":
        import stand_in

        steps.device = stand_in.DEVICES[1]
    pool = ThreadPoolExecutor(1) if setting in ("pool", "instrumented", "warm pool") else None
    if setting == "warm pool":
        pool.submit(int).result(TIMEOUT)
    said, log = [], []
    warnings.simplefilter("always")
    warnings.simplefilter("ignore", ResourceWarning)  # these come whenever garbage is collected
    warnings.showwarning = lambda message, kind, file, *_: said.append(
        [kind.__name__, plain(str(message)[:80]), Path(file).name]
    )

    def run(part):
        for step, seed in part:
            if pool and step is steps.assign:
                step(random.Random(seed))
            work = functools.partial(observe, step, seed, said)
            if setting == "unjoined":
                seen = neighbours.in_an_unjoined_thread(work)
            else:
                seen = pool.submit(work).result(TIMEOUT) if pool else work()
            if step in (steps.train_in_a_precision, steps.build_from_numpy_scalars):
                seen["warnings"] = [warning[:2] for warning in seen["warnings"]]
            log.append({"step": f"{step.__name__} {seed}", **seen})

    for block, part in program(number, setting):
        try:
            manager = block and steps.BLOCKS[block]()
        except AttributeError:  # this torch lacks it
            manager = None
        if manager:
            with manager:
                run(part)
        else:
            run(part)
    return [*log, {"step": "the end", **plain(steps.settings())}]


def run_on_gpus(number):
    import gpu_steps
    import torch

    rng, log = random.Random(number), []
    torch.manual_seed(number)
    for step in rng.choices(gpu_steps.STEPS, k=20):
        try:
            result = plain(step(rng))
        except RuntimeError as error:
            result = str(error)[:60]
        log.append({"step": step.__name__, "result": result, **gpu_steps.observe()})
    return log


def column(jobs):
    """Runs each program in a fork of an interpreter that has only imported, so that no patch is
    awake when it starts."""
    sys.path.insert(0, str(Path(__file__).parent.parent))
    logging.disable(logging.CRITICAL)
    if all(setting == "gpu" for _, setting in jobs):  # CUDA does not survive a fork
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        for number, setting in jobs:
            print(f"\nlog: {json.dumps([number, setting, run_on_gpus(number)])}", flush=True)
        return
    import everyday_steps  # noqa: F401
    import torch
    import torch._inductor.compile_fx

    with suppress(ImportError):
        import lightning  # noqa: F401
    for number, setting in jobs:
        if not (child := os.fork()):
            signal.alarm(TIMEOUT)
            torch.set_num_threads(1)
            print(
                f"\nlog: {json.dumps([number, setting, run_program(number, setting)])}", flush=True
            )
            os._exit(0)
        os.waitpid(child, 0)


def logs(jobs, **variables):
    command = [sys.executable, __file__, "--column", json.dumps(jobs)]
    environment = {**os.environ, "PYTHONHASHSEED": "0", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    done = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
    rows = [json.loads(line[5:]) for line in done.stdout.splitlines() if line.startswith("log: ")]
    if len(rows) < len(jobs):
        print(done.stderr[-2000:])
    return {(number, setting): log for number, setting, log in rows}


def first_difference(stock, patched):
    if not stock or not patched:
        return f"it died {'patched' if stock else 'on stock'}"
    for a, b in zip(stock, patched, strict=True):
        if keys := [key for key in a if a[key] != b[key]]:
            return f"{a['step']}: " + "; ".join(
                f"{k}: {a[k]} on stock, {b[k]} patched" for k in keys
            )
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--programs", type=int, default=200)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--settings", nargs="+", default=SETTINGS, choices=[*SETTINGS, "gpu"])
    parser.add_argument("--column", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.column is not None:
        return column(args.column)
    numbers = range(args.first, args.first + args.programs)
    jobs = [(number, setting) for number in numbers for setting in args.settings]

    def patched_logs():
        if "gpu" in args.settings:  # these programs follow one another in one process
            return logs(jobs, FXTL_DISABLE="")
        # With thread_seeds, a thread for each step would get other numbers.
        odd = [job for job in jobs if job[0] % 2 and job[1] != "unjoined"]
        even = [job for job in jobs if job not in odd]
        return logs(even, FXTL_DISABLE="") | logs(odd, FXTL_DISABLE="", FXTL_ENABLE="all")

    with ThreadPoolExecutor(2) as pool:
        stock, patched = pool.submit(logs, jobs, FXTL_DISABLE="1"), pool.submit(patched_logs)
    found = {
        job: first_difference(stock.result().get(job), patched.result().get(job)) for job in jobs
    }
    differences = {job: text for job, text in found.items() if text}
    for (number, setting), text in differences.items():
        print(f"program {number}, {setting}: {text[:1500]}")
    print(f"{len(jobs)} runs, {len(differences)} that differ")
    return int(bool(differences))


if __name__ == "__main__":
    sys.exit(main())
