"""The list of patches. Each lives in the module of its name, loaded when a target is imported."""


class Patch:
    def __init__(
        self,
        prevents: str,
        modules: dict[str, str],
        *,
        needs: tuple[str, ...] = ("autograd_threads",),
        optional: tuple[str, ...] = (),
    ) -> None:
        self.prevents = prevents
        self.modules = modules  # torch module -> the function that patches it
        self.needs = needs  # patches without which this one would do harm
        self.optional = optional  # modules that only some versions of torch have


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

# The names are public: users write them in FXTL_DISABLE and read them from status().
PATCHES = {
    "autograd_threads": Patch(
        "a GPU backward losing sight of its caller's state",
        {"torch.autograd": "apply"},
        needs=(),
    ),
    "first_imports": Patch(
        "threads' first imports of the compiler breaking it",
        {"torch._utils": "apply"},  # one of the first modules that `import torch` runs
        needs=(),
    ),
    "fx_patcher": Patch(
        "modules being traced into another thread's graph",
        {_TRACE: "apply", "torch": "folding", "torch._dynamo.guards": "guards"},
    ),
    "fx_flag": Patch(
        "'Detected that you are using FX to symbolically trace'",
        {_TRACE: "apply"},
        # Otherwise a compile that the flag used to stop removes another thread's FX patches.
        needs=("autograd_threads", "fx_patcher"),
    ),
    "is_compiling": Patch(
        "eager code believing that it is being compiled",
        {"torch.compiler": "apply"},
        # On some versions the shared is_compiling() is all that hides the shared FX flag.
        needs=("autograd_threads", "fx_flag"),
    ),
    "node_meta": Patch(
        "annotations and stack traces landing in other graphs",
        {"torch.fx.traceback": "apply", _FLEX: "follow_alias"},
        optional=(_FLEX,),
    ),
    "metrics_context": Patch(
        "\"Metric(s) {'is_forward'} have already been set\"",
        {_UTILS: "apply"},
    ),
    "lazy_backward": Patch(
        "a first backward compiling twice, or beside a compile",
        {_RUNTIME: "apply"},
    ),
    "code_generation": Patch(
        "threads' first runs of one graph garbling its code",
        {"torch.fx.graph": "names", _LAZY: "first_run"},
    ),
    "duplicate_compiles": Patch(
        "repeated compiles using up the recompile limit",
        {_CONVERT: "apply"},
        needs=(),
    ),
    "random_state": Patch(
        "a compile rewinding other threads' random numbers",
        {
            _CONVERT: "frames",
            _UTILS: "backends",
            "torch._functorch.aot_autograd": "cuda_setter",
            "torch._dynamo.output_graph": "backend_call",
            "torch._dynamo.variables.user_defined": "example_values",
            "torch._dynamo.testing": "example_tensors",
            "torch._inductor.fx_passes.pad_mm": "example_tensors",
        },
        optional=("torch._inductor.fx_passes.pad_mm",),
    ),
    "global_settings": Patch(
        "a compile undoing settings that another thread made",
        {_CONVERT: "apply", _JOINT: "joint_trace", _OLD_JOINT: "joint_trace"},
        needs=(),
        optional=(_JOINT, _OLD_JOINT),
    ),
    "graph_modules": Patch(
        "GraphModules built during a compile staying eager",
        {_LAZY: "laziness", _CONVERT: "skipping"},
    ),
    "shared_parameters": Patch(
        "a compile putting fake tensors into a shared model",
        {"torch._functorch.aot_autograd": "apply"},
        needs=(),
    ),
    "config_patch": Patch(
        "config.patch() and dynamic= leaking or sticking",
        {_CONFIG: "apply", _ASYNC: "pools", "torch._inductor.select_algorithm": "pools"},
        optional=(_ASYNC,),
    ),
    "config_inheritance": Patch(
        "new threads ignoring options assigned before them",
        {_CONFIG: "apply"},
        needs=(),
    ),
    "stance": Patch(
        "`with set_stance()` applying to every thread",
        {_EVAL_FRAME: "apply", "torch._dynamo.decorators": "scopes"},
    ),
    "error_on_graph_break": Patch(
        "error_on_graph_break() applying to every thread",
        {_UTILS: "apply"},
    ),
    "cudagraph_override": Patch(
        "override_cudagraphs() applying to every thread",
        {_UTILS: "apply"},
    ),
    "checkpoint_switches": Patch(
        "set_checkpoint_early_stop() applying to every thread",
        {"torch.utils.checkpoint": "apply"},
    ),
    "dispatch_modes": Patch(
        "one thread's dispatch mode turning compiles off",
        {"torch.utils._python_dispatch": "apply"},
    ),
    "make_fx": Patch(
        "make_fx using another thread's tracer or table",
        {_PROXY_TENSOR: "apply", _SYM_MODE: "symbolic_mode", "torch._ops": "dispatch_cache"},
        optional=(_SYM_MODE,),
    ),
    "fake_kernel_context": Patch(
        "get_ctx() returning another thread's context",
        {_FAKE: "apply", _OLD_FAKE: "apply"},
        optional=(_FAKE, _OLD_FAKE),
    ),
    "inductor_lowering": Patch(
        "crashes when several threads call compile_fx",
        {"torch._inductor.compile_fx": "apply"},
    ),
    "stream_registry": Patch(
        "compiled code picking up another thread's streams",
        {_STREAMS: "apply", _RUNTIME: "follow_alias"},
        optional=(_STREAMS,),
    ),
    "export_state": Patch(
        "overlapping exports, saves and loads crashing",
        {
            "torch.export._trace": "trace",
            "torch._ops": "pre_dispatch",
            "torch._export.serde.serialize": "files",
            "torch._export.utils": "passes",
            _CONVERT: "capture",
        },
    ),
    "export_cache_reset": Patch(
        "strict export freeing other threads' compiled code",
        {_EVAL_FRAME: "one_function", _CAPTURE: "whole_cache"},
        needs=("duplicate_compiles",),
        optional=(_CAPTURE,),
    ),
    "export_builtins": Patch(
        "export replacing max, min and math.pow for everyone",
        {"torch._export.non_strict_utils": "apply"},
    ),
    "export_backend_flags": Patch(
        "oneDNN and cuDNN staying off after exports overlap",
        {"torch.export._trace": "apply"},
        needs=(),
    ),
    "export_decompositions": Patch(
        "run_decompositions changing other threads' graphs",
        {"torch.export.exported_program": "apply"},
    ),
    "nested_trace_note": Patch(
        "blaming threads for a real nested trace (adds a note)",
        {_EVAL_FRAME: "apply"},
        needs=("fx_flag", "fx_patcher"),  # or the note would not be true
    ),
}

TARGETS: dict[str, list[str]] = {}
for _name, _patch in PATCHES.items():
    for _module in _patch.modules:
        TARGETS.setdefault(_module, []).append(_name)
