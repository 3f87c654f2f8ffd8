"""Plain output that fits 80 columns."""

import textwrap

WIDTH = 79


def show(label: str, text: str, indent: int) -> None:
    """Print `label`, then `text` wrapped in a column that starts at `indent`."""
    first, rest = label.ljust(indent), " " * indent
    lines = textwrap.wrap(
        text, WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )
    print("\n".join(lines) or label.rstrip(), flush=True)
