"""A Lightning trial's checkpoint holds another trial's weights, and their logs are mixed.

Each logger picks the next `version_N` that is not on disk, and each ModelCheckpoint the next free
file name, long before anything is written there. Now a folder or file name that another running
trial has picked counts as taken.
"""

import os
import weakref
from functools import partial

from fxtl_autopatch._patches.libraries._lightning import in_fabric, in_trainer
from fxtl_autopatch._rewrite.edits import substitute, wrap_body
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state import shared_changes
from fxtl_autopatch._state.company import runs_beside
from fxtl_autopatch._state.jobs import Job
from fxtl_autopatch._state.threads import current_job

PATCH = Patch("Lightning trials sharing a log folder or a checkpoint", needs=(), counts=True)

_picked: "weakref.WeakKeyDictionary[Job, set[str]]" = weakref.WeakKeyDictionary()


def _is_taken(*parts: object) -> bool:
    """If no other job has picked this path, it is now this one's."""
    path = os.path.abspath(os.path.join(*map(str, parts)))
    with shared_changes.lock:
        for job, paths in _picked.items():
            if path in paths and runs_beside(job):
                PATCH.prevented += 1
                return True
        _picked.setdefault(current_job(), set()).add(path)
        return False


def _free_version(root: object, name: object, version: int) -> int:
    while _is_taken(root, name, f"version_{version}"):
        version += 1
    return version


def _versions(logger: str, root: str, target: Target) -> None:
    edit = wrap_body("BODY", returning=f"_fxtl_free_version(self.{root}, self.name, HERE)")
    target.edit(f"{logger}._get_next_version", edit, free_version=_free_version)


PATCH.step(*in_fabric("loggers.csv_logs"))(partial(_versions, "CSVLogger", "_root_dir"))
PATCH.step(*in_fabric("loggers.tensorboard"))(partial(_versions, "TensorBoardLogger", "_root_dir"))
PATCH.step(*in_trainer("loggers.tensorboard"))(partial(_versions, "TensorBoardLogger", "save_dir"))


@PATCH.step(*in_trainer("callbacks.model_checkpoint"))
def checkpoints(target: Target) -> None:
    """Trials with no logger, or with one `dirpath`, save to one folder."""
    edit = substitute("self.file_exists(filepath)", by="HERE or _fxtl_is_taken(filepath)")
    for method in ("_get_metric_interpolated_filepath_name", "_save_last_checkpoint"):
        target.edit(f"ModelCheckpoint.{method}", edit, is_taken=_is_taken)
