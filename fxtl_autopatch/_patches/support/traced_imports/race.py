"""The race that `fxtl-autopatch check` runs for traced_imports."""

from typing import Any

import torch

from fxtl_autopatch._races.harness import expect, same, scenario
from fxtl_autopatch._races.work import X


@scenario("traced_imports")
def imports_in_a_compiled_function() -> None:
    def importing(x: Any) -> Any:
        from torch.compiler import is_compiling
        from torch.fx.traceback import has_preserved_node_meta  # noqa: F401

        return x + is_compiling()

    expect(
        same(torch.compile(importing, backend="eager", fullgraph=True)(X), X + 1), "it ran eagerly"
    )
