"""The race that `fxtl-autopatch check` runs for late_compiles."""

from fxtl_autopatch._races.bystanders import in_a_new_interpreter
from fxtl_autopatch._races.harness import scenario


@scenario("late_compiles", "after (interpreter )?shutdown")
def compile_after_the_main_thread_has_returned() -> None:
    in_a_new_interpreter(f"{__package__}.late")
