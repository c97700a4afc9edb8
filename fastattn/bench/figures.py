"""A row's figures: its error, and its time as rates and as a share of what the GPU can do.

The fields are these:

    gpu_ms         The median of 10 to 200 calls between CUDA events, with `_p10` and `_p90`. The L2
                   cache is flushed before each, and the GPU waits until the host has queued the
                   call. So Python's time is left out, up to the call's first host sync.
    wall_ms        Calls back to back between two synchronisations, with no flush. This includes
                   Python, and is what an eager program sees.
    fresh_ms       For a step over batches of different shapes: the first half warm up, and this is
                   the median of the others' first steps. Its `_max` shows a trace or a compilation.
                   `gpu_ms` and `wall_ms` are then means over whole rounds.
    peak_mb        The most that one call allocates, results included. Weights, the optimizer's
                   state and the pools of CUDA graphs are left out.
    tflop_s        The matmuls' FLOPs over `gpu_ms`. Attention counts 14 x dim for each pair that
                   the masks leave, as FlashAttention does, and a layer counts 3 times its forward
                   pass. The models count real tokens alone.
    gb_s           The fewest bytes that the call must move, over `gpu_ms`.
    ceiling_share  The higher of `tflop_s` over a large matmul's and `gb_s` over a large copy's.
    error          With `allowed`: of the tensor that is nearest its limit.
"""

import math
import statistics
from collections.abc import Mapping
from typing import Any

import torch

from fastattn.bench import timing
from fastattn.bench.problem import Problem
from fastattn.testing.accuracy import Verdict
from fastattn.testing.tables import worst

CEILING_SIDE = 8192
FAILURES_SHOWN = 5


def verdict_figures(verdicts: list[Verdict]) -> dict[str, Any]:
    """The outcome of a check, and its tensor that is nearest the limit."""
    nearest = worst(verdicts)
    row: dict[str, Any] = {"outcome": "passed" if nearest.ok else "failed"}
    for field, value in (("error", nearest.error), ("allowed", nearest.allowed)):
        row[field] = value if math.isfinite(value) else None  # JSON has no NaN
    if failures := [str(verdict) for verdict in verdicts if not verdict.ok]:
        more = [f"and {len(failures) - FAILURES_SHOWN} more"] * (len(failures) > FAILURES_SHOWN)
        row["reason"] = "; ".join(failures[:FAILURES_SHOWN] + more)
    return row


def figures(
    measured: timing.Timing, problem: Problem, limits: Mapping[str, Any]
) -> dict[str, float]:
    low, high = torch.tensor(measured.gpu_samples).quantile(torch.tensor([0.1, 0.9])).tolist()
    seconds = {"wall_ms": measured.wall, "gpu_ms": measured.gpu}
    seconds |= {"gpu_ms_p10": low, "gpu_ms_p90": high}
    if fresh := measured.fresh_samples:
        seconds |= {"fresh_ms": statistics.median(fresh), "fresh_ms_max": max(fresh)}
    result = {name: 1000 * value for name, value in seconds.items()}
    result["peak_mb"] = measured.peak_bytes / 1e6
    if problem.flops:
        result["tflop_s"] = problem.flops / measured.gpu / 1e12
    if problem.bytes:
        result["gb_s"] = problem.bytes / measured.gpu / 1e9
    if (share := ceiling_share(result, limits)) is not None:
        result["ceiling_share"] = share
    return result


def ceilings(
    device: str, dtype: torch.dtype = torch.bfloat16, side: int | None = None
) -> dict[str, float]:
    """What this GPU makes of a large copy, reads and writes together, and of a large matmul."""
    side = side or CEILING_SIDE
    source = torch.randn(4 * side, side, device=device, dtype=dtype)
    target, square = torch.empty_like(source), source[:side]
    copy = timing.measure(lambda: target.copy_(source))
    matmul = timing.measure(lambda: square @ square.mT)
    return {
        "copy_gb_s": 2 * source.nbytes / copy.gpu / 1e9,
        "product_tflop_s": 2 * side**3 / matmul.gpu / 1e12,
    }


def ceiling_share(row: Mapping[str, Any], limits: Mapping[str, Any]) -> float | None:
    """A row's rate over the GPU's, in whichever of matmuls and copies it comes nearer to."""
    pairs = ("tflop_s", "product_tflop_s"), ("gb_s", "copy_gb_s")
    return max((row[rate] / limits[limit] for rate, limit in pairs if rate in row), default=None)
