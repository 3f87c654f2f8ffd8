"""torch.onnx.is_in_onnx_export(), and the TorchScript exporter.

Models branch on the flag, so other threads silently take their ONNX-only paths. Now it is true for
the exporting thread alone. The TorchScript exporter keeps state in C++, so threads queue for it.
"""

import threading

from ..._errors import NotNeeded
from ..._rewrite.edits import substitute, within
from ..._rewrite.target import Target
from ..._state.slots import Slot
from ..._torch.compile_locks import Queue

_queue = Queue()


def flag(target: Target) -> None:
    target.isolate({"_is_onnx_exporting": Slot(False)})


def script_exporter(target: Target) -> None:
    target.edit("_export", within("_fxtl_turn()"), turn=_queue.turn)
    target.count(_queue)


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


def _exporting_elsewhere() -> bool:
    return _queue.holder not in (None, threading.get_native_id())


def question(target: Target) -> None:
    edit = substitute("GLOBALS.in_onnx_export", by="HERE and not _fxtl_elsewhere()")
    target.edit("is_in_onnx_export", edit, elsewhere=_exporting_elsewhere)
