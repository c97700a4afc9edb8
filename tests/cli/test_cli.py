"""`fastattn compare` and `fastattn check`, at small sizes."""

import copy
import gzip
import os
import re
import subprocess
import sys
from importlib import import_module
from itertools import product
from pathlib import Path

import pytest
import torch

import fastattn
from benchmarks import families
from fastattn import backend
from fastattn.backend import fall_back
from fastattn.cli import check, compare, main, sentences
from fastattn.cli.translator import Shape, Translator
from fastattn.comparison import costs, measuring
from fastattn.comparison.call import Call
from fastattn.kernels import attention, feed_forward, layer_norm
from fastattn.kernels.attention import call
from fastattn.kernels.common.device import Gpu, gpu
from fastattn.plans.plan import forget
from fastattn.testing import count_work
from fastattn.testing.machine import Machine
from fastattn.testing.operations import attention as attention_entry
from tests import fake_gpu
from tests.comparison.faults import scaled
from tests.helpers import ARCHITECTURES, DEVICE, randn

ROOT = Path(__file__).parents[2]
TIMED = "compare --layers 1 --width 32 --heads 1 --feed-forward 48 --batch 2".split()
TINY = [*TIMED, "--no-cpu-times"]
MAIN_JOB = "--dtype bfloat16 --autocast --unpad --fused-loss".split()


@pytest.fixture
def run(capsys, monkeypatch):
    """The exit status, and what was printed."""
    monkeypatch.setenv("COLUMNS", "120")

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


def figures(label, output):
    row = re.search(f"^ {label}  (.*)", output, re.MULTILINE)[1]
    return [float(number.replace(",", "")) for number in re.findall(r"[\d,.]+", row)]


def spoil_layer_norm_gradient(monkeypatch):
    real = layer_norm.sum_columns

    def spoiled(partials, *gradients):
        real(scaled(partials, 1.001), *gradients)

    monkeypatch.setattr(layer_norm, "sum_columns", spoiled)


@pytest.mark.slow
def test_compare_in_a_fresh_process(tmp_path):
    text = tmp_path / "[val].gz"
    text.write_bytes(
        gzip.compress("\r\nDogs run.\r\n \r\nA small cat naps here\r\n".encode("utf-16"))
    )
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "fastattn", *TIMED, *MAIN_JOB, "--text", text]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"2 x 6 tokens, 17% padding, from {text}" in done.stdout
    assert "The outputs and all 37 gradients agree, with dropout off and on" in done.stdout
    stock, ours, _ = figures("launches", done.stdout)
    assert ours < stock
    assert ("interpreter" in done.stdout) == (DEVICE.type == "cpu")
    assert ("step time" in done.stdout) == (DEVICE.type == "cuda")
    if DEVICE.type == "cpu":
        for label in ("the step on PyTorch's operators", "the host's share"):
            assert len(figures(label, done.stdout)) == 3
    assert re.search(r"\[#+\.+\] Judging the kernels", done.stderr)


@pytest.mark.slow
def test_the_main_job_is_judged_on_its_planned_kernels(run, kernels):
    with fastattn.explain() as choices:
        status, output = run(*TINY, *MAIN_JOB, "--layers", 3, "--batch", 3, "--max-length", 8)
    assert status == 0 and "No plan:" not in output, output
    assert {"copies", "cross_entropy_rows"} <= set(kernels)  # a plan's casts, and the loss
    assert ("unpad", "triton", "the stack runs packed") in choices
    errors = [float(error) for error in re.findall(r"^ output +(\S+)", output, re.MULTILINE)]
    assert len(errors) > 1 and min(errors) > 1e-4  # each judgement was under autocast
    if DEVICE.type == "cpu":
        assert "kernels are judged on the first 2 layers" in output
        assert "judged on the first 2 sentences" in output


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_compare_at_full_size(run, dtype):
    status, output = run("compare", "--dtype", dtype, "--batch", 128)
    assert status == 0, output
    assert figures("peak memory, above the weights", output)[2] > 1


