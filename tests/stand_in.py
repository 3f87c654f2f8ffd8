"""A stand-in accelerator, `sim:0` to `sim:2`, for which autograd starts real device threads.

Import it before the process's first backward. It needs g++ and torch 2.6, and is built once for
each torch. It has no streams, no generators of its own and no Inductor backend.
"""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import torch

SOURCE = Path(__file__).with_suffix(".cpp")


def build():
    home = Path(torch.__file__).parent
    tag = hashlib.sha1(f"{SOURCE.read_text()}{home}{torch.__version__}".encode()).hexdigest()[:10]
    library = Path(tempfile.gettempdir(), f"stand-in-device-{tag}.so")
    if not library.exists():
        unfinished = library.with_suffix(f".{os.getpid()}")
        command = ["g++", SOURCE, "-shared", "-fPIC", "-w", "-std=c++20", "-o", unfinished]
        command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}"]
        command += [f"-DMINOR={torch.__version__.split('.')[1]}"]
        for root in (home, sys.prefix):
            command += [f"-I{root}/include", f"-L{root}/lib"]
        subprocess.run([*command, "-lc10", "-ltorch_cpu"], check=True, timeout=600)
        unfinished.replace(library)
    return ctypes.CDLL(str(library))


def register(library):
    library.sim_start()
    module = types.ModuleType("torch.sim")
    vars(module).update(
        _initialized=True,
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 3,
        current_device=library.sim_current,
        device=lambda which: contextlib.nullcontext(),
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.zeros(1, dtype=torch.uint8),
        set_rng_state=lambda state, device=None: None,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        synchronize=lambda device=None: None,
    )
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", module)
    # On 2.11 this belongs to the first thread that needs it, and must not end with a worker.
    getattr(torch._C, "_ensureCUDADeviceGuardSet", bool)()


register(build())
DEVICES = [torch.device("sim", index) for index in range(3)]


def on_device_thread():
    return Path("/proc/thread-self/comm").read_text().startswith("pt_autograd")


def leaf(device=0):
    return torch.ones(4, device=DEVICES[device], requires_grad=True)


def in_backward(x, action):
    """`x`, with a node that calls `action()` on its device's thread during backward."""

    class Call(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            assert on_device_thread()
            action()
            return gradient

    return Call.apply(x)
