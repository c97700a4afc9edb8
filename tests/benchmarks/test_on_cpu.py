"""The CPU benchmark compares a converted model with a stock one, and fails on a loss."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

from benchmarks import on_cpu
from fastattn.bench import timing


@pytest.mark.parametrize(("slowdown", "status"), [(1.04, 0), (1.06, 1)])
def test_the_ratio_is_converted_over_stock(monkeypatch, tmp_path, slowdown, status):
    def steps(model, inputs, calls, run=on_cpu.steps):
        run(model, inputs, 1)
        spent.append(1.0 if type(model) is torch.nn.TransformerEncoder else slowdown)

    spent, results = [], tmp_path / "cpu.json"
    monkeypatch.setattr(on_cpu, "steps", steps)
    monkeypatch.setattr(timing, "time", SimpleNamespace(thread_time=lambda: sum(spent)))
    monkeypatch.setattr(sys, "argv", ["", "tiny_encoder", "--rounds=2", f"--results={results}"])
    assert on_cpu.main() == status
    rows = json.loads(results.read_text())["rows"]
    assert {row["mode"]: row["ratio"] for row in rows} == {"training": slowdown, "eval": slowdown}
