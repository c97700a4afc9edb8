"""The runner on kernels whose answers are known, and on faults planted in their PTX."""

import re
from collections.abc import Callable

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.compiled.ptx_runner import Fault, emulated

Edit = Callable[[str], str]
ARCHS = pytest.mark.parametrize("arch", [80, 90])


@triton.jit
def add(x, y, out, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < size) + tl.load(y + at, at < size), at < size)


@triton.jit
def softmax(x, out, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + columns
    row = tl.load(x + at, columns < width, other=-float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + at, weights / tl.sum(weights), columns < width)


@triton.jit
def functions(x, out, BLOCK: tl.constexpr):
    """The library's erf and log branch lane by lane, and Philox needs every bit to be right."""
    at = tl.arange(0, BLOCK)
    value = tl.load(x + at)
    tl.store(out + at, tl.erf(value))
    tl.store(out + BLOCK + at, tl.log(tl.abs(value)))
    tl.store(out + 2 * BLOCK + at, (value * 100).to(tl.int32) // 7 % 5)
    tl.store(out + 3 * BLOCK + at, tl.cumsum(value))
    tl.store(out + 4 * BLOCK + at, tl.randint(0, at * 0).to(tl.uint32) == 0x6627E8D5)


@triton.jit
def reverse_in_place(x, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + BLOCK - 1 - at))


@triton.jit
def matmul(a, b, out, depth, a_strides, b_strides, DEPTH: tl.constexpr, PRECISION: tl.constexpr):
    rows, columns = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 64)
    total = tl.zeros((128, 64), tl.float32)
    for done in range(0, depth, DEPTH):
        steps = done + tl.arange(0, DEPTH)
        left = tl.load(a + rows[:, None] * a_strides[0] + steps[None, :] * a_strides[1])
        right = tl.load(b + steps[:, None] * b_strides[0] + columns[None, :] * b_strides[1])
        total = tl.dot(left, right, total, input_precision=PRECISION)
    tl.store(out + rows[:, None] * 64 + columns[None, :], total)


@triton.jit
def two_products(a, b, c, out):
    """The second matmul takes its left operand from registers, and its right one from a store."""
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    first = tl.dot(tl.load(a + at), tl.load(b + at)).to(tl.float16)
    tl.store(out + at, tl.dot(first, tl.load(c + at)))


@triton.jit
def tma_matmul(a, b, out, depth):
    DEPTH: tl.constexpr = a.block_shape[1]
    first_row = tl.program_id(0) * 128
    total = tl.zeros((128, 64), tl.float32)
    for done in range(0, depth, DEPTH):
        total = tl.dot(a.load([first_row, done]), b.load([done, 0]), total)
    tl.store(out + (first_row + tl.arange(0, 128))[:, None] * 64 + tl.arange(0, 64)[None, :], total)


