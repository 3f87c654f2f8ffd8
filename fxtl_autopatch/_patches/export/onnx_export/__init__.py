"""Threads that serve a model take its ONNX-only branches while another exports, for
`torch.onnx.is_in_onnx_export()` is one flag.

Now the flag is true for the exporting thread alone. The TorchScript exporter keeps state in C++, so
threads queue for it.
"""

from fxtl_autopatch._errors import NotNeeded
from fxtl_autopatch._rewrite.common_steps import in_turns, per_thread
from fxtl_autopatch._rewrite.edits import substitute
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.locks import Lock

PATCH = Patch("other threads taking their ONNX-only branches")

_lock = Lock()
PATCH.step("torch.onnx._internal.exporter._flags", since=(2, 8))(
    per_thread({"_is_onnx_exporting": (False, (2, 8))})
)
script_exporter = in_turns(_lock, "_export")
PATCH.step("torch.onnx._internal.torchscript_exporter.utils", since=(2, 9))(script_exporter)
# The newer exporter keeps the graph that it is building in globals, its own and onnxscript's.
PATCH.step("torch.onnx._internal.exporter._core", since=(2, 6))(
    in_turns(Lock(), "_exported_program_to_onnx_program")
)


@PATCH.step("torch.onnx.utils")
def old_script_exporter(target: Target) -> None:
    if target.source.mentions("torchscript_exporter"):
        raise NotNeeded("the exporter has moved to a package of its own")
    script_exporter(target)
    if target.source.mentions("def is_in_onnx_export"):
        question(target)


@PATCH.step("torch.onnx")
def package(target: Target) -> None:
    if target.version < (2, 8) and not target.source.mentions("def is_in_onnx_export"):
        raise NotNeeded("is_in_onnx_export is in torch.onnx.utils")
    question(target)


def question(target: Target) -> None:
    edit = substitute("GLOBALS.in_onnx_export", by="HERE and not _fxtl_elsewhere()")
    target.edit("is_in_onnx_export", edit, elsewhere=_lock.is_held_elsewhere)
