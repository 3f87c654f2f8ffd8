"""The race that `fxtl-autopatch check` runs for cudagraph_tables."""

import importlib

from fxtl_autopatch._races.harness import Fault, Worker, scenario


@scenario("cudagraph_tables", "no tables")
def cudagraph_tables_in_a_worker() -> None:
    trees = importlib.import_module("torch._inductor.cudagraph_trees")
    try:
        Worker(lambda: trees.get_manager(0, create_if_none_exists=False)).result()
    except AssertionError:
        raise Fault("a worker has no tables of CUDA graphs") from None
