"""A trainer loses what it assigns to a model while another thread exports that model.

Export ends by putting back every plain attribute that the model had when it began, such as a count
of steps or a list of losses. It also watches all threads' assignments of buffers, and raises in
theirs. Now an export neither sees nor undoes other threads' assignments, and two exports of one
model take turns.
"""

import functools
from typing import Any

from fxtl_autopatch._patches.export.shared_parameters import whole_model_view
from fxtl_autopatch._rewrite.edits import locked, substitute, within
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.locks import lock_of
from fxtl_autopatch._state.threads import owner

PATCH = Patch("export undoing another thread's changes to the model", needs=("shared_parameters",))


def _while_exporting(hook: Any) -> Any:
    """The hook is registered for every module of the process."""
    exporter = owner()

    def own_hook(*args: Any) -> Any:
        return hook(*args) if owner() is exporter else None

    return own_hook


@PATCH.step("torch._functorch._aot_autograd.utils")
def buffers(target: Target) -> None:
    target.only_with("register_buffer_assignment_hook", since=(2, 6))
    edit = substitute("_map_assigned_buffer_to_proxy", by="_fxtl_while_exporting(HERE)")
    target.edit("register_buffer_assignment_hook", edit, while_exporting=_while_exporting)


@PATCH.step("torch.export._trace")
def exports(target: Target) -> None:
    lock = functools.partial(lock_of, admits_helpers=False)
    # Where torch puts nothing back, what a forward does to a list must stay done. That is in every
    # export before 2.5, and in a strict one before 2.10.
    puts_back = "True" if target.version >= (2, 10) else "not strict"
    on_a_view = within(f"_fxtl_model_view(mod, for_export=True, copies_containers={puts_back})")
    edits = [on_a_view] * (target.version >= (2, 5))
    target.provide(lock_of=lock, model_view=whole_model_view)
    target.edit("_export", *edits, locked("_fxtl_lock_of(mod)"))
