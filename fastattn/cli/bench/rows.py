"""Which contenders run at each point of a request."""

from dataclasses import dataclass, field

import torch

from fastattn.bench import figures
from fastattn.bench.contenders import KERNELS, OURS, STOCK, reason
from fastattn.bench.points import Point, PointRun
from fastattn.bench.runs import Row
from fastattn.cli.bench.flags import Request, spelled
from fastattn.cli.terminal import UsageError, working
from fastattn.testing.machine import Machine


def validate(point: Point) -> None:
    try:
        point.validate()
    except (ValueError, TypeError) as error:
        raise UsageError(f"{error} (at {spelled(point.sizes)})") from None
    except RuntimeError as error:
        if "overflow" not in str(error):
            raise
        raise UsageError(f"no tensor can be as large as {spelled(point.sizes)}") from None


@dataclass
class Rows:
    request: Request
    machine: Machine
    ceilings: dict[str, dict[str, float]] = field(default_factory=dict)  # by dtype
    checks: dict[str, Row] = field(default_factory=dict)

    def at(self, point: Point) -> list[Row]:
        work, dtype = point.problem("meta"), str(point.dtype).removeprefix("torch.")
        rows = [ours := self._row(OURS, point, point.sizes)]
        if ours["outcome"] != "skipped":
            hands_over = self.machine.on_gpu and "note" in ours
            names = [KERNELS] * hands_over + self.request.rivals
            rows += [self._row(name, point, ours["checked_sizes"]) for name in names]
        common: Row = {"sizes": point.sizes, "dtype": dtype, "pass": point.which}
        return [common | {"flops": work.flops, "bytes": work.bytes} | row for row in rows]

    def _row(self, name: str, point: Point, sizes: dict[str, int]) -> Row:
        skipped = {"contender": name, "outcome": "skipped"}
        if not self.machine.on_gpu and name not in (OURS, STOCK):
            return skipped | {"reason": "there is no GPU"}  # for its kernels, or to compile for
        try:
            with working(f"Checking and measuring {name}"):
                return PointRun(
                    point.workload(f"{point}", self.machine.device), name, self.machine,
                    self._ceilings(point.dtype), self.request.seed,
                    point=point, sizes=sizes, checks=self.checks,
                ).row()  # fmt: skip
        except torch.OutOfMemoryError as error:
            return skipped | {"reason": reason(error)}

    def _ceilings(self, dtype: torch.dtype) -> dict[str, float]:
        name = str(dtype).removeprefix("torch.")
        if self.machine.on_gpu and name not in self.ceilings:
            self.ceilings[name] = figures.ceilings(self.machine.device, dtype)
        return self.ceilings.get(name, {})
