"""Gives a program two or more GPUs: the machine's own, or the pretend ones of fake_cuda.cpp.

python tests/gpus.py examples/drafter_training.py --tiny --device cuda
"""

import ctypes
import functools
import hashlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).with_name("fake_cuda.cpp")


class NoGpus(Exception):
    pass


def _real_gpus():
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return 0
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def _inside(package, path):
    spec = importlib.util.find_spec(package)
    for home in spec.submodule_search_locations if spec else ():
        if Path(home, path).exists():
            return Path(home, path)
    raise NoGpus(f"the pretend GPUs need a CUDA 13 build of torch, with {package}/{path}")


def _build():
    _inside("torch", "lib/libtorch_cuda.so")
    # NVIDIA's wheel lacks the crt folder, which Triton's copy of the headers has.
    headers = [_inside("nvidia", "cu13/include"), _inside("triton", "backends/nvidia/include")]
    tag = hashlib.sha1(SOURCE.read_bytes() + bytes(headers[0])).hexdigest()[:10]
    library = Path(tempfile.gettempdir(), f"pretend-gpus-{tag}", "libcuda.so.1")
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_name(str(os.getpid()))
        options = ["-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
        options += [*(f"-I{folder}" for folder in headers), "-include", "vector_types.h"]
        subprocess.run(["g++", *options, SOURCE, "-ldl", "-o", unfinished], check=True, timeout=600)
        unfinished.replace(library)
    return library


@functools.cache
def variables():
    """What to add to a program's environment. Pretend timings stay out of the real caches."""
    _inside("torch", "lib/libtorch_cuda.so")
    if _real_gpus() >= 2:
        return {}
    library = _build()
    return {
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "TRITON_CACHE_DIR": str(library.parent / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(library.parent / "inductor"),
    }


def launches(index):
    """The kernels that have run on a pretend GPU since the last call. Real GPUs keep no list."""
    if take := getattr(ctypes.CDLL(None), "fake_cuda_launches", None):
        take.restype = ctypes.c_char_p
    return take(index).decode().split() if take else []


if __name__ == "__main__":
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | variables())
