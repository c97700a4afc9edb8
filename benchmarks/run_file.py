"""A run's results file, which is rewritten before and after each benchmark.

    python -m benchmarks.run_file RESULTS.json --check LOG

records what `fastattn check` wrote to LOG, which `on_gpu` does by itself. One failed case marks all
of our rows. The file also names the GPU, the versions, the commit and any tuned settings.
"""

import argparse
import json
import re
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from benchmarks import summary
from benchmarks.summary import KERNELS, OURS
from fastattn.files import write_whole

UNFINISHED = "unfinished"  # the outcome of a row from its start to its end
NOT_RUN = "not run"  # the outcome of `fastattn check`, until one is recorded


def today() -> str:
    return datetime.now(timezone.utc).date().isoformat()


def write_json(path: Path, content: dict) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, f"{json.dumps(content, indent=1)}\n".encode())


class RunFile:
    def __init__(self, path: Path, run: dict | None = None) -> None:
        self.path, self.run = path, run or json.loads(path.read_text())
        # The latest row to be written comes last.
        self.rows = {(row["workload"], row["contender"]): row for row in self.run["rows"]}

    @classmethod
    def new(cls, path: Path, machine: dict, workloads: Iterable[Any], **more: object) -> "RunFile":
        """The workloads are listed now, so that a run that is cut off still shows every target."""
        plans = {
            each.name: {"subject": each.subject, "targets": each.targets} for each in workloads
        }
        results = cls(path, {"machine": machine, **more, "workloads": plans, "rows": []})
        results.save()
        return results

    def is_done(self, workload: str, contender: str) -> bool:
        return self.rows.get((workload, contender), {}).get("outcome", UNFINISHED) != UNFINISHED

    def starts(self, workload: str, contender: str) -> int:
        """How often a row has started without ending."""
        return self.rows.get((workload, contender), {}).get("starts", 0)

    def start(self, workload: str, contender: str) -> None:
        """Write the row ahead, since a process that dies can't say where it was."""
        starts = self.starts(workload, contender) + 1
        reason = f"cut off on try {starts}"
        self.put(workload, contender, outcome=UNFINISHED, reason=reason, starts=starts)

    def put(self, workload: str, contender: str, **fields: object) -> None:
        row = {"workload": workload, "contender": contender, **fields}
        if contender in (OURS, KERNELS):
            row["check"] = self.run.get("check", {}).get("outcome", NOT_RUN)
        self.rows.pop((workload, contender), None)
        self.rows[workload, contender] = row
        self.save()

    def record_check(self, log: str) -> None:
        """One wrong case marks all of our rows, as the kernels share their helpers."""
        passed = len(re.findall(r"^ok  ", log, re.MULTILINE))
        failed = re.findall(r"^FAIL +(.*?) *$", log, re.MULTILINE)
        ended = re.search(r"^\d+ of \d+ cases passed\.$", log, re.MULTILINE)
        outcome = "failed" if failed else "passed" if ended else UNFINISHED
        self.run["check"] = {"outcome": outcome, "passed": passed, "failed": failed}
        for (_, contender), row in self.rows.items():
            if contender in (OURS, KERNELS):
                row["check"] = outcome
        self.save()

    def save(self) -> None:
        self.run.pop("rows")  # they are the longest part, so they go last
        self.run["rows"] = list(self.rows.values())
        write_json(self.path, self.run)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Adds the outcome of the check to a run.")
    parser.add_argument("results", type=Path, help="written by pytest benchmarks --results=FILE")
    parser.add_argument(
        "--check", type=Path, metavar="LOG", required=True, help="the output of fastattn check"
    )
    options = parser.parse_args(arguments)
    results = RunFile(options.results, summary.read(parser, options.results))
    try:
        log = options.check.read_text(errors="replace")
    except OSError as error:
        parser.error(f"can't read {options.check}: {error.strerror}")
    results.record_check(log)


if __name__ == "__main__":
    main()
