"""`fastattn bench`, at small sizes."""

import json
import re
from pathlib import Path

import pytest
import torch

from fastattn.bench import figures, points, runs
from fastattn.bench.operations import BENCHES, attention
from fastattn.bench.problem import Draw
from fastattn.cli import bench, main
from fastattn.cli.bench import flags, plot
from fastattn.kernels import layer_norm
from fastattn.reference.attention import unfused_attention
from fastattn.testing import count_work
from fastattn.testing.launches import recorded_launches
from fastattn.testing.machine import Machine
from fastattn.testing.operations import ALL_OPERATIONS
from tests import fake_gpu

CALLS = {
    "add_layer_norm": "--shape 4,16 --return-sum --dropout 0.1",
    "add_norm": "--shape 4,16 --norm rms --offset --scale 0.5 --drop-path --dropout 0.1",
    "add_rms_norm": "--shape 4,16 --no-residual --dtype float16",
    "additive_attention": "--shape 2,3,5,16 --padding 0.5 --need-weights",
    "apply_rotary": "--shape 1,4,8,16 --key-heads 2 --rotary-dim 8 --norms --interleaved",
    "attention": "--shape 1,4,8,16 --key-heads 2 --causal --dropout 0.1",
    "feed_forward": "--shape 8,16,32 --dropout 0.1",
    "gated_feed_forward": "--shape 8,16,32 --activation gelu_tanh --bias",
    "linear_cross_entropy": "--shape 8,16,50 --bias --class-weight --z-loss 0.01",
    "packed_feed_forward": "--shape 8,16,32 --packed up_gate --transposed",
    "scaled_dot_product_attention": "--shape 2,1,8,16 --keys 12 --padding 0.5",
    "varlen_attention": "--shape 2,1,8,16 --causal",
}
NORM = "add_layer_norm --shape 4,16 --pass training"


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """The exit status, and what was printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "60")

    def run(command):
        try:
            status = main(["bench", *command.split()])
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def rows(run):
    """Ours and eager PyTorch's at each point, from the JSON of a run that passes."""

    def rows(command):
        status, output = run(f"{command} --against pytorch --json run.json")
        assert status == 0, output
        found = json.loads(Path("run.json").read_text())["rows"]
        return [row for row in found if row["contender"] != "kernels"]

    return rows


@pytest.fixture
def on_a_fake_gpu(monkeypatch):
    class FakeGpu(Machine):
        on_gpu = True

    monkeypatch.setattr(bench, "prepare", lambda: FakeGpu("cpu"))
    facts = dict.fromkeys(("gpu", "torch", "triton"), "fake")
    monkeypatch.setattr(bench, "describe", lambda _: facts)
    monkeypatch.setattr(figures, "CEILING_SIDE", 32)
    return fake_gpu.install(monkeypatch)


@pytest.mark.parametrize("name", ALL_OPERATIONS)
def test_each_operation_is_checked_on_its_kernels_and_measured(rows, name):
    with recorded_launches() as launched:
        ours, stock = rows(f"{name} {CALLS[name]} --pass training")
    assert launched and (ours["contender"], stock["contender"]) == ("fastattn", "pytorch")
    for row in (ours, stock):
        assert row["outcome"] == "passed" and 0 < row["error"] <= row["allowed"]
        assert row["checked_sizes"] == row["sizes"] and row["peak_mb"] > 0
    assert ours["checked_dropout_p"] == (0.1 if "--dropout" in CALLS[name] else 0)


@pytest.mark.interpreter
def test_without_a_gpu_it_counts_the_full_size_and_gives_no_time(run, monkeypatch):
    monkeypatch.setattr(points, "INTERPRETED_STEPS", 2)
    status, output = run("attention --shape 64,16,8192,64 --pass training --json run.json")
    assert status == 0 and "Nothing is timed" in output and "so checked at batch" in output
    assert re.search(r"Skipped compiled, cudnn, .*: there is no GPU", output)
    text = Path("run.json").read_text()
    assert not re.search(r"\bms\b|_ms|FLOP/s|tflop_s|GB/s|gb_s|ceiling_share", output + text)
    ours = json.loads(text)["rows"][0]
    tensor_mb = 64 * 16 * 8192 * 64 * 2 / 1e6  # query, key, value and output; then the gradients
    assert ours["launches"] == 3 and ours["flops"] == 14 * 64 * 16 * 8192**2 * 64
    assert (ours["saved_mb"], ours["peak_mb"]) == pytest.approx([4 * tensor_mb] * 2, rel=0.03)


