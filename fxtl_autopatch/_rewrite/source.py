"""The package holds no copy of torch's code, so each edit starts from the installed source. This
loads a module's text and finds its functions when they are first asked for, and says what is there
if an edit does not fit.
"""

import gc
import io
import sys
from contextlib import ContextDecorator
from functools import cached_property
from importlib.util import decode_source
from itertools import pairwise
from operator import itemgetter
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from .._errors import Unfamiliar
from .functions import all_functions, nested_code, reachable_functions

_LINE = itemgetter(2)
_IN_NAMES = frozenset("_0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ")


def last_line(code: CodeType) -> int:
    lines = (filter(None, map(_LINE, inner.co_lines())) for inner in nested_code(code))
    return int(max(map(max, lines)))


def defining_module(name: str) -> ModuleType | None:
    """torch.backends and its kin put an object with properties in their place in sys.modules."""
    module = sys.modules.get(name)
    is_stand_in = any(kind.__name__ == "PropModule" for kind in type(module).__mro__)
    return vars(module)["m"] if is_stand_in else module


class Source:
    def __init__(self, module: ModuleType, *, late: bool = False) -> None:
        self.module = module
        # A module that was not imported just now may have been used, and its file edited, since.
        self.late = late
        self._mentions: dict[str, list[int]] = {}
        # Each function's tree after its latest edits, for a further edit to go on from.
        self.trees: dict[FunctionType, Any] = {}

    def release(self) -> None:
        self._mentions.clear()
        self.trees.clear()
        for cached in ("text", "lines", "functions"):
            vars(self).pop(cached, None)

    @cached_property
    def text(self) -> str:
        # Not through linecache, which would keep it for good.
        file = getattr(self.module, "__file__", None) or ""
        try:
            if file.endswith(".py"):
                with io.open_code(file) as stream:  # `open` may be mocked
                    return decode_source(stream.read())
        except OSError:
            pass  # in a zip file, perhaps
        try:
            text: str | None = self.module.__loader__.get_source(self.module.__name__)  # type: ignore[union-attr]
        except (AttributeError, ImportError, OSError):
            text = None
        if not text:
            raise Unfamiliar("its source file is missing")
        return text

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def functions(self) -> list[FunctionType]:
        reachable = reachable_functions(self.module)
        return list({*reachable, *all_functions(self.module)}) if self.late else reachable

    def mentions(self, word: str) -> list[int]:
        """The numbers of the lines on which `word` stands as a name."""
        if word not in self._mentions:
            numbers = self._mentions[word] = []
            pieces, number = self.text.split(word), 1
            for before, after in pairwise(pieces):
                number += before.count("\n")
                if _IN_NAMES.isdisjoint(before[-1:] + after[:1]):
                    numbers.append(number)
        return self._mentions[word]

    def nearest(self, expected: str, span: range | None = None) -> str:
        """Says what was expected, beside the line that is most like it."""
        from difflib import SequenceMatcher

        def likeness(number: int) -> float:
            line = self.lines[number - 1].strip()
            blocks = SequenceMatcher(None, expected, line).get_matching_blocks()
            return sum(block.size**2 for block in blocks) - len(line) / 100

        number = max(span or range(1, len(self.lines) + 1), key=likeness)
        return f"expected `{expected}`, but line {number} has `{self.lines[number - 1].strip()}`"

    def naming(self, names: set[str], *, exactly: bool = True) -> list[FunctionType]:
        """The functions that use one of these names. To miss none may take a walk of the heap."""
        found = [f for f in self.functions if _names_any(f.__code__, names)]
        if exactly and not self._accounts_for(found, names):
            on_heap = all_functions(self.module)
            if not set(self.functions) <= set(on_heap):
                raise Unfamiliar("gc.freeze() hides its functions; call install() before that")
            found = [f for f in on_heap if _names_any(f.__code__, names)]
        return found

    def _accounts_for(self, functions: list[FunctionType], names: set[str]) -> bool:
        """Whether no indented line outside `functions` could be using one of `names`."""
        spans = [(f.__code__.co_firstlineno, last_line(f.__code__)) for f in functions]
        return all(
            any(first <= number <= last for first, last in spans) or self._is_inert(number)
            for name in names
            for number in self.mentions(name)
        )

    def _is_inert(self, number: int) -> bool:
        line = self.lines[number - 1]
        at_top_level = not line[0].isspace() and not line.startswith("def") and "lambda" not in line
        return at_top_level or line.lstrip().startswith(("#", "global "))

    def check_idle(self, functions: list[FunctionType]) -> None:
        """A call that has begun keeps its old code, which would go on using the plain global."""
        if not self.late or not functions:
            return
        codes = [code for function in functions for code in nested_code(function.__code__)]
        for code in _code_of_generators() + _code_on_this_stack():
            if any(code is ours for ours in codes):
                raise Unfamiliar(f"{code.co_name}() is running; call install() earlier")


def _code_of_generators() -> list[CodeType]:
    # A context manager that is used as a decorator keeps a generator that it never starts.
    objects, decorated = gc.get_objects(), ContextDecorator()(len).__code__
    unused = {
        id(getattr(cell.cell_contents, "gen", None))
        for function in objects
        if type(function) is FunctionType and function.__code__ is decorated
        for cell in function.__closure__ or ()
    }
    generators = [g for g in objects if type(g) is GeneratorType and id(g) not in unused]
    return [generator.gi_code for generator in generators if generator.gi_frame]


def _code_on_this_stack() -> list[CodeType]:
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        found.append(frame.f_code)
        frame = frame.f_back
    return found


def _names_any(code: CodeType, names: set[str]) -> bool:
    if not names.isdisjoint(code.co_names):
        return True
    return CodeType in map(type, code.co_consts) and any(
        _names_any(inner, names) for inner in code.co_consts if type(inner) is CodeType
    )
