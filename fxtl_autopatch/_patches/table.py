"""The patches that only list names. Each row is a step, which `__init__.py` gives to a module."""

from collections import defaultdict

from .._state.locks import Lock
from .._state.slots import MutableSlot
from .rows import block_of_class, block_of_generators, in_turns, own_attribute, per_thread

# Every compiled call checks this flag, and every compile sets it. Dynamo folds the two readers.
fx_flag = per_thread(
    {"_is_fx_tracing_flag": (False, (2, 4))},
    fixed_by="_is_fx_tracing_tls",
    quick_in=("is_fx_tracing", "is_fx_symbolic_tracing"),
)
# Libraries branch on these. While they are true for everyone, optimizers take their tracing paths
# on real tensors, and transformers collects hidden states in a store that all requests share.
is_compiling = per_thread(
    {
        "_is_compiling_flag": (False, (2, 4)),
        "_is_exporting_flag": (False, (2, 8)),
        "_is_non_strict_tracing_flag": (False, (2, 12)),
    },
    fixed_by="_session_flags",
    quick_in=("is_compiling", "is_exporting"),
)
# Dynamo marks a function that it meets while these are set as one never to compile.
dispatch_modes = per_thread(
    {
        "_is_in_torch_dispatch_mode": (False, (2, 4)),
        "_is_in_non_infra_torch_dispatch_mode": (False, (2, 6)),
        "_is_in_any_mode_without_ignore_compile_internals": (False, (2, 9)),
    }
)
# torch.jit.trace learns the names of a model's submodules from this map.
jit_trace = per_thread({"_trace_module_map": (None, (2, 4))})
# With another trace's context, a fake kernel makes its sizes in the wrong shape environment.
fake_kernel_context = per_thread({"global_ctx_getter": ("get_none", (2, 4))})

checkpoint_switches = block_of_generators(
    set_checkpoint_early_stop="_enable_checkpoint_early_stop",
    set_checkpoint_debug_enabled="_checkpoint_debug_enabled",
)
graph_break_switch, graph_break_blocks = block_of_class(
    "_error_on_graph_break", "ErrorOnGraphBreakDecoratorContextManager", since=(2, 9)
)
cudagraph_switch, cudagraph_blocks = block_of_class(
    "_cudagraph_override", "CudagraphOverrideContextManager", since=(2, 14)
)

# Inductor's pattern matchers keep the state of a match on themselves, and there is no end to such
# state. The lock is not Dynamo's, so a first backward need not wait for a trace.
INDUCTOR = Lock()
inductor_lowering = in_turns(INDUCTOR, "compile_fx", "compile_fx_inner")
# A second thread would find a TorchScript type whose methods are half compiled.
_SCRIPTING = Lock()
script_functions = in_turns(_SCRIPTING, "script")
script_modules = in_turns(_SCRIPTING, "create_script_module")

# A trace names its constants, which are the keys of its state_dict, from these counters.
constant_names = own_attribute(
    "_qualname_counter", MutableSlot(lambda: defaultdict(int), for_helper=lambda same: same)
)
# While a group is listed here, any thread's all_reduce on it is put off, and returns at once.
collectives = own_attribute("_pg_coalesce_state", MutableSlot(dict, for_helper=lambda same: same))
