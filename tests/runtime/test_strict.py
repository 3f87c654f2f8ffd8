"""Strict mode has no side effects, and fails closed on a torch whose names have changed."""

import ast
import importlib.util
import json
import re
from pathlib import Path

import pytest
from helpers import FOR_LIBRARIES, last_json, python

from fxtl_autopatch._patches import PATCHES, TARGETS

HOME = Path(importlib.util.find_spec("torch").origin).parent.parent

# For each patch, names in its first module that are the state that it is about.
STATE = {
    "autograd_threads": "_engine_run_backward",
    "fx_patcher": "patches_made",
    "fx_flag": "_is_fx_tracing_flag",
    "is_compiling": "_is_compiling_flag",
    "node_meta": "should_preserve_node_meta",
    "metrics_context": "_METRICS_CONTEXT",
    "lazy_backward": "compiled_bw",
    "code_generation": "override_node_repr",
    "duplicate_compiles": "compile_lock",
    "random_state": "set_rng_state",
    "random_streams": "default_generator",
    "generator_lock": "get_state",
    "global_settings": "guards",
    "graph_modules": "_use_lazy_graph_module_flag",
    "shared_parameters": "untied_parameters_and_buffers",
    "stale_guards": "CheckFunctionManager",
    "dynamo_switches": "set_skip_guard_eval_unsafe",
    "default_dtype": "set_default_dtype",
    "autocast_cache": "clear_autocast_cache",
    "dual_level": "JVP_NESTING",
    "mmap_options": "set_default_mmap_options",
    "module_trackers": "_fw_pre_hook",
    "collectives": "_pg_coalesce_state",
    "context_parallel": "_sdpa_handler",
    "offload_pool": "_pinned_pool",
    "profiler_threads": "prepare_trace",
    "export_attributes": "_map_assigned_buffer_to_proxy",
    "backend_flags": "set_flags",
    "own_kernels": "aot_module_simplified",
    "jit_script": "create_script_module",
    "parallel_compiles": "scope",
    "constant_names": "_qualname_counter",
    "config_patch": "prior",
    "config_inheritance": "user_override",
    "stance": "_stance",
    "error_on_graph_break": "_error_on_graph_break",
    "cudagraph_override": "_cudagraph_override",
    "checkpoint_switches": "_enable_checkpoint_early_stop",
    "dispatch_modes": "_is_in_torch_dispatch_mode",
    "make_fx": "_CURRENT_MAKE_FX_TRACER",
    "fake_kernel_context": "global_ctx_getter",
    "inductor_lowering": "compile_fx_inner",
    "stream_registry": "index_to_external_object_weakref",
    "export_state": "_EXPORT_FLAGS",
    "export_cache_reset": "remove_from_cache",
    "export_builtins": "_override_builtin_ops",
    "export_backend_flags": "_ignore_backend_decomps",
    "export_decompositions": "_override_composite_implicit_decomp",
    "nested_trace_note": "error_on_nested_fx_trace",
    "cudagraph_tables": "tree_manager_containers",
    "onnx_export": "in_onnx_export",
    "jit_trace": "_trace_module_map",
    "sdpa_kernel": "sdpa_kernel",
    "operator_options": "_set_compilation_env",
    "parametrize_cache": "_cache_enabled",
    "ddp_marker": "_active_ddp_module",
    "sparse_loading": "_sparse_tensors_to_validate",
    "safe_globals": "_marked_safe_globals_set",
    "traced_imports": "istype",
    "cuda_graphs": "mark_step_counter",
    "cuda_captures": "capture_error_mode",
    "data_parallel": "_initialize",
    "autotuning": "launchers",
    "recompile_limits": "call_user_compiler",
    "current_gpu": "call_user_compiler",
    "late_compiles": "ThreadPoolExecutor",
}
NO_NAME_OF_TORCHS = {"thread_tracking", "first_imports", "thread_seeds", "race_warnings"}
assert STATE.keys() == PATCHES.keys() - NO_NAME_OF_TORCHS - FOR_LIBRARIES

# Tries each step on an outline of the changed source, as strict mode does. The outlines come from
# a folder, so the torch that is running stays as it is.
REHEARSE = """
import importlib, importlib.util, json, pathlib, sys, torch, fxtl_autopatch
from fxtl_autopatch._errors import NotNeeded, Unfamiliar
from fxtl_autopatch._patches import PATCHES
from fxtl_autopatch._rewrite import rehearsal
from fxtl_autopatch._rewrite.source import Source
from fxtl_autopatch._runtime.apply import _torch_version

fxtl_autopatch.assert_active()
find, found = rehearsal._find, {}
for folder in pathlib.Path(sys.argv[1]).iterdir():
    patch, file = PATCHES[folder.name], lambda name: folder / f"{name}.py"

    def find_changed(name):
        spec = find(name)
        if file(name).exists():
            inside = {"submodule_search_locations": spec.submodule_search_locations}
            return importlib.util.spec_from_file_location(name, file(name), **inside)
        return spec

    rehearsal._find = find_changed
    code = importlib.import_module(patch.package)
    found[folder.name] = ""
    for module, step in code.PATCH.steps.items():
        if file(module).exists():
            try:
                source = Source(rehearsal.outline(module))
                step(rehearsal.Rehearsal(source, _torch_version()))
            except NotNeeded:
                pass
            except Unfamiliar as error:
                found[folder.name] = str(error)
states = {name: patch["state"] for name, patch in fxtl_autopatch.status().items()}
print(json.dumps({name: error for name, error in found.items() if states[name] == "applied"}))
"""


def source_of(module):
    path = HOME.joinpath(*module.split("."))
    files = [file for file in (path / "__init__.py", path.with_suffix(".py")) if file.exists()]
    return files[0].read_text() if files else None


