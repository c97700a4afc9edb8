"""The last step of a parameter's gradient: the sum of what each program found."""

import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.common.device import cdiv, launch, next_power_of_2
from fastattn.kernels.common.matrices import Matrix, load_tile


def sum_columns(partials: Tensor, left: Tensor | None, right: Tensor | None) -> None:
    """Finish two parameters' gradients in one launch, in a fixed order.

    Each row of `partials` holds one program's float32 sums: those for `left`, then for `right`.
    """
    row_count, width = partials.shape
    columns = min(max(next_power_of_2(width) // 128, 32), 1024)
    launch(
        column_sums,
        (cdiv(width, columns),),
        partials.device,
        partials,
        left,
        right,
        row_count,
        0 if left is None else left.numel(),
        width,
        ROWS=4096 // columns,
        COLUMNS=columns,
    )


@triton.jit(do_not_specialize=["row_count"])
def column_sums(
    partials: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    row_count: tl.tensor,
    left_width: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_row in range(0, row_count, ROWS):
        rows = first_row + tl.arange(0, ROWS)
        inside = (rows < row_count)[:, None] & (columns < width)[None, :]
        sums += load_tile(Matrix(partials, width, 1), rows, columns, inside)
    totals = tl.sum(sums, 0)
    if left is not None:
        tl.store(left + columns, totals, columns < left_width)
    if right is not None:
        tl.store(right + columns - left_width, totals, (columns >= left_width) & (columns < width))
