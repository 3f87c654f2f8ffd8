"""Models that are scripted side by side fail, and so do later ones.

The second thread finds a TorchScript type whose methods are half compiled. Now threads take turns
at `torch.jit.script`.
"""

from fxtl_autopatch._rewrite.common_steps import in_turns
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._state.locks import Lock

PATCH = Patch("models that are scripted side by side failing", needs=())

_SCRIPTING = Lock()
PATCH.step("torch.jit._script")(in_turns(_SCRIPTING, "script"))
PATCH.step("torch.jit._recursive")(in_turns(_SCRIPTING, "create_script_module"))
