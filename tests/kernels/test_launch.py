"""A repeated launch skips Triton's search for its compiled kernel, and must find the same one."""

from unittest import mock

import pytest
import torch
import triton

from fastattn.kernels.common.column_sums import sum_columns
from fastattn.testing import dry_launch

pytestmark = [pytest.mark.dry, pytest.mark.portable]


def variants_twice():
    room = torch.empty(256)
    variants = [
        (room[:96].view(3, 32), room[96:128]),
        (room[:96].view(3, 32), room[97:129]),  # misaligned
        (room[:96].view(3, 32), room.half()[:32]),
        (room[:93].view(3, 31), room[96:127]),
    ]
    for partials, total in variants:
        sum_columns(partials, total, None)
    with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError("searched")):
        for partials, total in variants:
            sum_columns(partials.clone(), total, None)


def test_each_variant_is_remembered_apart():
    assert [kernel.launches for kernel in dry_launch.compiled(90, variants_twice)] == [2] * 4