@pytest.mark.interpreter
def test_the_loss_is_counted_as_a_gpu_would_run_it(rows):
    """The CPU adds up the weight's gradient in slabs of 1,024 words."""
    small, _, large, _ = rows(
        "linear_cross_entropy --shape 2,16,56 --sweep vocabulary=56,3000 --pass training"
    )
    assert small["launches"] == large["launches"]


@pytest.mark.interpreter
def test_a_matmul_into_a_wider_dtype_is_counted():
    half = torch.empty(4, 4, dtype=torch.bfloat16, device="meta")
    total = half.float()
    with count_work.count() as cost:
        torch.addmm(total, half, half, out_dtype=torch.float32, out=total)
    assert cost.matmul_flops == 2 * 4**3


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "keys": 5},
        {"causal": True, "keys": 20, "cache": True, "padding": 0.4},
        {"window": (2, 1), "padding": 0.5},
        {"window": (3, None), "documents": 3},
    ],
)
def test_attentions_flops_are_those_of_the_pairs_that_the_masks_leave(options):
    problem = attention.build(Draw("cpu", torch.float32, "forward"), 3, 2, 9, 4, **options)
    _, weights = unfused_attention(**problem.inputs, need_weights=True)
    assert problem.flops == 4 * 4 * weights.count_nonzero()


def test_a_wrong_gradient_is_named_and_not_measured(run, monkeypatch):
    real = layer_norm.sum_columns
    monkeypatch.setattr(layer_norm, "sum_columns", lambda parts, *rest: real(parts + parts, *rest))
    status, output = run(f"{NORM} --against pytorch --json run.json")
    assert status == 1 and "fastattn disagrees: weight gradient" in output
    ours, stock = json.loads(Path("run.json").read_text())["rows"]
    assert ours["outcome"] == "failed" and "peak_mb" not in ours and stock["outcome"] == "passed"


@pytest.mark.interpreter
def test_times_become_rates_and_a_share_of_the_ceiling(run, on_a_fake_gpu):
    command = "feed_forward --shape 8,16,32 --pass forward --against pytorch --json run.json"
    status, output = run(command)
    assert status == 0 and "flush" in on_a_fake_gpu and "hands over" in output
    result, seconds = json.loads(Path("run.json").read_text()), fake_gpu.EVENT_MS / 1000
    flops, moved = 4 * 8 * 16 * 32, 2 * (2 * 8 * 16 + 2 * 16 * 32 + 32 + 16)
    expected = {"gpu_ms": 2.0, "tflop_s": flops / seconds / 1e12, "gb_s": moved / seconds / 1e9}
    expected |= {"ceiling_share": flops / (2 * 32**3), "over_ours": 1.0}
    assert [row["contender"] for row in result["rows"]] == ["fastattn", "kernels", "pytorch"]
    for row in result["rows"]:
        assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert re.search(r"pytorch +\S+ ok +2.000 +\S+ +1.00 +0.0 +0 +25% +3.0", output)


@pytest.mark.interpreter
def test_a_rival_that_refuses_or_is_wrong_is_not_timed_and_is_not_our_failure(
    run, on_a_fake_gpu, monkeypatch
):
    def refuses(**_):
        raise RuntimeError("no kernel for this call\nand a long story")

    rivals = BENCHES["add_layer_norm"].rivals
    monkeypatch.setitem(rivals, "compiled", lambda x, **_: lambda: x * 1)
    monkeypatch.setitem(rivals, "liger", refuses)
    status, output = run(f"{NORM} --json run.json")
    assert status == 0 and "Skipped liger: no kernel for this call\n" in output
    assert "compiled disagrees: output" in output
    timed = {
        r["contender"] for r in json.loads(Path("run.json").read_text())["rows"] if "gb_s" in r
    }
    assert timed == {"fastattn", "kernels", "pytorch"}


