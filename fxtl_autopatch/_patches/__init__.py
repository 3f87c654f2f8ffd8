"""The patches: a folder for each, inside a folder for its area.

`_index.py` is generated from those folders. It says which modules each patch is for, so that the
patch's own code is imported only when one of them is.
"""

from ._index import AREAS as AREAS
from ._index import LIFETIMES as LIFETIMES
from ._index import NEEDED_UNTIL, OPT_IN, ROWS


class Listed:
    """A patch as the index has it. `_rewrite/patch.py` explains the fields."""

    def __init__(self, name: str, area: str, prevents: str, modules: str, needs: str) -> None:
        self.area, self.prevents = area, prevents
        self.modules, self.needs = modules.split(), needs.split()
        self.package = f"{__name__}.{area}.{name}"
        self.opt_in, self.needed_until = name in OPT_IN, NEEDED_UNTIL.get(name)


# In the order in which they are applied.
PATCHES = {row[0]: Listed(*row) for row in ROWS}
TARGETS: dict[str, list[str]] = {}  # for each module, the patches that have a step for it
for _name, _patch in PATCHES.items():
    for _module in _patch.modules:
        TARGETS.setdefault(_module, []).append(_name)
