"""A hook that acts only in the threads whose request has registered it."""

from collections.abc import Callable
from typing import Any


def only_for(home: Any, request: str, hook: Callable[..., Any], *args: Any) -> Any:
    """`home.requests` holds the text of this thread's requests, on which Dynamo can guard."""
    return hook(*args) if request in home.requests else None
