"""What the compiler makes of the low-rank kernels, on GPUs that need not be there."""

import pytest
import torch

from fastattn.functional.low_rank import Term, add_low_rank
from fastattn.testing import dry_launch

pytestmark = [pytest.mark.dry, pytest.mark.slow]


def passes(rank, count, dtype, lengths=(20,)):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, requires_grad=True)

    factors = [(empty(rank, 256, dtype=dtype), empty(256, rank, dtype=dtype)) for _ in range(count)]
    terms = [Term(a, b, 2.0, 0.1, 256 * index) for index, (a, b) in enumerate(factors)]
    for length in lengths:
        output = add_low_rank(empty(length, 256 * count), empty(length, 256), terms)
        output.backward(torch.empty_like(output))


@pytest.mark.parametrize(
    ("arch", "rank", "count", "dtype"),
    [(90, 16, 3, torch.bfloat16), (80, 8, 1, torch.float32), (86, 256, 1, torch.bfloat16)],
)
def test_six_kernels_serve_all_lengths_and_move_vectors_without_spills(arch, rank, count, dtype):
    kernels = dry_launch.compiled(arch, passes, rank, count, dtype, (1, 16, 17, 4096))
    ours = [kernel for kernel in kernels if kernel.name.startswith("low_rank")]
    assert len(ours) == 6
    for kernel in ours:
        assert kernel.stack == 0, kernel.name
        assert not any(map(kernel.count, ("LDG.E.U16", "STG.E.U16", "ATOM"))), kernel.name
