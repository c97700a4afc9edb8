"""The half-precision and TF32 cases of `fastattn check`, at the sizes that a GPU gets."""

import pytest

from fastattn.cli.cases import all_cases

# Between them these launch every kernel, with dropout and masks.
CORE = {
    "attention bf16 d64 648x648 padding dropout": {"forward", "grad_query", "grad_key_value"},
    "attention bf16 d64 55x55 padding dropout": {"grad_short"},
    "attention bf16 d256 13x25 padding dropout": {"grad_short"},
    "attention bf16 d64 55x55 bias weights dropout": {"cells", "weights", "grad_bias"},
}
CASES = {
    name: case for name, case in all_cases("cpu").items() if "fp32" not in name or "tf32" in name
}


@pytest.mark.parametrize("name", CASES)
def test_case(kernels, name):
    verdicts = CASES[name]("cpu", 0)
    assert verdicts and not [str(verdict) for verdict in verdicts if not verdict.ok]
    print(sorted(set(kernels)))