def rehearse(folder, change):
    for name in STATE.keys() - {"fx_patcher"}:  # test_hook.py changes its module for real
        (folder / name).mkdir()
        for module in PATCHES[name].modules:
            if module.startswith("torch") and (text := source_of(module)):
                (folder / name / f"{module}.py").write_text(change(name, text))
    code = REHEARSE.replace("sys.argv[1]", repr(str(folder)))
    return last_json(python(code))


@pytest.mark.once
def test_a_renamed_state_is_a_failure_that_shows_both_sides(tmp_path):
    errors = rehearse(tmp_path, lambda name, text: re.sub(rf"\b{STATE[name]}\b", r"\g<0>_v2", text))
    assert len(errors) > 25
    shown = r"expected `.+`, but line \d+ has `.*`"
    assert [name for name, error in errors.items() if not re.search(shown, error)] == []


RENAME_EACH = """
import importlib, json, random, re, sys, types, torch, fxtl_autopatch
from fxtl_autopatch._errors import Unfamiliar
from fxtl_autopatch._rewrite import recompile, rehearsal
from fxtl_autopatch._rewrite.source import Source
from fxtl_autopatch._runtime import apply

fxtl_autopatch.assert_active()
reads = {
    (patch, target.module.__name__, function.__code__.co_firstlineno, name.rpartition(".")[2])
    for patch in apply.WANTED
    for target in apply._applied[patch]
    for function, edits in target.edits
    for edit in edits
    for name in recompile.names_read(edit.template)
    if name not in (*dir(__builtins__), "torch") and target.module.__name__.startswith("torch")
}
reads, missed = sorted(reads), []
random.Random(0).shuffle(reads)
for patch, module, line, name in reads:
    real = Source(apply._seen[module])
    text = re.sub(rf"\\b{name}\\b", f"{name}_v2", real.text)
    outline = types.ModuleType(module)
    code = compile(text, real.module.__file__, "exec", dont_inherit=True)
    vars(outline).update(rehearsal._members(code, vars(outline), ""))
    source = Source(outline)
    source.text = text
    steps = importlib.import_module(apply.PATCHES[patch].package).PATCH.steps
    try:
        step = steps[module]
        step(rehearsal.Rehearsal(source, apply._torch_version()))
        missed.append([patch, module, name])
    except Unfamiliar:
        pass
print(json.dumps([len(reads), missed]))
"""


def test_each_name_that_an_edit_reads_is_checked():
    count, missed = last_json(python(RENAME_EACH))
    assert count > 40
    assert missed == []


@pytest.mark.once
def test_reformatted_source_is_no_failure(tmp_path):
    done = {}

    def reformat(name, text):
        """Other quotes, other line breaks, and no comments."""
        if text not in done:
            done[text] = ast.unparse(ast.parse(text)).replace(
                "(self, ", "(\n        self,\n        "
            )
            try:
                ast.parse(done[text])
            except SyntaxError:  # the replacement hit a string
                done[text] = ast.unparse(ast.parse(text))
        return done[text]

    assert {name: error for name, error in rehearse(tmp_path, reformat).items() if error} == {}


def test_strict_import_loads_nothing_more_and_later_settings_count():
    code = """
        import json, os, sys, torch
        loaded = sorted(name for name in sys.modules if name.startswith("torch"))
        os.environ["TORCHINDUCTOR_MAX_AUTOTUNE"] = "1"
        import torch._inductor.config
        print(json.dumps([loaded, torch._inductor.config.max_autotune]))
    """
    strict, usual = (last_json(python(code, FXTL_STRICT=value)) for value in (1, 0))
    assert strict == usual
    assert set(TARGETS) - set(strict[0])


@pytest.mark.parametrize(
    "value", ['"node-meta; Stance"', "node_meta stance", "'stance','node_meta'"]
)
@pytest.mark.once
def test_names_as_people_type_them(value):
    code = "import json, fxtl_autopatch; print(json.dumps(fxtl_autopatch.status()))"
    done = python(code, FXTL_DISABLE=value, FXTL_ENABLE="Thread-Seeds;", FXTL_STRICT='"1"')
    states = {name: patch["state"] for name, patch in json.loads(done.stdout).items()}
    assert {name for name in states if states[name] == "disabled"} == {"node_meta", "stance"}
    assert (states["thread_seeds"], done.stderr) == ("pending", "")


@pytest.mark.once
def test_a_misspelt_variable_gets_a_name_only_if_that_is_near():
    said = python(
        "import torch", FXTL_DISABLED=1, FXTL_COLOUR=1, FXTL_DISABLE="zebra", FXTL_REPORT="brief"
    ).stderr
    assert "FXTL_COLOUR is no setting, and is ignored.\n" in said and "called 'zebra'.\n" in said
    assert "FXTL_REPORT='brief' is taken as off. Use summary/" in said
    assert "FXTL_DISABLED is no setting, and is ignored. Did you mean FXTL_DISABLE?" in said


@pytest.mark.once
def test_opt_in_patches_are_unseen_until_enabled_and_disable_wins():
    code = "import fxtl_autopatch; print(*fxtl_autopatch.status())"
    opt_in = {name for name, patch in PATCHES.items() if patch.opt_in}

    def listed(**variables):
        return opt_in & set(python(code, **variables).stdout.split())

    assert listed() == listed(FXTL_ENABLE="all", FXTL_DISABLE=1) == set()
    assert listed(FXTL_ENABLE="all", FXTL_DISABLE="thread_seeds") == opt_in - {"thread_seeds"}
    assert (
        "'thread_seed'. Did you mean thread_seeds?"
        in python(code, FXTL_ENABLE="thread_seed").stderr
    )
    assert python(code, FXTL_ENABLE="cuda_graphs,stance").stderr == ""
