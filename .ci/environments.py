"""Builds one environment for each supported torch, with the package installed from a wheel."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("FXTL_ENVIRONMENTS", Path.home() / ".cache" / "fxtl-autopatch"))


class Build(NamedTuple):
    torch: str
    python: str
    #: conda-forge's CPU builds are a tenth the size of PyPI's, which bring CUDA along.
    on_conda_forge: bool = True


BUILDS = {
    "2.4": Build("2.4.1", "3.10"),
    "2.6": Build("2.6.0", "3.12"),
    "2.8": Build("2.8.0", "3.11"),
    "2.9": Build("2.9.1", "3.13"),
    "2.10": Build("2.10.0", "3.12"),
    "2.11": Build("2.11.0", "3.11", on_conda_forge=False),
    "2.12": Build("2.12.1", "3.11"),
    "2.13": Build("2.13.0", "3.11", on_conda_forge=False),
    "2.14": Build("2.14.1", "3.13"),
    "2.15": Build("2.15.*", "3.14", on_conda_forge=False),
    "2.16": Build("2.16.*", "3.15", on_conda_forge=False),
}
# A release of one of these can break the package, so a kept environment does not keep them.
NEWEST = ("anyio", "fastapi", "starlette", "accelerate", "peft", "transformers", "lightning")


def call(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True)


def uv(*arguments: object) -> None:
    call(_tools() / "uv", "--quiet", "--system-certs", *arguments)


def _tools() -> Path:
    folder = CACHE / "tools"
    if not (folder / "bin" / "uv").exists():
        call(sys.executable, "-m", "venv", folder)
        call(folder / "bin" / "python", "-m", "pip", "install", "--quiet", "uv")
    return folder / "bin"


def prepare(version: str) -> Path:
    """The Python of an environment that has this torch and the package as it is now."""
    folder = CACHE / f"torch-{version}"
    python, complete = folder / "bin" / "python", folder / "complete"
    if not complete.exists() or complete.read_text() != repr(BUILDS[version]):
        shutil.rmtree(folder, ignore_errors=True)
        _create(BUILDS[version], folder, python)
        complete.write_text(repr(BUILDS[version]))
    with tempfile.TemporaryDirectory() as dist:
        uv("build", "--wheel", "--python", python, "--out-dir", dist, ROOT)
        (wheel,) = Path(dist).glob("*.whl")
        fresh = ["--reinstall-package", "fxtl-autopatch"]
        fresh += [f"--upgrade-package={name}" for name in NEWEST]
        uv("pip", "install", "--python", python, *fresh, f"{wheel}[test]")
    return python


def older_libraries(python: Path) -> Path:
    """A folder that holds the Hugging Face libraries as they were about a year before."""
    folder = CACHE / "older-libraries"
    packages = ["transformers==4.57.3", "diffusers==0.36.0", "accelerate==1.12.0", "peft==0.18.0"]
    packages += [
        "huggingface_hub<1",
        "tokenizers<=0.23",
        "requests",
        "urllib3",
        "charset_normalizer",
    ]
    uv("pip", "install", "--python", python, "--no-deps", "--target", folder, *packages)
    return folder


def _create(build: Build, folder: Path, python: Path) -> None:
    conda = ["micromamba", "create", "--quiet", "--yes", "-c", "conda-forge", "-p", folder]
    conda += [f"python={build.python}", "pip"]
    torch = f"torch=={build.torch}"
    if build.on_conda_forge and shutil.which("micromamba"):
        call(*conda, f"pytorch={build.torch}=cpu_mkl*", "numpy")
    elif build.python == "{}.{}".format(*sys.version_info):
        # pip heeds the user's pip.conf, which may well name a CPU build.
        call(sys.executable, "-m", "venv", folder)
        call(python, "-m", "pip", "install", "--quiet", torch)
    else:
        if shutil.which("micromamba"):
            call(*conda)
        else:
            uv("venv", "--seed", "--python", build.python, folder)
        uv("pip", "install", "--python", python, torch)
