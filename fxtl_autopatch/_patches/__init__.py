"""The list of patches. The code of each is loaded when one of its targets is imported."""

# These mend what per-thread state would break.
_FOR_ISOLATION = ("autograd_threads", "traced_imports")


class Patch:
    def __init__(
        self,
        code: str,
        prevents: str,
        modules: dict[str, str],
        *,
        needs: tuple[str, ...] = _FOR_ISOLATION,
        opt_in: bool = False,
        until: tuple[int, int] | None = None,
    ) -> None:
        self.code = code  # the module in this package that has its steps
        self.prevents = prevents
        self.modules = modules  # a module -> the function that patches it
        self.needs = needs  # patches without which this one would do harm
        self.opt_in = opt_in  # off unless FXTL_ENABLE names it
        self.until = until  # the first torch on which other patches are safe without this one


_TRACE = "torch.fx._symbolic_trace"
_LAZY = "torch.fx._lazy_graph_module"
_PROXY_TENSOR = "torch.fx.experimental.proxy_tensor"
_CONVERT = "torch._dynamo.convert_frame"
_EVAL_FRAME = "torch._dynamo.eval_frame"
_UTILS = "torch._dynamo.utils"
_CONFIG = "torch.utils._config_module"
_RUNTIME = "torch._functorch._aot_autograd.runtime_wrappers"
_JOINT = "torch._functorch._aot_autograd.graph_capture_wrappers"
_OLD_JOINT = "torch._functorch._aot_autograd.traced_function_transforms"
_FLEX = "torch._higher_order_ops.flex_attention"
_FAKE, _OLD_FAKE = "torch._library.fake_impl", "torch._library.abstract_impl"
_SYM_MODE = "torch.fx.experimental._sym_dispatch_mode"
_STREAMS = "torch._dynamo.graph_bytecode_inputs"
_CAPTURE = "torch._dynamo.functional_export"
_ASYNC = "torch._inductor.async_compile"
_INDUCTOR = "torch._inductor.compile_fx"
_DECORATORS = "torch._dynamo.decorators"
_BUILDER = "torch._dynamo.variables.builder"
_OUTPUT = "torch._dynamo.output_graph"
_TREES = "torch._inductor.cudagraph_trees"
_UNPICKLER = "torch._weights_only_unpickler"
_ONNX_FLAGS = "torch.onnx._internal.exporter._flags"
_ONNX_CORE = "torch.onnx._internal.exporter._core"
_AOT = "torch._functorch.aot_autograd"
_FRONTEND = "torch._functorch._aot_autograd.frontend_utils"
_MOD_TRACKER = "torch.distributed._tools.mod_tracker"
_ONNX_SCRIPT = "torch.onnx._internal.torchscript_exporter.utils"
_DRAFT = "torch.export._draft_export"
_OFFLOAD = "torch._functorch._activation_offloading.offload_ops"
_RING = "torch.distributed.tensor.experimental._context_parallel._attention"
_OLD_RING = "torch.distributed.tensor.experimental._attention"

# The modules that not every torch has: the first version with one, and the first without it again.
LIFETIMES: dict[str, tuple[tuple[int, int] | None, tuple[int, int] | None]] = {
    _JOINT: ((2, 9), None),
    _OLD_JOINT: (None, (2, 9)),
    _FAKE: ((2, 6), None),
    _OLD_FAKE: (None, (2, 5)),
    _SYM_MODE: (None, (2, 5)),
    _STREAMS: ((2, 10), None),
    _CAPTURE: ((2, 9), None),
    _ONNX_FLAGS: ((2, 8), None),
    _ONNX_SCRIPT: ((2, 9), None),
    _ONNX_CORE: ((2, 6), None),
    _MOD_TRACKER: ((2, 6), None),
    _DRAFT: ((2, 6), None),
    _OFFLOAD: ((2, 12), None),
    _RING: ((2, 10), None),
    _OLD_RING: ((2, 6), (2, 10)),
}