@pytest.mark.slow
def test_compare_reports_a_gradient_off_by_a_thousandth(run, kernels, monkeypatch):
    spoil_layer_norm_gradient(monkeypatch)
    status, output = run(*TINY, "--dtype", "float32")
    assert status == 1
    assert re.search("LayerNorm gradients.*FAIL", output)
    assert re.search("feed-forward gradients.*ok", output)


def test_compare_a_transformers_folder(run, kernels, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "image_size": 8, "patch_size": 4}
    config = transformers.ViTConfig(num_hidden_layers=2, num_attention_heads=1, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    status, output = run("compare", "--model", tmp_path, "--dtype", "float32", "--batch", 2)
    assert status == 0 and "a ViTForImageClassification" in output, output
    assert figures("launches", output)[2] > 1.5 and "layer_norm_backward" in kernels


@pytest.mark.slow
def test_compare_with_lora_and_checkpointing(run, kernels, tmp_path):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "image_size": 8, "patch_size": 4}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    options = "--dtype", "float32", "--lora", 4, "--checkpointing"
    status, output = run("compare", "--model", tmp_path, *options)
    assert status == 0 and "No plan" not in output and "low_rank_gradient" in kernels, output


@pytest.mark.slow
def test_compare_generate(run, kernels, tmp_path):
    pytest.importorskip("transformers")
    families.build("whisper", width=32, heads=1).save_pretrained(tmp_path)
    status, output = run("compare", "--model", tmp_path, "--dtype", "float32", "--generate")
    assert status == 0 and "outputs agree" in output and "No plan" not in output, output


@pytest.mark.slow
def test_compare_inference(run, kernels):
    sizes = "--layers 1 --width 32 --heads 1 --feed-forward 32 --batch 2 --max-length 6"
    status, output = run("compare", "--inference", "--dtype", "float32", *sizes.split())
    assert status == 0 and not [name for name in kernels if "backward" in name], output


def test_compare_without_triton(run, monkeypatch):
    monkeypatch.setattr(backend, "TRITON_OBSTACLE", "Triton is not installed")
    with fastattn.explain() as choices:
        status, output = run(*TIMED)
    assert status == 0
    assert ("the step on PyTorch's operators" in output) == (DEVICE.type == "cpu")
    assert "No kernel runs, because Triton is not installed" in output
    assert not re.search("^ (launches|the host's share)", output, re.MULTILINE)
    assert {choice.backend for choice in choices} == {"reference"}
    assert run("check")[0] == 2


def test_compare_prints_a_gpus_figures(run, monkeypatch):
    class PlayedGpu(Machine):
        on_gpu = True

    fake_gpu.install(monkeypatch)
    monkeypatch.setattr(compare, "detect", lambda: PlayedGpu("cpu"))
    monkeypatch.setattr(measuring, "detect", lambda: PlayedGpu("cpu"))
    monkeypatch.setattr(measuring, "describe", lambda machine: {"gpu": "played"})
    status, output = run(*TINY, "--batch", 70)
    assert status == 0, output
    assert "bfloat16" in output and "judged on the first 64" in output
    assert len(figures("step time", output)) == 3
    assert figures("peak memory, above the weights", output) == [3.0, 3.0, 1.0]


def translators(dropout=0.0, autocast=None):
    batch = sentences.make_batch(sentences.read(None), 2, 11, DEVICE.type)
    stock = Translator(Shape(1, 32, 2, 48, dropout), batch.vocabulary).to(DEVICE)
    return fastattn.convert(copy.deepcopy(stock)), stock, Call((batch,), {}, autocast=autocast)


def disagreements(*arguments):
    agreements = measuring.judge_dropout(*arguments).agreements
    assert len(agreements) > 30
    return [str(each.ours) for each in agreements if not each.ours.ok]


