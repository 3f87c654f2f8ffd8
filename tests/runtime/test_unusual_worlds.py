"""Mocks, other people's import hooks and edits, and libraries that have changed."""

import json
import sys
import textwrap

import pytest
from helpers import TORCH, cli, last_json, needs_transformers, python, run

pytestmark = pytest.mark.once
STATES = "import json, fxtl_autopatch; print(json.dumps(fxtl_autopatch.status()))"
COMPILES = "assert torch.compile(lambda x: x + 1, backend='eager')(torch.ones(1)).item() == 2"

RIGHT_ON_STOCK = {
    "open is mocked": f"""
        import torch
        from unittest import mock
        with mock.patch("builtins.open", mock.mock_open(read_data="no source")):
            import torch._dynamo
        {COMPILES}
    """,
    "a setter is mocked": f"""
        import torch
        from unittest import mock
        with mock.patch("torch.set_float32_matmul_precision"):
            import torch._dynamo
        {COMPILES}
    """,
    "libraries are stubbed": """
        import sys
        from unittest import mock
        for name in ("transformers.modeling_utils", "accelerate", "accelerate.state"):
            sys.modules[name] = mock.MagicMock()
        import torch
    """,
    "torch is mocked by a finder": """
        import importlib.machinery, sys
        class Finder:
            def find_spec(self, name, *rest):
                if name.partition(".")[0] == "torch":
                    return importlib.machinery.ModuleSpec(name, self, is_package=True)
            create_module = exec_module = lambda self, _: None
        sys.meta_path.append(sys.meta_path.pop(0)), sys.meta_path.insert(0, Finder())
        sys.meta_path.insert(0, sys.meta_path.pop())
        import torch, colorsys, torch.utils.checkpoint
    """,
    "an unknown finder keeps its place": """
        import sys, torch
        class Finder:
            def find_spec(self, *arguments): ...
        sys.meta_path.insert(0, finder := Finder())
        import colorsys, torch.utils.flop_counter
        assert sys.meta_path[0] is finder
    """,
    "source is executed in a torch module": """
        import inspect, torch.fx.traceback as module
        for name in ("preserve_node_meta", "has_preserved_node_meta"):
            stock = getattr(module, name)
            exec(inspect.getsource(stock), vars(module))
            with module.preserve_node_meta():
                assert module.has_preserved_node_meta()
            assert not module.has_preserved_node_meta()
            setattr(module, name, stock)
    """,
    "DDP's marker is read from its class": """
        import torch
        from torch.nn.parallel import DistributedDataParallel as DDP
        ddp = object.__new__(DDP)
        with DDP._inside_ddp_forward(ddp):
            assert DDP._active_ddp_module is ddp
        assert DDP._active_ddp_module is None
    """,
    "filters are reset beside a trace": """
        import os, warnings
        from fxtl_autopatch._races import harness, work
        def toggle():
            warnings.simplefilter("error", BytesWarning), warnings.resetwarnings()
        harness.during(gate := harness.Gate(), work.aot_trace(gate), toggle)
        assert ("error", None, BytesWarning, None, 0) not in warnings.filters
        os._exit(0)  # on stock too, an exit just after such a thread has ended can abort
    """,
    "typing is being imported": """
        import importlib.util, sys
        before = set(sys.modules)
        importlib.util.find_spec("torch")  # under Python's global import lock
        assert all(name.startswith("fxtl_") for name in set(sys.modules) - before)
    """,
}


@pytest.mark.parametrize("name", RIGHT_ON_STOCK)
def test_a_program_that_is_right_on_stock(name):
    assert "fxtl_autopatch" not in python(RIGHT_ON_STOCK[name], FXTL_STRICT=1).stderr


def test_threads_outlive_a_script_under_run(tmp_path):
    script = """
        import pickle, threading
        class Model: ...
        def save():
            threading.main_thread().join(60)
            print(len(pickle.dumps(Model())) > 0)
        threading.Thread(target=save).start()
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "-E", "-m", "fxtl_autopatch", "run"]
    assert run(*command, "train.py", cwd=tmp_path).stdout == "True\n"
    assert run(*command, "-m", "train", cwd=tmp_path).stdout == "True\n"


def test_a_late_install_after_gc_freeze_claims_only_what_it_did():
    code = """
        import gc, json, os, threading, torch, fxtl_autopatch
        gc.freeze()
        del os.environ["FXTL_DISABLE"]
        fxtl_autopatch.install()
        module, seen = torch.fx.traceback, []
        with module.preserve_node_meta():
            other = threading.Thread(target=lambda: seen.append(module.has_preserved_node_meta()))
            other.start(), other.join(60)
            assert module.has_preserved_node_meta()
        print(json.dumps([fxtl_autopatch.status()["node_meta"]["state"], seen]))
    """
    assert last_json(python(code, FXTL_DISABLE=1)) in (["applied", [False]], ["failed", [True]])


def test_a_patch_that_is_not_needed_takes_no_other_with_it():
    states = last_json(python(f"import torch; {STATES}", FXTL_DISABLE="traced_imports"))
    disabled = [name for name in states if states[name]["state"] == "disabled"]
    assert (disabled == ["traced_imports"]) == (TORCH >= (2, 12))


def test_nothing_imports_a_library_or_brings_in_torch():
    code = """
        import sys, fxtl_autopatch
        fxtl_autopatch.assert_active()
        print({"transformers", "accelerate", "peft", "diffusers", "lightning"} & set(sys.modules))
    """
    assert python(code, FXTL_STRICT=1).stdout == "set()\n"
    code = "import sys, transformers; print('torch' in sys.modules)"
    assert python(code).stdout == python(code, FXTL_DISABLE=1).stdout


@needs_transformers
def test_a_changed_library_stands_aside_unless_it_was_asked_for(tmp_path):
    (tmp_path / "peft" / "utils").mkdir(parents=True)
    for file in ("__init__.py", "utils/__init__.py", "utils/integrations.py"):
        (tmp_path / "peft" / file).write_text("def renamed(): ...\n")
    code = f"import torch, peft.utils.integrations, accelerate; {STATES}"
    patch = last_json(python(code, PYTHONPATH=tmp_path, FXTL_STRICT=1))["model_loading"]
    assert patch["state"] == "applied"
    assert "the part for peft is left out" in patch["reason"]
    demanded = {"PYTHONPATH": tmp_path, "FXTL_ENABLE": "model_loading"}
    assert "PatchError" in python(code, FXTL_STRICT=1, status=1, **demanded).stderr
    assert not json.loads(cli("status", "--json", status=1, **demanded).stdout)["protected"]
