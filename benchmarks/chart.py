"""Draws the comparison of strategies as SVG."""

from typing import NamedTuple

_ROW, _TOP, _CLEAN, _SPEED, _WIDTH = 28, 66, 250, 480, 780
_GREEN, _RED, _GREY = "#1a7f37", "#cf222e", "#afb8c1"


class Bar(NamedTuple):
    name: str
    runs: int
    clean: int
    crashed: int
    wrong: int
    eager: int
    speed: float | None  # against a lock around every step, in the runs that finished

    @property
    def speed_text(self) -> str:
        return "never finished" if self.speed is None else f"{self.speed:.2f}"


def _text(x: float, y: float, text: str, extra: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{extra}>{text}</text>'


def _box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y - 13:.0f}" width="{width:.0f}" height="17" fill="{colour}"/>'


def svg(title: str, bars: list[Bar]) -> str:
    height, bold = _TOP + _ROW * len(bars) + 6, ' font-weight="bold"'
    scale = 230 / max(bar.speed or 0 for bar in bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}"'
        ' font-family="sans-serif" font-size="13">',
        f'<rect width="{_WIDTH}" height="{height}" fill="white"/>',
        _text(10, 22, title, bold),
        _text(_CLEAN, 50, "Clean runs"),
        _text(_SPEED, 50, "Steps a second (every-step lock = 1)"),
    ]
    for number, bar in enumerate(bars):
        y, step = _TOP + 12 + _ROW * number, 140 / bar.runs
        parts.append(_text(10, y, bar.name, bold if bar is bars[-1] else ""))
        for run in range(bar.runs):
            parts.append(
                _box(_CLEAN + run * step, y, step - 3, _GREEN if run < bar.clean else _RED)
            )
        parts.append(_text(_CLEAN + 146, y, f"{bar.clean} of {bar.runs}"))
        length = (bar.speed or 0) * scale
        parts.append(_box(_SPEED, y, length, _GREEN if bar.clean == bar.runs else _GREY))
        parts.append(_text(_SPEED + length + 6 * bool(length), y, bar.speed_text))
    return "\n".join([*parts, "</svg>", ""])