@pytest.mark.slow
def test_compare_reports_a_fault_that_needs_dropout(run, kernels, monkeypatch):
    real = attention.backward

    def spoiled(call, *arguments):
        real(call, *arguments)
        if call.dropout_p > 0.05:
            arguments[-1].value[:, :, 1].zero_()

    monkeypatch.setattr(attention, "backward", spoiled)
    status, output = run(*TINY, "--dtype", "float32")
    off, on = output.split("Error against float64, dropout 0.1")
    assert status == 1 and "disagrees" in on and "FAIL" not in off
    assert re.search("attention gradients.*FAIL", on) and re.search("output .*ok", on)


@pytest.mark.slow
def test_a_step_with_dropout_agrees_under_autocast(backend):
    assert not disagreements(*translators(0.1, torch.bfloat16))


def test_masks_are_revealed_where_pytorch_takes_some_calls(kernels, monkeypatch):
    functional = import_module("fastattn.functional.attention")
    monkeypatch.setattr(functional, "takes_kernels", lambda op, *_: bool(fall_back(op, "a test")))
    assert not disagreements(*translators(0.3))
    assert "layer_norm_backward" in kernels and not any("attention" in k for k in kernels)


@pytest.mark.parametrize(("distance", "agrees"), [(1e-12, True), (0.1, False)])
def test_a_relu_may_differ_only_within_rounding_of_zero(kernels, distance, agrees):
    ours, stock, call = translators(0.3)
    with torch.no_grad():
        for model, sign in ((ours, 1), (stock, -1)):
            linear = model.transformer.encoder.layers[0].linear1
            linear.weight[0], linear.bias[0] = 0, sign * distance
    assert (not disagreements(ours, stock, call)) == agrees


