"""What `fastattn check` runs: the cases of every entry in `fastattn.testing.operations`."""

from functools import cache

from fastattn.testing.operations import OPERATIONS
from fastattn.testing.operations.case import Case


@cache
def all_cases(device: str) -> dict[str, Case]:
    """By name, in the order to run them."""
    return {
        name: case
        for operation in OPERATIONS.values()
        if operation.cases is not None
        for name, case in operation.cases(device)
    }
