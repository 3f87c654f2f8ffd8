"""The installed wheel protects a program however it is started, and beside other hooks."""

import socket
import textwrap

import pytest
from helpers import PROBE, python, run, uv

pytestmark = pytest.mark.once
PROTECTED = f"{PROBE}\nassert probe()\nprint('protected')"


def script(folder, code, name="script.py"):
    (folder / name).write_text(PROBE + textwrap.dedent(code))
    return folder / name


def test_torchrun(installed, tmp_path):
    code = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        count = torch.tensor(int(probe()))
        dist.all_reduce(count)
        assert count == 2
        dist.destroy_process_group()
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [installed.python, *torchrun, f"--master-port={port}", script(tmp_path, code)]
    run(*command, GLOO_SOCKET_IFNAME=loopback)


def test_multiprocessing_and_data_loader_workers(installed, tmp_path):
    code = """
        import multiprocessing

        class Probes:
            __len__ = lambda self: 2
            __getitem__ = lambda self, index: probe()

        if __name__ == "__main__":
            import torch
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply_async(probe).get(300))
            loader = torch.utils.data.DataLoader(Probes(), None, num_workers=2, timeout=300)
            print(*loader)
    """
    assert run(installed.python, script(tmp_path, code)).stdout.split() == ["True"] * 5


def test_jupyter_kernel(installed, tmp_path):
    code = f"""
        import sys
        from jupyter_client import KernelManager
        manager = KernelManager(transport="ipc")
        manager.kernel_spec.argv[0] = sys.executable
        manager.start_kernel()
        try:
            client = manager.client()
            client.start_channels()
            client.wait_for_ready(120)
            print(client.execute_interactive({PROTECTED!r}, timeout=300)["content"]["status"])
        finally:
            manager.shutdown_kernel(now=True)
    """
    done = python(code, interpreter=installed.python, cwd=tmp_path, HOME=tmp_path)
    assert done.stdout.split() == ["protected", "ok"]


def test_pytest(installed, tmp_path):
    test = script(tmp_path, "def test(): assert probe()", "test_it.py")
    assert "1 passed" in run(installed.python, "-m", "pytest", test, cwd=tmp_path).stdout


def test_isolated_mode_with_warnings_as_errors(installed):
    done = python(PROTECTED, "-I", "-W", "error", interpreter=installed.python)
    assert (done.stdout, done.stderr) == ("protected\n", "")


def test_read_only_site_packages(new_venv, libraries, dist):
    env = new_venv(libraries).install("--compile-bytecode", "--link-mode=copy", dist["wheel"])
    before = {path: path.stat().st_mtime_ns for path in env.site.rglob("*")}
    run("chmod", "-R", "a-w", env.site)
    try:
        assert python(PROTECTED, interpreter=env.python).stdout == "protected\n"
    finally:
        run("chmod", "-R", "u+w", env.site)
    # root can write regardless, so look as well.
    assert {path: path.stat().st_mtime_ns for path in env.site.rglob("*")} == before


def test_uv_run(installed, tmp_path):
    command = ["run", "--no-project", "python", "-c", PROTECTED]
    assert uv(*command, cwd=tmp_path, VIRTUAL_ENV=installed.folder).stdout == "protected\n"


TRACE = "torch.fx._symbolic_trace"
# name -> what installs the other hook, and what shows that it did its work
OTHER_HOOKS = {
    "wrapt": (
        f"import wrapt; seen = []; wrapt.register_post_import_hook(seen.append, '{TRACE}')",
        f"seen == [{TRACE}]",
    ),
    "coverage": (
        "import coverage; measure = coverage.Coverage(None, include='*/_symbolic_trace.py')\n"
        "measure.start()",
        "measure.stop() or measure.get_data().measured_files()",
    ),
    "typeguard": (
        "import typeguard; typeguard.install_import_hook('torch.fx.traceback')",
        "'Typeguard' in repr(torch.fx.traceback.__loader__)"
        " and 'current_meta' in vars(type(torch.fx.traceback))",
    ),
    "gevent": (
        "import gevent.monkey; gevent.monkey.patch_all()",
        "torch.compile(lambda t: t + 1, backend='eager')(torch.ones(1)) == 2",
    ),
}
# gevent turns threading.Thread into a greenlet, and state is kept apart for real threads.
IN_A_REAL_THREAD = """
import _thread
start, allocate = _thread.start_new_thread, _thread.allocate_lock

def probe():
    seen, done = [], allocate()
    def traced(x):
        done.acquire()
        start(lambda: (seen.append(torch.nn.ReLU()(torch.ones(1))), done.release()), ())
        done.acquire(timeout=60)
        return x
    torch.fx.symbolic_trace(traced)
    return len(seen) == 1
"""


@pytest.mark.parametrize("ours", ["first", "second"])
@pytest.mark.parametrize("other", OTHER_HOOKS)
def test_beside_another_hook(installed, other, ours):
    setup, worked = OTHER_HOOKS[other]
    steps = [
        IN_A_REAL_THREAD,
        "import sys, fxtl_autopatch",
        "sys.meta_path.remove(fxtl_autopatch._Finder)" if ours == "second" else "",
        setup,
        "fxtl_autopatch.install()" if ours == "second" else "",
        f"import torch; print(probe(), bool({worked}))",
    ]
    done = python("\n".join(steps), interpreter=installed.python)
    assert done.stdout == "True True\n"
    assert "PatchWarning" not in done.stderr
