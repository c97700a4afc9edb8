"""examples/translate.py on two ranks."""

import contextlib
import importlib
import io
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from tests.distributed.alone import launching
from tests.distributed.ranks import LOOPBACK, ROOT, on_ranks
from tests.models.test_translate_example import MODELS, SOURCES, TARGETS, safetensors

# Five pairs in batches of two: the ranks' tokens differ, and one batch leaves a rank without any.
TEXT = {
    "en": [*SOURCES, "the dog"],
    "de": [TARGETS[0], "die Katze", TARGETS[2], "Katze", "der Hund und die Katze"],
}
RECIPE = "--epochs 2 --batch-tokens 13 --warmup 2 --device cpu"


def write_text(folder=Path()):
    for name, lines in TEXT.items():
        (folder / name).write_text("\n".join(lines), "utf-8")


def train(arguments, alone=False):
    """What this rank prints. Only the first can see the text, or runs `alone`."""
    if dist.get_rank() == 0:
        write_text()
    else:
        Path("elsewhere").mkdir(exist_ok=True)
    printed, here = io.StringIO(), Path.cwd()
    with (
        mock.patch.object(sys, "path", [str(ROOT / "examples"), *sys.path]),
        mock.patch.object(dist, "is_initialized", lambda: not alone),
        contextlib.redirect_stderr(printed),
    ):
        os.chdir("elsewhere" if dist.get_rank() else here)
        try:
            if dist.get_rank() == 0 or not alone:
                importlib.import_module("translate").main(f"train {RECIPE} {arguments}".split())
        except SystemExit as stop:
            print("exit", stop.code, file=printed)
        finally:
            os.chdir(here)
    dist.barrier()
    assert not list(Path("elsewhere").glob("*"))
    return printed.getvalue()


@on_ranks
def test_two_ranks_take_the_steps_of_one_process():
    """With so low a rate, Adam's averages hold every step's gradient at the same weights."""
    options = f"--lr 1e-12 --valid en de {MODELS['small']} nhead=1 dropout=0"
    with launching("attention_grad", "cross_entropy"):
        together = train(f"en de together --backend triton --stop-at 3 {options}")
    apart = train(f"en de apart --stop-at 3 {options}", alone=True)
    if dist.get_rank() == 0:
        assert "of 6, on 2 ranks" in together and "validation" in together
        assert together.splitlines()[2:] == apart.splitlines()[2:]
    else:
        assert not together
    found, expected = (safetensors.load_file(name) for name in ("together", "apart"))
    for name in expected:
        if name.startswith("optimizer."):
            assert_close(found[name], expected[name], rtol=1e-4, atol=1e-7)


@on_ranks
@pytest.mark.parametrize("model", ["small", "luong"])
def test_each_rank_resumes_its_own_dropout(model):
    train(f"en de straight {MODELS[model]}")
    for stop in (2, 6):
        train(f"en de stopped --stop-at {stop} {MODELS[model]}")
    straight, stopped = (safetensors.load_file(name) for name in ("straight", "stopped"))
    assert_close(stopped, straight, rtol=0, atol=0)
    own = "random.cpu.1" if dist.get_rank() else "random.cpu"
    assert torch.equal(stopped[own], torch.get_rng_state())
    streams = [torch.Generator().set_state(stopped[f"random.cpu{rank}"]) for rank in ("", ".1")]
    assert streams[0].initial_seed() != streams[1].initial_seed()


@on_ranks
def test_the_number_of_ranks_may_change():
    for stop in (2, 4, 6):
        printed = train(f"en de model --stop-at {stop} {MODELS['small']}", alone=stop != 4)
        saved = safetensors.load_file("model")
        assert "exit" not in printed and saved["optimizer.embedding.weight.step"] == stop
        assert ("random.cpu.1" in saved) == (stop == 4)
        dist.barrier()


@on_ranks
@pytest.mark.parametrize(
    ("arguments", "cause"), [("en absent model", "absent"), ("en de model --lr 1e30", "lower --lr")]
)
def test_every_rank_stops_and_one_says_why(arguments, cause):
    printed = train(f"{arguments} {MODELS['small']}")
    assert printed.endswith("exit 2\n") and (cause in printed) == (dist.get_rank() == 0)
    assert not Path("model").exists()


@pytest.mark.slow
def test_torchrun_starts_it(tmp_path):
    write_text(tmp_path)
    launcher = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [
        *(sys.executable, "-m", "torch.distributed.run", *launcher.split()),
        *("--local-addr", "127.0.0.1", ROOT / "examples" / "translate.py"),
        *f"train en de model {RECIPE} {MODELS['small']}".split(),
    ]
    done = subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("on 2 ranks") == done.stderr.count("step 6  loss") == 1
    assert "random.cpu.1" in safetensors.load_file(tmp_path / "model")
