"""The race that `fxtl-autopatch check` runs for collectives."""

from collections.abc import Iterator
from contextlib import contextmanager

from fxtl_autopatch._races.harness import Gate, during, expect, scenario
from fxtl_autopatch._races.ranks import first_of_two_ranks
from fxtl_autopatch._races.work import X, inside


@scenario("collectives", "put off")
def collective_beside_anothers_batch() -> None:
    distributed = first_of_two_ranks()
    gate, world = Gate(), distributed.distributed_c10d._world

    def reduce() -> bool:
        distributed.all_reduce(X.clone())
        return sum(map(len, world.pg_coalesce_state.values())) > 1

    @inside
    @contextmanager
    def batching() -> Iterator[None]:
        with distributed.distributed_c10d._coalescing_manager():
            distributed.all_reduce(X.clone())
            yield

    expect(not during(gate, batching(gate), reduce)[1], "an all_reduce was put off")
