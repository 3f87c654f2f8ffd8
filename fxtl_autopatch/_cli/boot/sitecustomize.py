"""Installs the hook in each Python process under `fxtl-autopatch run`.

Any interpreter that the program starts may load this file, however old, hence the plain syntax.
"""

import os
import sys


def _boot():  # type: () -> None
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if sys.version_info >= (3, 10):  # noqa: UP036
        # Only for this import: the folder may hold packages that the child must not see.
        sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(here))))
        try:
            import fxtl_autopatch
        finally:
            del sys.path[0]
        fxtl_autopatch.install()
    # Give way to the sitecustomize that this one hides, if there is one.
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


_boot()
