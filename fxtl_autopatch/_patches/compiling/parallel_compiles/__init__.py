"""Threads that start cold wait for each other's kernels. They compile in turn, and much of each
turn is spent waiting for g++ or Triton.

Now a compile that another thread is waiting for goes on without its kernels, and waits for them
once it has let go of the locks. So they are built while the next thread traces, and they are still
there, or their error is raised, before the call that compiled goes on.
"""

import concurrent.futures
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from fxtl_autopatch._compiler.compile_lock import DYNAMO
from fxtl_autopatch._patches.compiling.inductor_lowering import INDUCTOR
from fxtl_autopatch._rewrite.edits import prologue, substitute, surround, within
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.company import others_may_compute
from fxtl_autopatch._state.slots import Slot

PATCH = Patch(
    "threads waiting for each other's kernels to be built",
    needs=("inductor_lowering", "duplicate_compiles"),
)

_LOOK_EVERY = 0.02  # seconds between two looks for a waiting thread
# With these, Inductor tries kernels out as it compiles, and expects some of them to fail.
_NEEDS_KERNELS_EARLY = ("max_autotune", "max_autotune_gemm", "benchmark_fusion", "cpp_wrapper")
_turn = Slot(None)
_turns: list["_Turn"] = []  # of the threads that are compiling, or waiting to


class _Turn:
    """One thread's compile, from before it waits for the lock until it has let go."""

    def __init__(self) -> None:
        self.builds: list[Any] = []  # the futures of the C++ builds that it has started
        self.kernels: list[_Kernel] = []


class _Kernel:
    """Stands in a graph's module for a kernel that is still being built."""

    def __init__(self, scope: dict[str, Any], name: str) -> None:
        self._scope, self._name, self._future = scope, name, scope[name]

    def _finish(self) -> Any:
        try:
            # A Triton kernel is then filed in tables that belong to the compile in progress.
            if build := getattr(self._future, "future", None):
                concurrent.futures.wait([build])
            with INDUCTOR.mutex() if build else nullcontext():
                if self._scope[self._name] is self:
                    self._scope[self._name] = self._future.result()
        except Exception as error:
            raise _as_on_stock(error) from None
        return self._scope[self._name]

    def __call__(self, *args: Any) -> Any:
        return self._finish()(*args)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._finish(), name)


def _as_on_stock(error: Exception) -> Exception:
    errors: Any = sys.modules["torch._inductor.exc"]
    if hasattr(errors, "InductorError"):
        wrapped = errors.InductorError(error, None)
    else:
        wrapped = sys.modules["torch._dynamo.exc"].BackendCompilerFailed("inductor", error)
    return wrapped.with_traceback(error.__traceback__)  # type: ignore[no-any-return]


@contextmanager
def _taking_a_turn() -> Iterator[None]:
    """Surrounds the outermost lock that a compile takes."""
    if _turn.get() is not None or not others_may_compute() or DYNAMO.is_mine():
        yield
        return
    turn = _Turn()
    with _turn.set_to(turn):
        try:
            _turns.append(turn)
            yield
        finally:
            _turns.remove(turn)
    for kernel in turn.kernels:
        kernel._finish()


def _started(build: Any) -> Any:
    if (turn := _turn.get()) is not None:
        turn.builds.append(build)
    return build


def _unless_awaited(scope: dict[str, Any]) -> None:
    """Return when the kernels are built, or put them off as soon as another thread is waiting."""
    inductor: Any = sys.modules["torch._inductor.config"]
    if (turn := _turn.get()) is None or sys.modules["torch._dynamo.config"].suppress_errors:
        return
    if any(getattr(inductor, option, False) for option in _NEEDS_KERNELS_EARLY):
        return
    kinds = concurrent.futures.Future, sys.modules["torch._inductor.codecache"].CodeCacheFuture
    futures = {name: value for name, value in scope.items() if isinstance(value, kinds)}
    builds = [*turn.builds, *filter(None, (getattr(f, "future", None) for f in futures.values()))]
    while futures and concurrent.futures.wait(builds, 0).not_done:
        if len(_turns) > 1:
            kernels = {name: _Kernel(scope, name) for name in futures}
            turn.kernels += kernels.values()
            return scope.update(kernels)
        concurrent.futures.wait(builds, _LOOK_EVERY)


@PATCH.step("torch._dynamo.convert_frame")
def frames(target: Target) -> None:
    edit = within("_fxtl_taking_a_turn()")
    target.edit("CatchErrorsWrapper.__call__", edit, taking_a_turn=_taking_a_turn)


@PATCH.step("torch._inductor.compile_fx")
def graphs(target: Target) -> None:
    for function in ("compile_fx", "compile_fx_inner"):  # a backward graph enters by the second
        target.edit(function, within("_fxtl_taking_a_turn()"), taking_a_turn=_taking_a_turn)
    if target.source.mentions("compile_lock"):  # newer versions take Dynamo's lock for a backward
        locking = "with compile_lock: ...", "with dynamo_utils.dynamo_timed(), compile_lock: ..."
        target.edit_naming(
            "compile_lock", surround(*locking, by="with _fxtl_taking_a_turn(): BODY")
        )


@PATCH.step("torch._inductor.async_compile")
def builds(target: Target) -> None:
    noting = substitute("cls.pool().submit(task)", by="_fxtl_started(HERE)")
    target.edit("AsyncCompile.submit", noting, started=_started)
    edit = prologue("_fxtl_unless_awaited(scope)")
    target.edit("AsyncCompile.wait", edit, unless_awaited=_unless_awaited)
