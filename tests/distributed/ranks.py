"""One set of processes, which runs the body of every test marked by `on_ranks`.

They are two, on gloo over the loopback, with the kernels in the strict interpreter: also on a
machine that has a GPU, since NCCL refuses two ranks on one. A test with `group="nccl"` gets a rank
for each GPU, up to two.
"""

import importlib
import json
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[2]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
PATIENCE = timedelta(seconds=120)

also_on_gpus = pytest.mark.parametrize(
    "group", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)]
)


def on_ranks(test):
    """The test runs on every rank, on the Triton backend. Its parameters have to be JSON."""
    test.on_ranks = True
    return pytest.mark.slow(test)


def run_all(group, jobs, folder):
    """Leave in `folder` each rank's verdict on each (name, module, function, parameters)."""
    count = 2 if group == "gloo" else min(torch.cuda.device_count(), 2)
    (folder / "jobs").write_text(json.dumps(jobs))
    environment = os.environ | LOOPBACK | ({"CUDA_VISIBLE_DEVICES": ""} if group == "gloo" else {})
    processes = []
    try:
        for rank in range(count):
            command = [sys.executable, "-m", __name__, group, str(rank), str(count), str(folder)]
            with (folder / f"{rank}.log").open("w") as log:
                processes.append(
                    subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
                )
        for process in processes:
            process.wait(1800)
    finally:
        for process in processes:
            process.kill()


def failures(name, folder):
    """What each rank has against one test. A rank that never finished it gives its log."""
    logs = sorted(folder.glob("*.log"))
    for log in logs:
        verdicts = log.with_suffix(".json")
        verdicts = json.loads(verdicts.read_text()) if verdicts.exists() else {}
        if verdict := verdicts.get(name, f"it ended early:\n{log.read_text()[-3000:]}"):
            yield f"rank {log.stem}: {verdict}"
    if not logs:
        yield "no rank was started"


def _serve(group, rank, count, folder):
    importlib.import_module("tests.conftest")  # which installs the interpreter, without a GPU
    import fastattn

    if group == "nccl":
        torch.cuda.set_device(rank)
    store = dist.FileStore(str(folder / "store"), count)
    store.set_timeout(5 * PATIENCE)
    verdicts = {}
    for name, module, function, parameters in json.loads((folder / "jobs").read_text()):
        if not dist.is_initialized():
            fresh = dist.PrefixStore(name, store)
            dist.init_process_group(
                group, store=fresh, rank=rank, world_size=count, timeout=PATIENCE
            )
        scratch = folder / f"test {len(verdicts)}"
        scratch.mkdir(exist_ok=True)
        os.chdir(scratch)
        torch.manual_seed(0)
        try:
            with fastattn.use_backend("triton"):
                getattr(importlib.import_module(module), function)(**parameters)
            verdicts[name] = ""
        except BaseException:  # pytest.raises fails with one
            verdicts[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(verdicts))
        # A failure can leave the ranks in different collectives, so the next test gets a new group.
        store.set(f"{name} {rank}", "failed" if verdicts[name] else "passed")
        if verdicts[name] or any(store.get(f"{name} {r}") == b"failed" for r in range(count)):
            dist.destroy_process_group()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))  # each test has a working directory of its own
    _serve(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))
