"""The tools that judge the kernels can themselves fail."""

import pytest
import torch
import triton
import triton.language as tl

from fastattn.testing import count_work, dry_launch
from fastattn.testing.accuracy import assert_accurate, judge
from tests.helpers import randn


@triton.jit
def double(source, target, step, SIZE: tl.constexpr):
    offsets = tl.program_id(0) * step + tl.arange(0, SIZE)
    values = tl.load(source + offsets)
    tl.store(target + offsets, values + values)


def dry_double(grid):
    double[grid](torch.empty(16), torch.empty(16), 16, 16)


@pytest.mark.interpreter
@pytest.mark.portable
def test_the_interpreter_gets_bfloat16_right_and_counts():
    x, y = randn(32, dtype=torch.bfloat16, grad=False), torch.empty(32, dtype=torch.bfloat16)
    with count_work.count() as cost:
        double[(2,)](x, y, 16, 16)
        x[0].item()
    assert torch.equal(y, 2 * x)
    assert (cost.launches["triton:double"], cost.host_reads) == (1, 1)
    assert cost.other_bytes == x.nbytes + y.nbytes + 2


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_dropout_counts_as_the_one_launch_that_a_gpu_has(device):
    costs = []
    for dropout in (torch.dropout, lambda *arguments: torch.native_dropout(*arguments)[0]):
        x = torch.ones(64, 3, device=device, requires_grad=True)
        with count_work.observe() as cost:
            torch.autograd.grad(dropout(x, 0.1, True), x, x.detach())
        costs.append(cost)
    assert costs[0] == costs[1] and costs[0].saved_bytes == x.numel()


def test_grouped_heads_count_as_the_queries_do():
    query, key = (torch.empty(2, heads, 8, 16, device="meta").half() for heads in (4, 2))
    with count_work.observe() as cost:
        torch.ops.aten._scaled_dot_product_flash_attention(query, key, key)
    assert cost.matmul_flops == 4 * query.numel() * 8


def test_other_random_masks_count_as_they_are():
    x = torch.ones(4)
    with count_work.observe() as cost:
        x * x.new_empty(4).bernoulli_(0.9).div_(0.9)
        x * torch.empty_like(x).bernoulli_(0.9)
    assert cost.launches == {"bernoulli_": 2, "div_": 1, "mul": 2}


@pytest.mark.interpreter
@pytest.mark.parametrize(("step", "message"), [(17, "outside every tensor"), (15, "same address")])
def test_the_interpreter_catches_overruns_and_races(step, message):
    with pytest.raises(Exception, match=message):
        double[(2,)](torch.ones(32), torch.ones(32), step, 16)


@pytest.mark.dry
def test_a_dry_launch_compiles_and_holds_to_the_grid_limits():
    (kernel,) = dry_launch.compiled(90, dry_double, (1,))
    assert kernel.count("STG") == 1
    with pytest.raises(RuntimeError, match="exceeds"):
        dry_launch.compiled(90, dry_double, (1, 65536))


def test_the_rule_catches_a_gradient_that_is_slightly_wrong():
    def wrong(x):
        return x.sin() + 0.01 * (x - x.detach())

    with pytest.raises(AssertionError, match=r"^x gradient"):
        assert_accurate(wrong, lambda x: x.sin(), {"x": randn(100, dtype=torch.float16)})


def test_the_rule_on_zeros_nans_and_dtypes():
    zeros = torch.zeros(4)
    assert judge("", zeros + 1e-6, zeros, zeros.double()).ok
    for result in (zeros + 1e-4, zeros + torch.nan, zeros.half(), zeros[:1]):
        assert not judge("", result, zeros, zeros.double()).ok


def test_an_input_that_no_output_depends_on_has_a_gradient_of_zero():
    inputs = {"x": randn(3, grad=False), "unused": randn(3)}
    assert_accurate(lambda x, unused: x * 2, lambda x, unused: x + x, inputs)
    with pytest.raises(AssertionError, match="unused gradient"):
        assert_accurate(lambda x, unused: x + unused.detach(), lambda x, unused: x + unused, inputs)
