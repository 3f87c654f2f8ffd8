"""Runs races on real torch: the one in each patch's folder, and the many more of the tests."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO

TAG = "scenario: "  # marks the lines of results, for torch may print too

# The races of on_device.py and graphs_on_device.py, each with its patch.
ON_DEVICE = {
    "flex_attention_under_checkpointing": "autograd_threads",
    "checkpointed_dropout": "random_state",
    "checkpointed_dropout_max_autotune": "random_state",
    "checkpointed_dropout_without_trees": "random_state",
    "first_backwards_under_stances_and_streams": "stance",
    "reduce_overhead_in_workers": "cuda_graphs",
    "first_launch_in_two_threads": "autotuning",
    "five_shapes_on_each_gpu": "recompile_limits",
    "bare_cuda_on_each_gpu": "current_gpu",
    "seeded_trainers_on_gpus": "random_streams",
    "first_draw_in_a_checkpoint": "random_streams",
    "seed_while_cuda_starts": "random_streams",
    "one_trainer_saves_and_resumes_all": "random_streams",
    "requests_beside_a_capture": "cuda_captures",
    "first_compile_beside_a_capture": "autotuning",
    "two_requests_to_one_graphed_model": "cuda_graphs",
    "data_parallel_in_every_order": "data_parallel",
}
# With twelve cores their runs go in three rounds, which end within ten minutes even if all hang.
TIME_LIMIT, AT_ONCE = 170, min(12, os.cpu_count() or 1)

Row = dict[str, str]
_COMMAND = [sys.executable, "-m", __name__]


def run(*arguments: str, environment: Mapping[str, str], errors: IO[str] | int) -> Iterator[Row]:
    """Run scenarios on the CPU in another interpreter, and yield each result as it comes."""
    # That interpreter forks, which a process that has met a GPU must not.
    no_gpu = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(
        [*_COMMAND, *arguments],
        env={**os.environ, **no_gpu, **environment},
        stdout=subprocess.PIPE,
        stderr=errors,
        text=True,
    ) as process:
        for line in process.stdout or ():
            if line.startswith(TAG):
                yield json.loads(line.removeprefix(TAG))


def run_on_device(name: str, device: str, *arguments: str, environment: Mapping[str, str]) -> Row:
    """Run one race in a new process, with empty caches and a time limit."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        caches = {"TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}
        # A file, for Inductor's workers would keep a pipe open after a process is killed.
        with open(os.path.join(folder, "output"), "w+", errors="replace") as output:
            try:
                subprocess.run(
                    [*_COMMAND, f"--device={device}", *arguments, name],
                    env={
                        **os.environ,
                        **caches,
                        "TORCHINDUCTOR_COMPILE_THREADS": "1",
                        **environment,
                    },
                    stdout=output,
                    stderr=output,
                    timeout=TIME_LIMIT,
                    check=False,
                )
            except subprocess.TimeoutExpired:
                return {"scenario": name, "result": "fault", "detail": f"no end in {TIME_LIMIT} s"}
            output.seek(0)
            lines = ["no output", *filter(None, output.read().splitlines())]
    for line in lines:
        if line.startswith(TAG):
            return json.loads(line.removeprefix(TAG))  # type: ignore[no-any-return]
    return {"scenario": name, "result": "fault", "detail": f"the process died: {lines[-1]}"}