@pytest.mark.interpreter
def test_out_of_memory_the_check_shrinks_and_the_timing_names_the_shape(
    run, rows, on_a_fake_gpu, monkeypatch
):
    verdicts = points.Point.verdicts

    def fits_four_tokens(self, name, problem, seed):
        if len(problem.inputs["x"]) > 4:
            raise torch.OutOfMemoryError
        return verdicts(self, name, problem, seed)

    def fits_nothing(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(points.Point, "verdicts", fits_four_tokens)
    command = "add_layer_norm --shape 8,16 --pass forward"
    for row in rows(command):
        assert (row["sizes"]["tokens"], row["checked_sizes"]["tokens"]) == (8, 4) and row["gpu_ms"]
    monkeypatch.setattr(runs.Run, "_measure", fits_nothing)
    status, output = run(command)
    assert status == 2 and "out of memory at tokens 8, width 16: lower --shape" in output


@pytest.mark.interpreter
def test_a_sweep_is_drawn_as_a_line_for_each_contender(rows):
    pytest.importorskip("matplotlib")
    words = "--shape 4,16 --sweep width=16..100 --pass forward"
    found = rows(f"add_rms_norm {words} --plot sweep.svg")
    assert "peak MB, counted" in Path("sweep.svg").read_text()
    request = flags.parse("add_rms_norm", words.split())
    ours, stock = plot.draw(request, found, "none").axes[0].lines
    assert list(ours.get_xdata()) == [16, 32, 64] and stock.get_label() == "pytorch"
    assert list(ours.get_ydata()) == [4 * width * 2 / 1e6 for width in (16, 32, 64)]


def test_repeated_flags_multiply():
    words = "--shape 1,2,3,4 --shape 5,6,7,8 --dtype float16 --dtype float32 --window 4,none"
    found = flags.parse("attention", words.split()).points
    assert len({repr(point) for point in found}) == 8
    sizes = {"batch": 5, "heads": 6, "length": 7, "dim": 8}
    window = {"window": (4, None)}
    assert found[-1] == points.Point("attention", sizes, "training", window, torch.float32)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("atention", "invalid choice: 'atention'"),
        ("attention --shape 8,12,512", "must be batch,heads,length,dim"),
        ("attention --shape 8,0,512,64", "heads must be a whole number from 1"),
        ("attention --shape 9999,99999999,99999999,64", "no tensor can be as large as batch 9999"),
        ("attention --sweep key_heads=4,5", "got 12 and 5 (at batch 8"),
        ("attention --sweep width=1,2", "one of batch, heads"),
        ("attention --sweep length=64..8", "a range must rise"),
        ("attention --window 3", "must be LEFT,RIGHT"),
        ("attention --dropout 1", "below 1"),
        ("attention --padding nan", "padding must be at least 0"),
        ("attention --softcap 0", "softcap must be positive"),
        ("attention --tf32 --dtype float16", "--tf32 needs --dtype float32"),
        ("attention --against liger", "invalid choice: 'liger'"),
        ("attention --json absent/run.json", "there is no folder 'absent'"),
        ("attention --json .", "is a folder"),
        ("attention --plot run.gif", "--plot must end in .png"),
        ("attention --plot run.png --json ./run.png", "name the same file"),
        ("feed_forward --causal", "unrecognized arguments: --causal"),
        ("feed_forward --activation tanh", "activation must be one of 'relu'"),
        ("linear_cross_entropy --pass backward", "invalid choice: 'backward'"),
        ("linear_cross_entropy --shape 4,16,1 --ignore-index 0", "the vocabulary's only word"),
    ],
)
def test_a_mistake_gets_its_cause_before_any_work(run, command, message):
    with recorded_launches() as launched:
        status, output = run(command)
    assert status == 2 and message in output.splitlines()[-1]
    assert not launched and not list(Path().iterdir())
