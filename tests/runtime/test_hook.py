"""The finder, the settings, and what happens when a patch cannot apply."""

import importlib.util
import py_compile
from pathlib import Path

import pytest
from helpers import FOR_LIBRARIES, PROBE, TORCH, last_json, python

from fxtl_autopatch._patches import PATCHES

TRACE = "torch.fx._symbolic_trace"
FINDERS = "import sys; print(sum('fxtl' in repr(f) for f in sys.meta_path))"
REPORT = f"""{PROBE}
import json, torch, fxtl_autopatch
states = {{name: patch["state"] for name, patch in fxtl_autopatch.status().items()}}
print(json.dumps({{"protected": probe(), **states}}))
"""
NO_HOOK = "import sys, fxtl_autopatch; sys.meta_path.remove(fxtl_autopatch._Finder)\n"


def source_of(module):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    return torch.parent.joinpath(*module.split(".")).with_suffix(".py")


def served_from(module, path):
    """Code that makes `module` load from another file, as in some other build of torch."""
    return f"""
import importlib.util, sys
class Other:
    def find_spec(name, path, target=None):
        if name == {module!r}:
            return importlib.util.spec_from_file_location(name, {str(path)!r})
sys.meta_path.insert(1, Other)
"""


def changed(tmp_path, module, old, new):
    text = source_of(module).read_text()
    assert old in text
    (tmp_path / "changed.py").write_text(text.replace(old, new))
    return served_from(module, tmp_path / "changed.py")


def test_start_up_is_silent_and_loads_one_module():
    code = "import sys; print(*sorted(sys.modules))"
    done = python(code)
    assert done.stderr == ""
    assert [name for name in done.stdout.split() if "fxtl" in name or "torch" in name] == [
        "fxtl_autopatch"
    ]
    home = Path(importlib.util.find_spec("fxtl_autopatch").origin).parent.parent
    alone = "import os, sys; a = {*sys.modules}; import fxtl_autopatch as f; f._from_pth();"
    alone += "print(*{*sys.modules} - a)"
    assert python(alone, "-S", PYTHONPATH=home).stdout.split() == ["fxtl_autopatch"]


@pytest.mark.parametrize("value", ["1", "true", "YES", "y", "All", " On ", '"1"'])
def test_disabled_leaves_no_finder(value):
    assert python(FINDERS, FXTL_DISABLE=value).stdout == "0\n"


@pytest.mark.parametrize("value", ["", "0", "False", "no", "N", "OFF", "stance"])
def test_enabled_has_one_finder_however_often_installed(value):
    code = f"import fxtl_autopatch as f; f.install(); f.install(); {FINDERS}"
    assert python(code, FXTL_DISABLE=value).stdout == "1\n"


def test_status_does_not_import_torch():
    code = """
        import sys, fxtl_autopatch
        print({p["state"] for p in fxtl_autopatch.status().values()}, "torch" in sys.modules)
    """
    assert python(code).stdout == "{'pending'} False\n"


def test_stock_fails_the_probe_and_assert_active():
    done = python(f"{REPORT}fxtl_autopatch.assert_active()", FXTL_DISABLE=1, status=1)
    assert set(last_json(done).values()) == {False, "disabled"}
    assert "PatchError: fxtl_autopatch is not active: FXTL_DISABLE is set" in done.stderr


def test_every_patch_fits_and_no_function_is_missed():
    code = """
        import dis, gc, importlib.machinery, sys, types, fxtl_autopatch
        from fxtl_autopatch import _patches
        from fxtl_autopatch._rewrite import functions, module_globals, recompile
        from fxtl_autopatch._runtime import apply
        fxtl_autopatch.assert_active()
        apply.import_targets(libraries=True)
        print(*sorted({p["state"] for p in fxtl_autopatch.status().values()}))
        outdated = set()  # the code of closures as it was before their factory was edited
        for function, (original, _) in list(recompile._history.items()):
            edited = {code.co_names for code in functions.nested_code(function.__code__)}
            inner = functions.nested_code(original)[1:]
            outdated |= {id(code) for code in inner if code.co_names not in edited}
        for function in [f for f in gc.get_objects() if type(f) is types.FunctionType]:
            assert id(function.__code__) not in outdated, function
            module = sys.modules.get(function.__globals__.get("__name__"))
            if hasattr(type(module), "_fxtl_base") and vars(module) is function.__globals__:
                assert type(module.__loader__) is importlib.machinery.SourceFileLoader
                moved = module_globals._isolated(type(module))
                for code in functions.nested_code(function.__code__):
                    for op in dis.get_instructions(code) if {*moved} & {*code.co_names} else ():
                        assert not ("GLOBAL" in op.opname and op.argval in moved), function
    """
    done = python(code, FXTL_STRICT=1, FXTL_DEBUG=1)
    assert done.stdout == "applied not_needed\n"
    assert all(f"]: {name}: " in done.stderr for name in PATCHES if not PATCHES[name].opt_in)


