"""A race that cannot be cured would give a wrong result and say nothing. A patch that sees one
happen records it here, which warns the user once for each kind and keeps it for `report()`.
"""

from typing import Any

from .._errors import RaceWarning, warn

mode = "warn"  # or "raise", or "off": the runtime sets it from FXTL_RACES
seen: dict[str, dict[str, Any]] = {}  # the first of each kind, and how many there have been


def record(kind: str, threads: list[str], where: str, consequence: str, cure: str) -> None:
    facts = {"threads": threads, "where": where, "consequence": consequence, "cure": cure}
    new: dict[str, Any] = {"kind": kind, "count": 0, **facts}
    first = seen.setdefault(kind, new)
    first["count"] += 1
    message = f"{kind} at {where} (threads: {', '.join(threads)}). {consequence} {cure}"
    if mode == "raise":
        raise RaceWarning(f"fxtl_autopatch: {message}")
    if mode == "warn" and first is new:
        warn(message, RaceWarning)
