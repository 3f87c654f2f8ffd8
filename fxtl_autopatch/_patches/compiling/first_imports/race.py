"""The race that `fxtl-autopatch check` runs for first_imports."""

from fxtl_autopatch._races.bystanders import in_a_new_interpreter
from fxtl_autopatch._races.harness import scenario


@scenario("first_imports", "partially initialized|deadlock detected")
def two_threads_import_the_compiler() -> None:
    in_a_new_interpreter(f"{__package__}.cold")
