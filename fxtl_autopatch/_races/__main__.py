"""Runs scenarios, each in a process of its own, and prints a line of JSON for each.

    python -m fxtl_autopatch._races [+MODULE ...] NAME ...
    python -m fxtl_autopatch._races --device=cuda NAME

The name of a patch stands for its race in `check`. `+module` imports further scenarios.
With `--cold`, each starts in an interpreter that has only imported.
"""

import faulthandler
import importlib
import json
import logging
import os
import subprocess
import sys
import traceback
import warnings

import torch

from .. import PatchError, assert_active, status
from .._patches import PATCHES
from . import TAG
from .harness import SCENARIOS, TIMEOUT, Fault, Skip, remarks


def _say(name: str, result: str, detail: str, trace: str = "") -> None:
    patch = SCENARIOS[name].patch
    row = {"scenario": name, "patch": patch, "state": "", "result": result, "detail": detail}
    row |= status().get(patch, {})
    row |= {"traceback": trace, "fault": SCENARIOS[name].fault}
    print(f"\n{TAG}{json.dumps(row)}", flush=True)


def _run(name: str) -> object:
    try:
        return SCENARIOS[name].run()
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        if package in ("torch", "fxtl_autopatch"):
            raise
        # Parts of torch need a package that torch does not bring, such as NumPy.
        raise Skip(f"it needs the package {package}") from None


def _run_here(name: str) -> None:
    faulthandler.dump_traceback_later(3 * TIMEOUT, exit=True)
    try:
        _say(name, "ok", str(_run(name) or "; ".join(remarks)))
    except Skip as reason:
        _say(name, "skip", str(reason))
    except BaseException as error:
        kind = "" if isinstance(error, Fault) else f"{type(error).__name__}: "
        text = str(error) or f"in {traceback.extract_tb(error.__traceback__)[-1].name}"
        _say(name, "fault", kind + " ".join(text.split()), traceback.format_exc())
    sys.stderr.flush()
    os._exit(0)  # a fault may have left threads at their gates


def _run_apart(name: str, options: list[str]) -> int:
    if sys.platform != "linux":
        command = [sys.executable, "-m", str(__package__), "--here", *options, name]
        return subprocess.run(command, check=False).returncode
    child = os.fork()  # saves importing torch again, which takes longer than most scenarios
    if not child:
        # Torch rebuilds its pool and its autograd engine at their first use, with no lock.
        torch.set_num_threads(1)
        torch.autograd._is_checkpoint_valid()
        _run_here(name)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _warm_up(*, runs_torch: bool) -> None:
    """Get the lazy imports done once, and not in every fork."""
    from .work import Net, X

    importlib.import_module("torch._inductor.compile_fx")
    try:
        assert_active()
    except PatchError:
        pass  # the scenarios will show what that costs
    if not runs_torch:
        return
    with torch.no_grad():  # autograd cannot be used on both sides of a fork
        torch.compile(Net(), backend="aot_eager")(X)
    torch.export.export(Net(), (X,), strict=False)
    torch._dynamo.reset()


def main(arguments: list[str]) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    extra = [argument for argument in arguments if argument.startswith("+")]
    for module in [
        *(f"{patch.package}.race" for patch in PATCHES.values()),
        *(name[1:] for name in extra),
    ]:
        importlib.import_module(module)
    if arguments[0].startswith("--device="):
        from . import on_device

        importlib.import_module(f"{__package__}.graphs_on_device")
        on_device.device_type = arguments[0].partition("=")[2]
        _run_here(arguments[-1])
    first = {scenario.patch: name for name, scenario in reversed(SCENARIOS.items())}
    names = [first.get(argument, argument) for argument in arguments]
    faulthandler.dump_traceback_later(10 * TIMEOUT, exit=True)
    _warm_up(runs_torch="--cold" not in arguments)
    faulthandler.cancel_dump_traceback_later()
    for name in filter(SCENARIOS.__contains__, names):
        if "--here" in arguments:
            _run_here(name)
        elif code := _run_apart(name, extra):
            _say(name, "fault", f"the process died with status {code}")


if __name__ == "__main__":
    main(sys.argv[1:])
