"""Every way of installing puts the .pth in place, and uninstalling leaves nothing."""

import sys
import zipfile

import pytest
from helpers import python, run, uv

HOOKED = "import sys; print(any('fxtl' in repr(finder) for finder in sys.meta_path))"


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.name != ".lock"}


@pytest.mark.parametrize("source", ["wheel", "sdist", "git", "editable"])
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_install_and_uninstall(installer, source, new_venv, checkout, dist, libraries):
    env = new_venv()
    sources = {"git": [f"git+{checkout.as_uri()}"], "editable": ["-e", checkout]}

    def call(verb, *arguments):
        if installer == "uv":
            return uv("pip", verb, "--python", env.python, *arguments)
        confirm = ["--yes"] if verb == "uninstall" else []
        return run(sys.executable, "-m", "pip", "--python", env.python, verb, *confirm, *arguments)

    before = files(env.folder)
    call("install", "--no-deps", *sources.get(source, [dist.get(source)]))
    done = python(HOOKED, interpreter=env.python)
    assert (done.stdout, done.stderr) == ("True\n", "")
    done = run(env.folder / "bin" / "fxtl-autopatch", "--version", PYTHONPATH=libraries)
    assert done.stdout.startswith("fxtl-autopatch 0.")
    call("uninstall", "fxtl-autopatch")
    assert python(HOOKED, interpreter=env.python).stdout == "False\n"
    assert files(env.folder) - before == set()


def test_the_wheel_is_typed_and_leaves_torch_alone(dist):
    with zipfile.ZipFile(dist["wheel"]) as wheel:
        names = wheel.namelist()
        metadata = wheel.read(next(n for n in names if n.endswith("/METADATA"))).decode()
    assert {"fxtl_autopatch.pth", "fxtl_autopatch/py.typed"} <= set(names)
    assert not any(name.endswith(("/limits.py", "/alone.py")) for name in names)  # the tests' races
    required = [line for line in metadata.splitlines() if line.startswith("Requires-Dist")]
    assert [line for line in required if "extra" not in line] == [
        "Requires-Dist: importlib-metadata",
        "Requires-Dist: torch",
    ]
