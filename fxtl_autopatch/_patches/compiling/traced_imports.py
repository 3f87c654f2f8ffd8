"""An `import` statement in a compiled function, on a Dynamo that knows modules by exact type.

Other patches give some modules a subclass with properties. Importing one of those would break the
graph, and `torch.vmap`, for one, imports from `torch.compiler`.
"""

from ..._errors import NotNeeded
from ..._rewrite.edits import substitute
from ..._rewrite.target import Target

_IMPORT = "InstructionTranslatorBase.IMPORT_NAME"
_AS_ITS_BASE = "HERE or vars(type(value)).get('_fxtl_base') is types.ModuleType"


def apply(target: Target) -> None:
    if target.version >= (2, 12) and "istype" not in target.function(_IMPORT).__code__.co_names:
        raise NotNeeded("Dynamo takes a module of any class")
    target.edit(_IMPORT, substitute("istype(value, (types.ModuleType,))", by=_AS_ITS_BASE))
