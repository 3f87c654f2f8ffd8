"""Counts instructions under Valgrind, which unlike timing can resolve one per cent."""

import ctypes
import os
import re
import subprocess
import tempfile
from pathlib import Path

_FOLDER = "INSTRUCTION_COUNTS"


def counted(command: list[str], **variables: str) -> tuple[int, str]:
    """Run a command. Returns its instructions and its output."""
    with tempfile.TemporaryDirectory() as folder:
        valgrind = [
            "valgrind",
            "--quiet",
            "--tool=cachegrind",
            "--cache-sim=no",
            "--max-threads=1100",
        ]
        valgrind.append(f"--cachegrind-out-file={folder}/%p")
        env = {**os.environ, "PYTHONHASHSEED": "0", _FOLDER: folder, **variables}
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            valgrind + command, env=env, cwd=folder, stdout=pipe, stderr=pipe, text=True
        )
        output, errors = process.communicate()
        if process.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{errors}")
        return _total(folder, process.pid), output


def so_far() -> int:
    """From inside `counted`: a forked child that ends at once reports its parent's count."""
    libc = ctypes.PyDLL(None)
    child = libc.fork()  # not os.fork, whose handlers would be counted
    if not child:
        libc._exit(0)
    os.waitpid(child, 0)
    return _total(os.environ[_FOLDER], child)


def _total(folder: str, pid: int) -> int:
    with Path(folder, str(pid)).open("rb") as file:
        file.seek(-64, os.SEEK_END)
        return int(re.findall(rb"summary: (\d+)", file.read())[0])
