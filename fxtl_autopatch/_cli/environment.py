"""Facts about the installation, and what to do where they are wrong."""

import os
import shlex
import site
import stat
import subprocess
import sys
from pathlib import Path

import fxtl_autopatch

_RUN = "start the job with `python -m fxtl_autopatch run`, or call fxtl_autopatch.install() first"


def package_version(name: str) -> str | None:
    import importlib_metadata  # not at the top, for `run` is to work from a copy of this package

    try:
        return importlib_metadata.version(name)
    except importlib_metadata.PackageNotFoundError:
        return None


def find_pth() -> Path | None:
    folders = [*site.getsitepackages(), site.getusersitepackages(), *sys.path]
    files = (Path(folder, "fxtl_autopatch.pth") for folder in folders if folder)
    return next((file for file in files if os.path.isfile(file)), None)


def why_not_loaded(pth: Path | None) -> tuple[str, str] | None:
    """The cause and the cure, if this process did not start with the hook."""
    if fxtl_autopatch._switched_off():
        return f"FXTL_DISABLE={os.environ['FXTL_DISABLE']} is set", "unset FXTL_DISABLE"
    if fxtl_autopatch._Finder in sys.meta_path:
        return None
    if fxtl_autopatch._pth_ran:
        return "something removed the import hook from sys.meta_path", "call install() again"
    if sys.flags.no_site:
        return "no .pth was processed, because Python was started with -S", f"drop -S, {_RUN}"
    if pth is None:
        return (
            "no .pth was processed: fxtl_autopatch.pth is not installed",
            f"pip install the package into this environment, {_RUN}",
        )
    hidden = f"{pth} is marked hidden, so Python skips it"
    if getattr(pth.stat(), "st_flags", 0) & stat.UF_HIDDEN:
        return hidden, shlex.join(["chflags", "nohidden", str(pth)])
    if getattr(pth.stat(), "st_file_attributes", 0) & stat.FILE_ATTRIBUTE_HIDDEN:
        return hidden, subprocess.list2cmdline(["attrib", "-H", str(pth)])
    return (
        f"no .pth was processed: {pth} is not in a site directory (--target, PYTHONPATH)",
        _RUN,
    )
