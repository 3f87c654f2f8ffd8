"""The imitated default dtype against torch's own list of operators."""

import sys

from helpers import ROOT, last_json, python, run


def test_every_operator_is_exact_under_an_imitated_dtype_or_names_the_cause():
    done = run(sys.executable, ROOT / "tests/whole/operators.py", "--samples=2")
    found = last_json(done)
    assert found["wrong"] == []
    assert len(found["affected"]) > 150, "too few operators were seen to depend on the default"
    assert {"ones", "sparse_csr_tensor", "nested_tensor", "Tensor", "div"} <= {*found["affected"]}
    # Many operators lack bfloat16. Beside any other real dtype, next to nothing is refused.
    assert {name for name, real in found["refused"] if real != "torch.bfloat16"} <= {
        "ldexp",
        "isin",
    }
    # A real bfloat16 default has no complex dtype to give these.
    assert {*found["accepted"]} <= {"tensor", "as_tensor", "asarray", "nested_tensor"}


def test_dynamo_can_be_imported_under_an_imitated_dtype():
    """It fills tables with torch's functions, and must not keep those of the imitation."""
    code = """
        import torch
        from fxtl_autopatch._patches.switches.default_dtype._imitating import imitate

        def made():
            named = torch.ones(1, dtype=torch.get_default_dtype())
            return named, torch.range(0, 1), torch.Tensor(1)

        for dtype in (torch.float64, None):
            imitate(dtype)
            print(*{x.dtype for x in torch.compile(made, backend="eager")()})
    """
    assert python(code).stdout.split() == ["torch.float64", "torch.float32"]