def whole_numbers(*shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
    """Small enough for their products' sums to be exact, in any order and any format."""
    return torch.randint(-4, 5, shape).to(dtype)


def run_matmul(a: Tensor, b: Tensor, depth: int = 32, precision: str = "tf32") -> Tensor:
    out = torch.full((256, 64), torch.nan)
    strides = a.stride(), b.stride()
    matmul[(2,)](a, b, out, a.shape[1], *strides, depth, precision, num_warps=8, num_stages=3)
    return out


def check_matmul() -> None:
    a, b = whole_numbers(256, 256), whole_numbers(256, 64)
    assert torch.equal(run_matmul(a, b), a.float() @ b.float())


def check_two_products() -> None:
    a, b, c, out = *whole_numbers(3, 64, 64), torch.empty(64, 64)
    two_products[(1,)](a, b, c, out)
    assert torch.equal(out, a.float() @ b.float() @ c.float())


def check_tma_matmul(depth: int = 32) -> None:
    a, b, out = whole_numbers(200, 328), whole_numbers(328, 56), torch.empty(256, 64)
    factors = map(TensorDescriptor.from_tensor, (a, b), ([128, depth], [depth, 64]))
    tma_matmul[(2,)](*factors, out, 328, num_warps=8, num_stages=3)
    assert torch.equal(out, torch.nn.functional.pad(a.float() @ b.float(), (0, 8, 0, 56)))


def check_softmax() -> None:
    x, out = torch.randn(3, 1000) * 5, torch.empty(3, 1000)
    softmax[(3,)](x, out, 1000, 1024)
    torch.testing.assert_close(out, x.softmax(-1), rtol=1e-5, atol=0)


def check_add(dtype: torch.dtype = torch.float32, size: int = 4000) -> None:
    x, y, out = (torch.randn(4000).to(dtype) for _ in range(3))
    add[(4,)](x, y, out, size, 1024)
    assert torch.equal(out, x + y)


@ARCHS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_add(arch: int, dtype: torch.dtype) -> None:
    with emulated(arch) as launches:
        check_add(dtype)
    assert launches[0].bytes_loaded == 2 * launches[0].bytes_stored == 8000 * dtype.itemsize


@ARCHS
def test_softmax(arch: int) -> None:
    with emulated(arch):
        check_softmax()


def test_functions() -> None:
    x, out = torch.randn(256) * 2, torch.empty(5, 256)
    with emulated(80):
        functions[(1,)](x, out, 256)
    digits = (x * 100).int().div(7, rounding_mode="trunc").fmod(5)
    expected = torch.stack([x.erf(), x.abs().log(), digits, x.cumsum(0), torch.ones(256)])
    torch.testing.assert_close(out, expected)


@ARCHS
@pytest.mark.parametrize(
    ("dtype", "depth", "transposed"),
    [
        *((torch.float16, depth, "") for depth in (16, 32, 64)),  # each width of swizzle
        *((torch.bfloat16, 32, transposed) for transposed in ("a", "b", "ab")),
        *((torch.float32, 32, transposed) for transposed in ("", "b")),
    ],
)
def test_pipelined_matmul(arch: int, dtype: torch.dtype, depth: int, transposed: str) -> None:
    a, b = whole_numbers(256, 320, dtype=dtype), whole_numbers(320, 64, dtype=dtype)
    a = a.T.contiguous().T if "a" in transposed else a
    b = b.T.contiguous().T if "b" in transposed else b
    with emulated(arch) as launches:
        assert torch.equal(run_matmul(a, b, depth), a.float() @ b.float())
    assert launches[0].tensor_flops == 2 * 256 * 320 * 64
    used = " ".join(launches[0].opcodes)
    assert "cp.async" in used and ("wgmma" if arch == 90 else "mma.sync") in used


@ARCHS
@pytest.mark.parametrize(("precision", "kept"), [("tf32", 1.0), ("ieee", 1 + 3 * 2**-12)])
def test_tf32_cuts_its_factors(arch: int, precision: str, kept: float) -> None:
    a = torch.full((256, 64), 1 + 3 * 2**-12)
    with emulated(arch):
        assert (run_matmul(a, torch.eye(64), 16, precision) == kept).all()


@ARCHS
def test_two_products(arch: int) -> None:
    with emulated(arch):
        check_two_products()


@pytest.mark.parametrize(("arch", "depth"), [(80, 32), (90, 16), (90, 32), (90, 64)])
def test_descriptors_fill_what_overhangs(arch: int, depth: int) -> None:
    with emulated(arch) as launches:
        check_tma_matmul(depth)
    assert ("cp.async.bulk.tensor" in " ".join(launches[0].opcodes)) == (arch == 90)


def replacing(pattern: str, replacement: str = "") -> Edit:
    def edit(ptx: str) -> str:
        edited, count = re.subn(pattern, replacement, ptx)
        assert count, f"the PTX has no {pattern}"
        return edited

    return edit


NO_BARRIERS = replacing(r"bar\.sync\s+0;")
LATE_COPIES = replacing(r"(cp\.async\.wait_group)\s+[1-9];", r"\1 5;")


@pytest.mark.parametrize(
    ("arch", "check", "edit", "report"),
    [
        (80, check_softmax, NO_BARRIERS, "no barrier"),
        (80, check_matmul, NO_BARRIERS, "no barrier"),
        (90, check_matmul, NO_BARRIERS, "no barrier"),
        (80, check_matmul, LATE_COPIES, "before a copy to it is waited for"),
        (90, check_matmul, LATE_COPIES, "before a copy to it is waited for"),
        (90, check_matmul, replacing(r"(wgmma\.wait_group\S+) 1;", r"\1 4;"), "changed before"),
        (90, check_two_products, replacing(r"wgmma\.wait_group.*;"), "result is read before"),
        (90, check_two_products, replacing(r"fence\.proxy.*;"), "no proxy fence"),
        (90, check_tma_matmul, replacing(r"mbarrier\.try_wait.*\n.*;"), "before a copy|arrivals"),
        (90, check_tma_matmul, replacing(r"(expect_tx.*), (\d+);", r"\1, 1\2;"), "deadlock"),
        (80, check_add, replacing(r"(ld\.global.*)\+ 0 ", r"\1+ 4 "), "misaligned global"),
        (80, check_softmax, replacing(r"global_smem;", "64;"), "shared access out of bounds"),
        (80, check_add, replacing(r"add\.f32", "sin.approx.f32"), "unknown instruction"),
        (80, check_add, replacing(r"add\.f32", "add.new.f32"), "unknown modifier"),
    ],
)
def test_planted_fault(arch: int, check: Callable[[], None], edit: Edit, report: str) -> None:
    with emulated(arch, edit=edit), pytest.raises(Fault, match=report):
        check()


@pytest.mark.parametrize("edit", [NO_BARRIERS, LATE_COPIES])
def test_a_race_also_spoils_the_values(edit: Edit) -> None:
    with emulated(80, edit=edit, raise_hazards=False), pytest.raises(AssertionError, match="equal"):
        check_matmul()


def test_lanes_that_branch_apart_meet_again() -> None:
    """Odd lanes take a detour that lies after the end of the kernel."""
    detour = """{ .reg .pred odd; .reg .b32 bit; and.b32 bit, %tid.x, 1; setp.ne.b32 odd, bit, 0;
        @odd bra AWAY; } BACK: """

    def edit(ptx: str) -> str:
        return ptx.replace("shfl.", detour + "shfl.", 1).replace("ret;", "ret; AWAY: bra BACK;")

    with emulated(80, edit=edit) as launches:
        check_softmax()
    assert launches[0].opcodes["bra"] == 2 * 3 * 4  # two for each warp


def test_access_past_a_tensor() -> None:
    with emulated(80), pytest.raises(Fault, match="out of bounds: 16 bytes at byte 16000"):
        check_add(size=4016)


def test_race_in_global_memory() -> None:
    with emulated(80), pytest.raises(Fault, match="another warp loads"):
        reverse_in_place[(1,)](torch.randn(128), 128)


def test_tensor_map_that_cuda_would_refuse() -> None:
    a, b = whole_numbers(128, 64), whole_numbers(64, 64)
    left, right = map(TensorDescriptor.from_tensor, (a, b), ([128, 32], [32, 64]))
    left.strides = [60, 1]
    with emulated(90), pytest.raises(Fault, match="multiple of 16 bytes"):
        tma_matmul[(1,)](left, right, torch.empty(128, 64), 64, num_warps=8, num_stages=3)


@triton.jit
def short_inner_products(a, b, out):
    """Each of four lanes ends with the sum, rounded in its own way, and two warps hold each row."""
    at = tl.arange(0, 32)[:, None] * 4 + tl.arange(0, 4)[None, :]
    tl.store(out + tl.arange(0, 32), tl.sum(tl.load(a + 2 * at) * tl.load(b + 2 * at), 1))


def test_lanes_that_store_to_one_address_are_no_race() -> None:
    a, b, out = *torch.randn(2, 32, 8), torch.empty(32)
    with emulated(80):
        short_inner_products[(1,)](a, b, out, num_warps=8)
    torch.testing.assert_close(out, (a * b)[:, ::2].sum(1))