# The names are public: users write them in FXTL_DISABLE and read them from status().
PATCHES = {
    "thread_tracking": Patch(
        "support.thread_tracking",
        "a helper losing the state of the thread that it works for",
        {
            "concurrent.futures.thread": "executors",
            "multiprocessing.pool": "pools",
            "anyio.to_thread": "anyio",
            "torch": "modules",
            _EVAL_FRAME: "compiled_calls",
        },
        needs=(),
    ),
    "autograd_threads": Patch(
        "autograd.autograd_threads",
        "a GPU backward losing sight of its caller's state",
        {"torch.autograd": "apply"},
        needs=(),
    ),
    "first_imports": Patch(
        "compiling.first_imports",
        "threads' first imports of the compiler breaking it",
        # The first is one of the first modules that `import torch` runs.
        {"torch._utils": "begin", "torch._dynamo": "end"},
        needs=(),
    ),
    "fx_patcher": Patch(
        "tracing.fx_patcher",
        "modules being traced into another thread's graph",
        {_TRACE: "apply", "torch": "folding", "torch._dynamo.guards": "guards"},
    ),
    "fx_flag": Patch(
        "table",
        "'Detected that you are using FX to symbolically trace'",
        {_TRACE: "fx_flag"},
        # Otherwise a compile that the flag used to stop removes another thread's FX patches.
        needs=(*_FOR_ISOLATION, "fx_patcher"),
        until=(2, 14),
    ),
    "is_compiling": Patch(
        "table",
        "eager code believing that it is being compiled",
        {"torch.compiler": "is_compiling"},
        # On some versions the shared is_compiling() is all that hides the shared FX flag.
        needs=(*_FOR_ISOLATION, "fx_flag"),
    ),
    "node_meta": Patch(
        "tracing.node_meta",
        "annotations and stack traces landing in other graphs",
        {"torch.fx.traceback": "apply", _FLEX: "follow_alias"},
    ),
    "metrics_context": Patch(
        "compiling.metrics_context",
        "\"Metric(s) {'is_forward'} have already been set\"",
        {_UTILS: "apply"},
    ),
    "lazy_backward": Patch(
        "compiling.lazy_backward",
        "a first backward compiling twice, or beside a compile",
        {_RUNTIME: "apply"},
    ),
    "code_generation": Patch(
        "compiling.code_generation",
        "threads' first runs of one graph garbling its code",
        {"torch.fx.graph": "names", _LAZY: "first_run"},
    ),
    "duplicate_compiles": Patch(
        "compiling.duplicate_compiles",
        "repeated compiles using up the recompile limit",
        {_CONVERT: "apply", "torch._dynamo.guards": "invalidation"},
        needs=(),
    ),
    "random_state": Patch(
        "random.random_state",
        "a compile rewinding other threads' random numbers",
        {
            _CONVERT: "frames",
            "torch.random": "seeds",
            "torch.cuda.random": "gpus",
            _UTILS: "backends",
            _AOT: "aot_autograd",
            _INDUCTOR: "warm_ups",
            _TREES: "captures",
            _OUTPUT: "graphs",
            "torch._dynamo.symbolic_convert": "imports",
            "torch._dynamo.variables.nn_module": "lazy_modules",
            "torch._dynamo.variables.functions": "constants",
            "torch._dynamo.variables.user_defined": "example_values",
        },
    ),
    "random_streams": Patch(
        "random.random_streams",
        "threads spoiling each other's seeds and dropout masks",
        {
            "torch.random": "seeds",
            "torch.cuda.random": "gpus",
            "torch.cuda.graphs": "graphs",
            "torch.utils.checkpoint": "checkpoints",
            "torch._prims.rng_prims": "compiled_checkpoints",
        },
        needs=("autograd_threads",),
    ),
    "generator_lock": Patch(
        "random.generator_lock",
        "checkpoints and compiles deadlocking on the generator",
        {"torch.random": "cpu", "torch.cuda.random": "gpus"},
        needs=(),
    ),
    "global_settings": Patch(
        "compiling.global_settings",
        "a compile undoing settings that another thread made",
        {
            _CONVERT: "apply",
            _JOINT: "joint_trace",
            _OLD_JOINT: "joint_trace",
        },
        needs=(),
    ),
    "graph_modules": Patch(
        "compiling.graph_modules",
        "GraphModules built during a compile staying eager",
        {_LAZY: "laziness", _CONVERT: "skipping"},
    ),
    "shared_parameters": Patch(
        "compiling.shared_parameters",
        "a shared model holding another thread's stand-ins",
        {
            "torch.nn.utils.stateless": "swaps",
            "torch": "assignments",
            _CONVERT: "frames",
            _EVAL_FRAME: "compiled_calls",
            "torch.onnx.utils": "onnx_mode",
            _ONNX_SCRIPT: "onnx_mode",
        },
        needs=("autograd_threads",),
    ),
    "stale_guards": Patch(
        "compiling.stale_guards",
        "a graph keeping a value that changed as it compiled",
        {_CONVERT: "frames", _BUILDER: "values", "torch._dynamo.guards": "guards"},
        needs=(),
    ),
    "dynamo_switches": Patch(
        "switches.dynamo_switches",
        "fullgraph=True or skipped guards reaching other calls",
        {_EVAL_FRAME: "apply"},
        needs=(),
    ),
    "default_dtype": Patch(
        "switches.default_dtype",
        "threads that set a default dtype getting each other's",
        {"torch": "apply"},
    ),
    "autocast_cache": Patch(
        "autograd.autocast_cache",
        "a trainer getting no gradient beside an evaluation",
        {"torch.amp.autocast_mode": "apply"},
        needs=(),
    ),
    "dual_level": Patch(
        "autograd.dual_level",
        "overlapping jvp calls losing their tangents",
        {"torch._functorch.eager_transforms": "apply"},
        needs=(),
    ),
    "mmap_options": Patch(
        "loading.mmap_options",
        "a load writing to its file for another thread's block",
        {"torch.serialization": "apply"},
    ),
    "module_trackers": Patch(
        "switches.module_trackers",
        "module trackers seeing other threads, or going blind",
        {
            "torch.utils.module_tracker": "module_tracker",
            _MOD_TRACKER: "mod_tracker",
            _EVAL_FRAME: "compiled_flag",
        },
    ),
    "collectives": Patch(
        "table",
        "a collective being put off by another thread's batch",
        {"torch.distributed.distributed_c10d": "collectives"},
        needs=("autograd_threads",),
    ),
    "context_parallel": Patch(
        "switches.context_parallel",
        "other threads' attention being spread over the ranks",
        {_RING: "apply", _OLD_RING: "before_it_moved"},
    ),
    "offload_pool": Patch(
        "autograd.offload_pool",
        "offloaded activations being overwritten by another GPU",
        {_OFFLOAD: "apply"},
    ),
    "profiler_threads": Patch(
        "diagnostics.profiler_threads",
        "a second profiler killing the process (adds an error)",
        {"torch.profiler.profiler": "apply"},
        needs=(),
    ),
    "config_patch": Patch(
        "switches.config_patch",
        "config.patch() and dynamic= leaking or sticking",
        {_CONFIG: "apply", _ASYNC: "pools", "torch._inductor.select_algorithm": "pools"},
        until=(2, 12),
    ),
    "config_inheritance": Patch(
        "switches.config_inheritance",
        "new threads ignoring options assigned before them",
        {_CONFIG: "apply"},
        needs=(),
    ),
    "stance": Patch(
        "switches.stance",
        "`with set_stance()` applying to every thread",
        {_EVAL_FRAME: "apply", _DECORATORS: "blocks"},
    ),
    "error_on_graph_break": Patch(
        "table",
        "error_on_graph_break() applying to every thread",
        {_UTILS: "graph_break_switch", _DECORATORS: "graph_break_blocks"},
    ),
    "cudagraph_override": Patch(
        "table",
        "override_cudagraphs() applying to every thread",
        {_UTILS: "cudagraph_switch", _DECORATORS: "cudagraph_blocks"},
    ),
    "checkpoint_switches": Patch(
        "table",
        "set_checkpoint_early_stop() applying to every thread",
        {"torch.utils.checkpoint": "checkpoint_switches"},
    ),
    "dispatch_modes": Patch(
        "table",
        "one thread's dispatch mode turning compiles off",
        {"torch.utils._python_dispatch": "dispatch_modes"},
    ),
    "make_fx": Patch(
        "tracing.make_fx",
        "make_fx using another thread's tracer or table",
        {_PROXY_TENSOR: "apply", _SYM_MODE: "symbolic_mode", "torch._ops": "dispatch_cache"},
    ),
    "fake_kernel_context": Patch(
        "table",
        "get_ctx() returning another thread's context",
        {_FAKE: "fake_kernel_context", _OLD_FAKE: "fake_kernel_context"},
    ),
    "inductor_lowering": Patch(
        "table",
        "crashes when several threads call compile_fx",
        {_INDUCTOR: "inductor_lowering"},
    ),
    "stream_registry": Patch(
        "compiling.stream_registry",
        "compiled code picking up another thread's streams",
        {_STREAMS: "apply", _RUNTIME: "follow_alias"},
    ),
    "export_state": Patch(
        "export.export_state",
        "overlapping exports, saves and loads crashing",
        {
            "torch.export._trace": "trace",
            "torch._ops": "pre_dispatch",
            "torch._export.serde.serialize": "files",
            "torch._export.utils": "passes",
            _CONVERT: "capture",
            _DRAFT: "drafts",
        },
    ),
    "export_cache_reset": Patch(
        "export.export_cache_reset",
        "strict export freeing other threads' compiled code",
        {_EVAL_FRAME: "one_function", _CAPTURE: "whole_cache"},
        needs=("duplicate_compiles",),
    ),
    "export_builtins": Patch(
        "export.export_builtins",
        "export replacing max, min and math.pow for everyone",
        {"torch._export.non_strict_utils": "apply", _BUILDER: "see_through"},
    ),
    "export_backend_flags": Patch(
        "switches.kernel_switches",
        "oneDNN and cuDNN staying off after exports overlap",
        {"torch.export._trace": "export"},
        needs=("backend_flags",),
    ),
    "export_attributes": Patch(
        "export.export_attributes",
        "export undoing another thread's changes to the model",
        {
            "torch._functorch._aot_autograd.utils": "buffers",
            "torch.export._trace": "exports",
        },
        needs=("shared_parameters",),
    ),
    "export_decompositions": Patch(
        "export.export_decompositions",
        "run_decompositions changing other threads' graphs",
        {"torch.export.exported_program": "apply"},
    ),
    "nested_trace_note": Patch(
        "diagnostics.nested_trace_note",
        "blaming threads for a real nested trace (adds a note)",
        {_EVAL_FRAME: "apply"},
        needs=("fx_flag", "fx_patcher"),  # or the note would not be true
    ),
    "cudagraph_tables": Patch(
        "gpu.cudagraph_tables",
        "reduce-overhead failing in any thread but one",
        {_TREES: "apply"},
    ),
    "onnx_export": Patch(
        "export.onnx_export",
        "other threads taking their ONNX-only branches",
        {
            "torch.onnx": "package",
            "torch.onnx.utils": "old_script_exporter",
            _ONNX_SCRIPT: "script_exporter",
            _ONNX_FLAGS: "flag",
            _ONNX_CORE: "dynamo_exporter",
        },
    ),
    "jit_trace": Patch(
        "table",
        "overlapping jit traces losing their submodules",
        {"torch.jit._trace": "jit_trace"},
    ),
    "jit_script": Patch(
        "table",
        "models that are scripted side by side failing",
        {"torch.jit._script": "script_functions", "torch.jit._recursive": "script_modules"},
        needs=(),
    ),
    "constant_names": Patch(
        "table",
        "a graph's keys depending on another thread's trace",
        {_TRACE: "constant_names"},
        needs=(),
    ),
    "sdpa_kernel": Patch(
        "switches.kernel_switches",
        "overlapping sdpa_kernel() blocks sticking",
        {"torch.nn.attention": "attention"},
        needs=(),
    ),
    "backend_flags": Patch(
        "switches.kernel_switches",
        "overlapping cudnn.flags() and its kin sticking",
        {
            "torch.backends": "assignments",
            "torch.backends.cudnn": "flags",
            "torch.backends.mkldnn": "flags",
            "torch.backends.nnpack": "flags",
        },
        needs=(),
    ),
    "own_kernels": Patch(
        "switches.kernel_switches",
        "a recompute or compile using another thread's kernels",
        {"torch.utils.checkpoint": "checkpoints", _CONVERT: "frames", _AOT: "graphs"},
        needs=("autograd_threads",),
    ),
    "operator_options": Patch(
        "switches.operator_options",
        "eager flex_attention lifting the recompile limit",
        {"torch._higher_order_ops.utils": "environment", _UTILS: "limits"},
        needs=("autograd_threads", "config_patch"),
    ),
    "parametrize_cache": Patch(
        "switches.parametrize_cache",
        "parametrize.cached() freezing other threads' weights",
        {"torch.nn.utils.parametrize": "apply"},
    ),
    "ddp_marker": Patch(
        "switches.ddp_marker",
        "another thread's DDP cutting a graph into buckets",
        {"torch.nn.parallel.distributed": "apply"},
    ),
    "sparse_loading": Patch(
        "loading.sparse_loading",
        "torch.load checking another load's sparse tensors",
        {"torch._utils": "apply", _UNPICKLER: "follow_alias"},
        needs=(),
    ),
    "safe_globals": Patch(
        "loading.safe_globals",
        "one safe_globals() block ending another early",
        {_UNPICKLER: "apply"},
        needs=(),
    ),
    "traced_imports": Patch(
        "compiling.traced_imports",
        "an import of a patched module breaking the graph",
        {"torch._dynamo.symbolic_convert": "apply"},
        needs=(),
        until=(2, 12),
    ),
    "race_warnings": Patch(
        "diagnostics.race_warnings",
        "the races that remain going unnoticed (adds warnings)",
        {"torch": "apply"},
        needs=(),
    ),
    "cuda_graphs": Patch(
        "gpu.cuda_graphs",
        "a step overwriting another thread's graph outputs",
        {
            _TREES: "trees",
            _INDUCTOR: "without_trees",
            "torch._dynamo.mutation_guard": "compiled_calls",
            _EVAL_FRAME: "compiled_calls",
            "torch.cuda.graphs": "capture_stream",
        },
    ),
    "autotuning": Patch(
        "gpu.autotuning",
        "two threads' first launch of a kernel crashing",
        {
            "torch._inductor.runtime.triton_heuristics": "inductor",
            "triton.runtime.autotuner": "triton",
        },
        needs=(),
    ),
    "recompile_limits": Patch(
        "gpu.recompile_limits",
        "several GPUs using up one recompile limit",
        {_CONVERT: "limits", _BUILDER: "values", _OUTPUT: "graphs"},
        needs=("duplicate_compiles",),
    ),
    "current_gpu": Patch(
        "gpu.current_gpu",
        'device="cuda" meaning the GPU of the first to compile',
        {
            _OUTPUT: "guards",
            "torch._inductor.codecache": "graph_cache",
            "torch._subclasses.fake_tensor": "fake_tensor_cache",
        },
        needs=(),
    ),
    "late_compiles": Patch(
        "compiling.late_compiles",
        "compiles failing once the main thread has returned",
        {
            "torch._dynamo.config": "imports",
            "torch._inductor": "imports",
            _ASYNC: "pools",
            "torch._inductor.select_algorithm": "pools",
        },
        needs=(),
    ),
    "parallel_compiles": Patch(
        "compiling.parallel_compiles",
        "threads waiting for each other's kernels to be built",
        {_CONVERT: "frames", _INDUCTOR: "graphs", _ASYNC: "builds"},
        needs=("inductor_lowering", "duplicate_compiles"),
    ),
    "thread_seeds": Patch(
        "random.thread_seeds",
        "unseeded threads sharing one stream of random numbers",
        {"torch": "apply"},
        needs=("random_streams",),
        opt_in=True,
    ),
    "model_loading": Patch(
        "libraries.model_loading",
        "overlapping loads mixing dtypes and untying weights",
        {
            "torch": "dtype_scopes",
            "transformers.modeling_utils": "transformers_models",
            "transformers.initialization": "transformers_initialization",
            "transformers.integrations.accelerate": "transformers_copy",
            "transformers.integrations.hub_kernels": "transformers_kernels",
            "transformers.monkey_patching": "transformers_classes",
            "accelerate.big_modeling": "accelerate",
            "peft.utils.integrations": "peft",
            "diffusers.models.modeling_utils": "diffusers_models",
        },
        needs=("default_dtype",),
    ),
    "accelerate_state": Patch(
        "libraries.accelerate_state",
        "Trainers skipping each other's optimizer steps",
        {
            "accelerate.state": "states",
            "accelerate.accelerator": "accelerators",
            "accelerate.utils.environment": "precision",
            "accelerate.utils.dataclasses": "compiler",
            "transformers.training_args": "arguments",
            "transformers.trainer": "trainers",
        },
        needs=(),
    ),
    "peft_requests": Patch(
        "libraries.peft_requests",
        "a request being answered by another one's adapter",
        {
            "peft.tuners.lora.model": "lora",
            "peft.tuners.road.model": "road",
            "peft.tuners.glora.model": "glora",
        },
        needs=(),
    ),
}

TARGETS: dict[str, list[str]] = {}
for _name, _patch in PATCHES.items():
    for _module in _patch.modules:
        TARGETS.setdefault(_module, []).append(_name)
