"""Without this, an `import` in a compiled function would break the graph, on a Dynamo that knows
modules by their exact type.

Other patches give some modules a subclass with properties. Importing one of those would break the
graph, and `torch.vmap`, for one, imports from `torch.compiler`. Now Dynamo takes a module that the
package has given a subclass for a plain one.
"""

from fxtl_autopatch._errors import NotNeeded
from fxtl_autopatch._rewrite.edits import substitute
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target

PATCH = Patch("an import of a patched module breaking the graph", needs=(), needed_until=(2, 12))

_IMPORT = "InstructionTranslatorBase.IMPORT_NAME"
_AS_ITS_BASE = "HERE or vars(type(value)).get('_fxtl_base') is types.ModuleType"


@PATCH.step("torch._dynamo.symbolic_convert")
def apply(target: Target) -> None:
    if target.version >= (2, 12) and "istype" not in target.function(_IMPORT).__code__.co_names:
        raise NotNeeded("Dynamo takes a module of any class")
    target.edit(_IMPORT, substitute("istype(value, (types.ModuleType,))", by=_AS_ITS_BASE))