def test_install_after_torch_is_in_use():
    code = f"""{NO_HOOK}
import torch
compiled = torch.compile(lambda t: t + 1, backend="aot_eager")
compiled(torch.ones(2))
kept = []  # a closure of Tracer.trace, which an edit of that function's whole body must spare
torch.fx.symbolic_trace(lambda t: kept.append(torch.nn.Module.__call__) or t)
fxtl_autopatch.install()
fxtl_autopatch.assert_active()
assert compiled(torch.ones(3)).sum() == 6
{REPORT}"""
    report = last_json(python(code))
    of_torch = {report[name] for name in report if name not in FOR_LIBRARIES}
    assert of_torch == {True, "applied", "not_needed"}


def test_install_between_a_checkpoints_forward_and_its_backward():
    code = f"""{NO_HOOK}
import torch
from torch.utils.checkpoint import checkpoint
xs = [torch.ones(64, requires_grad=True) for _ in range(2)]
block = lambda x: torch.nn.functional.dropout(x).square()
ys = [checkpoint(block, x, use_reentrant=bool(n)) for n, x in enumerate(xs)]
fxtl_autopatch.install()
sum(ys).sum().backward()
print(all(torch.equal(x.grad, 2 * y) for x, y in zip(xs, ys)))
print(fxtl_autopatch.status()["random_streams"]["state"])
"""
    assert python(code).stdout == "True\napplied\n"


def test_disabling_a_patch_takes_its_dependants_along():
    done = python(REPORT, FXTL_DISABLE=" FX_Patcher , stanse", FXTL_STRICT="maybe")
    report = last_json(done)
    disabled = {name for name, state in report.items() if state == "disabled"}
    assert disabled - {"is_compiling"} == {"fx_patcher", "fx_flag", "nested_trace_note"}
    # It needs fx_flag only until 2.14, and is not needed itself from 2.16.
    without = "disabled" if TORCH < (2, 14) else "applied" if TORCH < (2, 16) else "not_needed"
    assert report["is_compiling"] == without
    assert (report["protected"], report["node_meta"]) == (False, "applied")
    assert (
        "FXTL_DISABLE: there is no patch or area called 'stanse'. Did you mean stance?"
        in done.stderr
    )
    assert "FXTL_STRICT='maybe' is taken as off" in done.stderr


@pytest.mark.once
def test_an_area_is_a_switch():
    code = f"""{REPORT}
import sys, threading
torch.manual_seed(0)
(thread := threading.Thread(target=torch.manual_seed, args=(1,))).start()
thread.join(60)
assert torch.initial_seed() == 1
assert not [name for name in sys.modules if "patches.random." in name or "._random" in name]
"""
    report = last_json(python(code, FXTL_DISABLE="Random, libraries"))
    off = {name for name, patch in PATCHES.items() if patch.area in ("random", "libraries")}
    assert {name for name in report if report[name] == "disabled"} == off - {"thread_seeds"}
    assert report["protected"]


def test_a_patch_is_imported_only_with_a_module_that_it_patches():
    code = "import json, sys, torch; print(json.dumps(list(sys.modules)))"
    loaded = set(last_json(python(code)))
    early = [n for n, p in PATCHES.items() if p.package in loaded and loaded.isdisjoint(p.modules)]
    assert early == []


@pytest.mark.once
def test_engine_threads_would_lose_state_without_their_patch():
    code = """
        import os, sys, torch
        from fxtl_autopatch._patches.support.autograd_threads import race as tracing
        from fxtl_autopatch._state import threads
        # On stock too, Python's own exit can abort just after a thread of the engine's has run.
        sys.excepthook = lambda *error: (sys.__excepthook__(*error), os._exit(1))
        threads.helper_lookups.clear()
        tracing.engine_thread_sees_its_callers_state()
    """
    assert "Fault: the engine's thread lost its caller's state" in python(code, status=1).stderr


@pytest.fixture(params=["changed shape", "no source"])
def unfamiliar_torch(request, tmp_path):
    if request.param == "changed shape":  # a part that is met late, after much has been changed
        return changed(tmp_path, TRACE, "_autowrap_check", "_scan"), "it has no _autowrap_check"
    py_compile.compile(source_of(TRACE), tmp_path / "frozen.pyc", "gone.py")
    return served_from(TRACE, tmp_path / "frozen.pyc"), "its source file is missing"


