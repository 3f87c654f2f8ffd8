"""Turns the results of the races on each torch into docs/versions.md."""

from typing import Any

_HEAD = """\
# Patches by torch version

`python3 .ci/matrix.py` writes this page from the races of `fxtl-autopatch check`, on Linux CPUs.

| Mark | Meaning |
|---|---|
| needed | That stock PyTorch has the fault, and the package cures it. |
| on | It mends a fault that the other patches would bring in. |
| - | Not needed: this torch or Python lacks the fault, or the feature. |
| not run | The race needs something that this environment lacks. |

"""


def _cell(state: str, stock: str, patched: str) -> str:
    if patched == "skip" and state != "not_needed":
        return "not run"
    if patched == "fault" or state not in ("applied", "not_needed"):
        return "**FAILS**"
    if state == "not_needed":
        return "-"
    return "needed" if stock == "fault" else "on"


def render(columns: list[dict[str, Any]]) -> str:
    rows = [
        ["torch", *(column["torch"].partition("+")[0] for column in columns)],
        ["---"] * (len(columns) + 1),
        ["*Python*", *(column["python"].rpartition(".")[0] for column in columns)],
    ]
    alike: dict[tuple[str, ...], list[str]] = {}
    for patch in columns[0]["patches"]:
        cells = tuple(_cell(*column["patches"][patch]) for column in columns)
        alike.setdefault(cells, []).append(f"`{patch}`")
    rows += [[", ".join(patches), *cells] for cells, patches in alike.items()]
    return _HEAD + "".join(f"| {' | '.join(row)} |\n" for row in rows)
