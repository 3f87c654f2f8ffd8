"""torch.onnx.is_in_onnx_export(), and the TorchScript exporter.

Models branch on the flag, so other threads silently take their ONNX-only paths. Now it is true for
the exporting thread alone. The TorchScript exporter keeps state in C++, so threads queue for it.
"""

from ..._errors import NotNeeded
from ..._rewrite.edits import substitute
from ..._rewrite.target import Target
from ..._state.locks import Lock
from ..rows import in_turns, per_thread

_lock = Lock()
flag = per_thread({"_is_onnx_exporting": (False, (2, 8))})
script_exporter = in_turns(_lock, "_export")
# It keeps the graph that it is building in globals, its own and onnxscript's.
dynamo_exporter = in_turns(Lock(), "_exported_program_to_onnx_program")


def old_script_exporter(target: Target) -> None:
    if target.source.mentions("torchscript_exporter"):
        raise NotNeeded("the exporter has moved to a package of its own")
    script_exporter(target)
    if target.source.mentions("def is_in_onnx_export"):
        question(target)


def package(target: Target) -> None:
    if target.version < (2, 8) and not target.source.mentions("def is_in_onnx_export"):
        raise NotNeeded("is_in_onnx_export is in torch.onnx.utils")
    question(target)


def question(target: Target) -> None:
    edit = substitute("GLOBALS.in_onnx_export", by="HERE and not _fxtl_elsewhere()")
    target.edit("is_in_onnx_export", edit, elsewhere=_lock.is_held_elsewhere)