@pytest.mark.interpreter
def test_counts_are_those_of_a_step_that_computes(kernels):
    ours, _, call = translators(0.1)
    step = costs.step(ours, call)
    with count_work.count() as cost:
        step()
    counted = costs.count(step)
    computed = {name.removeprefix("triton:"): n for name, n in cost.launches.items()}
    assert (counted.launches, counted.saved_bytes) == (computed, cost.saved_bytes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required"),
        ("compare --batch 0", "--batch: must be a whole number from 1, got '0'"),
        ("compare --layers two", "--layers: must be a whole number"),
        ("compare --width 800000000", "--width: must be below 100 million"),
        ("compare --width 80000000 --heads 80000", "out of memory: lower --width"),
        ("compare --dropout nan", "--dropout: must be at least 0 and below 1"),
        ("compare --dtype int8", "invalid choice"),
        ("compare --autocast --dtype float32", "--autocast needs --dtype bfloat16"),
        ("compare --heads 7", "--heads must divide --width, got 7 and 512"),
        ("compare --width 8", "--width must be at least 16"),
        ("compare --width 2048 --heads 1", "heads up to 1024 wide"),
        ("compare --max-length 1", "--max-length must be at least 2"),
        ("compare --text absent.txt", "can't read absent.txt: No such file"),
        ("compare --text .", "can't read .: Is a directory"),
        ("compare --text blank.txt", "blank.txt holds no text"),
        ("compare --text latin.txt", "latin.txt, line 2: byte 0xe9 is not valid UTF-8"),
        ("compare --model ./absent", "can't load --model ./absent"),
        ("compare --lora 4", "--lora needs --model"),
        ("compare --generate", "--generate needs --model"),
        ("compare --inference --fused-loss", "--fused-loss is for training"),
        ("compare --model . --layers 2", "--layers is for the built-in model"),
        ("check --only convolution", "no case has the words 'convolution'"),
    ],
)
def test_bad_flags_and_files(run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("blank.txt").write_text("\n \t\n")
    Path("latin.txt").write_bytes(b"tea\ncaf\xe9 au lait\n")
    status, output = run(*arguments.split())
    assert status == 2
    assert message in output


def test_version(run):
    assert run("--version") == (0, f"fastattn {fastattn.__version__}\n")


def test_check_passes(run):
    only = ("d64 25x25 causal", "feed_forward bf16 relu large", "add_layer_norm mixed")
    status, output = run("check", "--jobs=1", *(f"--only={words}" for words in only))
    assert status == 0, output
    assert "3 of 3 cases passed" in output
    assert re.search(f"torch +{re.escape(torch.__version__)}", output)
    for kernel in ("attention_grad_short", "feed_forward_backward", "layer_norm_backward"):
        assert figures(kernel, output) == [1, 0]


def test_check_reports_a_mismatch_and_a_crash_and_goes_on(run, monkeypatch):
    spoil_layer_norm_gradient(monkeypatch)
    monkeypatch.setattr(feed_forward, "backward", lambda *_, **__: 1 / 0)
    status, output = run("check", "--jobs=1", "--only=fp32 w64", "--only=fp32 gelu small")
    assert status == 1
    assert re.search(r"FAIL +feed_forward fp32 gelu small(.|\n)*ZeroDivisionError", output)
    assert re.search(r"FAIL +add_layer_norm fp32 w64 *\n +weight gradient: error 0\.001", output)
    assert "2 of 2 cases FAILED" in output


class EndsItsProcess(str):
    def __reduce__(self):
        return os._exit, (1,)


@pytest.mark.slow
def test_a_worker_that_dies_is_replaced():
    name = "add_layer_norm bf16 w512"
    died, after = check._in_workers([EndsItsProcess("fatal"), name], jobs=1)
    assert (died.ok, died.crash) == (False, "its process died with status 1")
    assert after.ok and after.name == name and "layer_norm_backward" in after.kernels


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_check_takes_every_tile_setting_of_attention(monkeypatch, family):
    for module in (attention_entry, call):
        monkeypatch.setattr(module, "gpu", lambda device: Gpu(family, 100))
    launched = set()

    def note(self, kernel, grid, sizes, *_, **__):
        launched.add((kernel.fn.__name__, self.dim, self.query.dtype, self.dense, sizes))

    def settings(shapes):
        launched.clear()
        forget()
        for dense, dtype, dim, queries, keys in shapes:
            query, key = (randn(1, 1, length, dim, dtype=dtype) for length in (queries, keys))
            options = {"bias": randn(queries, keys), "need_weights": True} if dense else {}
            with fastattn.use_backend("triton"):
                results = fastattn.attention(query, key, key, **options)
                (results[0] if dense else results).sum().backward()
        return set(launched)

    monkeypatch.setattr(call.Call, "launch", note)
    listed = [case.args for _, case in attention_entry._tile_cases("cpu")]
    taken = settings(("bias" in features, *shape) for features, *shape in listed)
    lengths = (17, 33, 65, 129)
    dtypes = torch.bfloat16, torch.float32
    assert settings(product((False, True), dtypes, (64, 128, 256), lengths, lengths)) <= taken


@pytest.mark.parametrize(("size", "rows"), [("small", 64), ("large", 128), ("unfused", 32)])
def test_feed_forward_cases_take_the_tiles_that_they_name(monkeypatch, size, rows):
    real, taken = feed_forward.launch, []

    def note(*arguments, **options):
        taken.append(options["ROWS"])
        real(*arguments, **options)

    monkeypatch.setattr(feed_forward, "launch", note)
    assert check.run_case(f"feed_forward bf16 relu {size}").ok
    assert taken[-2:] == [rows, rows]


def test_check_takes_every_tile_setting_of_layer_norm(run):
    listed = [int(width) for width in re.findall(r"bf16 w(\d+)\n", run("check", "--list")[1])]
    target = gpu(torch.empty(0, device=DEVICE).device)
    for backward in (False, True):
        taken = {layer_norm.choose_tiles(target, width, backward) for width in listed}
        assert taken == {layer_norm.choose_tiles(target, 2**n, backward) for n in range(16)}
