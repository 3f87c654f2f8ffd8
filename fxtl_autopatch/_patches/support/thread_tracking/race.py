"""The race that `fxtl-autopatch check` runs for thread_tracking."""

from concurrent.futures import ThreadPoolExecutor

from torch.utils import checkpoint

from fxtl_autopatch._races.harness import TIMEOUT, Worker, expect, scenario


@scenario("thread_tracking")
def task_sees_its_submitters_block() -> None:
    def look() -> object:
        return checkpoint._enable_checkpoint_early_stop

    def submit() -> object:
        with checkpoint.set_checkpoint_early_stop(False):
            return pool.submit(look).result(TIMEOUT)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result(TIMEOUT)
        expect(Worker(submit).result() is False, "a task lost its submitter's block")
