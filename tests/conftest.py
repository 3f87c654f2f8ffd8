"""Fresh virtual environments, and the distributions to install in them."""

import os
import shutil
import site
import sys
import venv
from pathlib import Path

import pytest
from helpers import ROOT, TORCH, python, run, uv


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """A copy of the project that tests may build in."""
    copy = tmp_path_factory.mktemp("checkout") / "project"
    clutter = shutil.ignore_patterns(".git", ".*_cache", ".venv", "__pycache__", "dist")
    shutil.copytree(ROOT, copy, ignore=clutter)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *command, cwd=copy)
    return copy


@pytest.fixture(scope="session")
def dist(checkout):
    """The sdist, and the wheel that is built from it."""
    folder = checkout.parent / "dist"
    uv("build", "--python", sys.executable, "--out-dir", folder, checkout)
    return {"sdist": next(folder.glob("*.tar.gz")), "wheel": next(folder.glob("*.whl"))}


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    """Links to all that is installed here but this package, to save installing torch again."""
    folder = tmp_path_factory.mktemp("libraries")
    for home in filter(os.path.isdir, site.getsitepackages()):
        for item in Path(home).iterdir():
            if "fxtl" not in item.name and not (folder / item.name).exists():
                (folder / item.name).symlink_to(item)
    return folder


@pytest.fixture(scope="session")
def stand_in_built():
    """Once, and not in every process that loads it."""
    if TORCH >= (2, 6):
        python("import stand_in")


class Venv:
    def __init__(self, folder, libraries=None, **options):
        venv.create(folder, symlinks=True, **options)
        self.folder, self.python = folder, folder / "bin" / "python"
        self.site = next(folder.glob("lib/python*/site-packages"))
        if libraries:
            (self.site / "libraries.pth").write_text(f"{libraries}\n")

    def install(self, *arguments):
        uv("pip", "install", "--python", self.python, "--no-deps", *arguments)
        return self


@pytest.fixture
def new_venv(tmp_path):
    return lambda *args, **options: Venv(tmp_path / "venv", *args, **options)


@pytest.fixture(scope="session")
def installed(tmp_path_factory, libraries, dist):
    """An environment with torch, and this package from its wheel."""
    return Venv(tmp_path_factory.mktemp("installed"), libraries).install(dist["wheel"])