@pytest.mark.once
def test_unfamiliar_torch_warns_once_and_stays_stock(unfamiliar_torch):
    setup, cause = unfamiliar_torch
    stock = f"""
module = sys.modules["{TRACE}"]
assert type(module) is type(sys) and not hasattr(module._Patcher.patch, "__wrapped__")
assert not any("_fxtl" in name for name in module.Tracer.trace.__code__.co_names)
"""
    # Torch's own import gives warnings in some environments.
    done = python(setup + REPORT + stock, "-W", "error::RuntimeWarning")
    report = last_json(done)
    assert (report["protected"], report["fx_patcher"]) == (False, "failed")
    assert "applied" not in (report["fx_flag"], report["is_compiling"])
    assert report["node_meta"] == "applied"
    warnings = [line for line in done.stderr.splitlines() if "PatchWarning:" in line]
    (warning,) = [line for line in warnings if "fx_patcher" in line]
    assert len(warnings) == len(set(warnings))
    assert "patch fx_patcher cannot apply to torch 2." in warning
    assert cause in warning


@pytest.mark.once
def test_unfamiliar_torch_stops_a_strict_job(unfamiliar_torch):
    setup, cause = unfamiliar_torch
    error = python(f"{setup}import torch", FXTL_STRICT=1, status=1).stderr.splitlines()[-1]
    assert error.startswith("fxtl_autopatch.PatchError")
    assert cause in error


def test_a_torch_too_old_for_the_module_patch_still_traces():
    code = f"""{NO_HOOK}
import torch
del torch.compiler.is_dynamo_compiling
fxtl_autopatch.install()
torch.fx.symbolic_trace(torch.nn.ReLU())
print(fxtl_autopatch.status()["thread_tracking"]["reason"])
"""
    assert python(code).stdout.startswith("torch: it has no compiler.is_dynamo_compiling: expected")


@pytest.mark.once
def test_a_late_failure_takes_back_the_earlier_steps(tmp_path):
    setup = changed(tmp_path, "torch.export._trace", "_EXPORT_FLAGS", "_FLAGS")
    code = f"""{setup}
import torch
assert "_mode_stack_state_for_pre_dispatch" in vars(type(torch._ops))
torch.export.export(torch.nn.ReLU(), (torch.ones(1),), strict=False)
assert "_mode_stack_state_for_pre_dispatch" not in vars(type(torch._ops))
{REPORT}"""
    assert last_json(python(code))["export_state"] == "failed"
    # Strict mode does not wait for the job to get that far.
    assert "export_state" in python(f"{setup}import torch", FXTL_STRICT=1, status=1).stderr


def test_probing_reloading_reimporting_and_retrying(tmp_path):
    (tmp_path / "broken.py").write_text("raise OSError('once')")
    code = f"""
import importlib, importlib.util, sys
assert importlib.util.find_spec("torch")
import torch

def isolated(module, name):
    return hasattr(module, name) and name in vars(type(module))

importlib.reload(torch.fx.traceback)
assert isolated(torch.fx.traceback, "current_meta")
assert not torch.fx.traceback.has_preserved_node_meta()
importlib.reload(torch.fx._symbolic_trace)

name = "torch.fx._lazy_graph_module"
sys.modules.pop(name, None)
{served_from("torch.fx._lazy_graph_module", tmp_path / "broken.py")}
try:
    importlib.import_module(name)
except OSError:
    sys.meta_path.remove(Other)
assert Other not in sys.meta_path and importlib.util.find_spec(name)
assert isolated(importlib.import_module(name), "_use_lazy_graph_module_flag")
{REPORT}"""
    report = last_json(python(code))
    assert report["protected"] and "failed" not in report.values()


def test_many_threads_import_torch_at_once():
    code = f"""
import threading
from concurrent.futures import ThreadPoolExecutor
together = threading.Barrier(8, timeout=60)

def work(_):
    together.wait()
    import torch
    return "current_meta" in vars(type(torch.fx.traceback))

with ThreadPoolExecutor(8) as pool:
    assert all(pool.map(work, range(8), timeout=300))
{REPORT}"""
    assert last_json(python(code))["protected"]


def test_a_module_that_gets_past_the_finder_is_patched_late():
    code = f"""
import importlib.machinery, sys

class Greedy(list):
    "A hook that keeps itself first, and passes nothing on."
    def __iter__(self):
        return iter([importlib.machinery.PathFinder, *super().__iter__()])

usual, sys.meta_path = sys.meta_path, Greedy(sys.meta_path)
import torch
sys.meta_path = usual
{REPORT}"""
    assert last_json(python(code))["protected"]
