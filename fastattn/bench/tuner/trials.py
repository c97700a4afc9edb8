"""What runs on the GPU. Each `check` returns why its candidate is refused, or None."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from fastattn import tuning
from fastattn.backend import use_backend
from fastattn.bench import timing
from fastattn.bench.contenders import OURS, leaves_of, make_step
from fastattn.bench.tuner.tunables import Call, Tunable
from fastattn.functional.attention import stacked_attention
from fastattn.kernels.common.device import Gpu, gpu, targeting
from fastattn.testing.accuracy import Verdict
from fastattn.testing.operations import OPERATIONS
from fastattn.testing.operations.case import Case

TOO_LARGE = "too large for an SM"
SECONDS_A_CALL = 0.01


def check_calls(tunable: Tunable, settings: tuning.Settings, device: str) -> str | None:
    """The accuracy rule on each call that will be timed, which this also compiles."""

    def verdicts() -> Iterator[Verdict]:
        for call in tunable.calls:
            with _one_sm(device) if call.tiny else nullcontext():
                if not call.stacked:  # which has the kernels of another call
                    sizes = call.sizes | {next(iter(call.sizes)): call.checked_batch}
                    small = replace(call, sizes=sizes, which="training")
                    yield from small.verdicts(OURS, small.problem(device, for_check=True))
                if device == "cuda":
                    _step(call, device)

    with _applied(tunable, settings):
        return _refusal(verdicts())


def case_names(tunable: Tunable, settings: tuning.Settings, device: str) -> list[str]:
    """Those of `fastattn check` that the setting reaches, with every mask and each derived tile."""
    with tuning.trying(settings):
        return [name for name in _cases(tunable, device) if tunable.reaches(name)]


def check_case(tunable: Tunable, settings: tuning.Settings, device: str, name: str) -> str | None:
    def verdicts() -> Iterator[Verdict]:
        yield from _cases(tunable, device)[name](device, torch.initial_seed())

    with _applied(tunable, settings):
        refusal = _refusal(verdicts())
    return refusal and f"{refusal}, in {name}"


def time_calls(tunable: Tunable, settings: tuning.Settings, device: str) -> list[float]:
    """The GPU's seconds for each call."""
    seconds = []
    with _applied(tunable, settings):
        for call in tunable.calls:
            with _one_sm(device) if call.tiny else nullcontext():
                seconds.append(timing.measure(_step(call, device), SECONDS_A_CALL).gpu)
    return seconds


def settings_read(model: torch.nn.Module, batches: list[dict], device: str) -> set[str]:
    """By a converted model under autocast: in training, and for the last batch in eval."""
    with tuning.watching() as names, _one_sm(device):
        for batch in batches:
            trains = batch is not batches[-1]
            with torch.autocast(device, torch.bfloat16), torch.set_grad_enabled(trains):
                result = model.train(trains)(**{k: v.to(device) for k, v in batch.items()})[0]
            if trains:
                result.sum().backward()
    return names


def _cases(tunable: Tunable, device: str) -> dict[str, Case]:
    cases = None if tunable.is_handover else OPERATIONS[tunable.name.split()[0]].cases
    return dict(cases(device)) if cases else {}


def _refusal(verdicts: Iterable[Verdict]) -> str | None:
    try:
        return next((f"wrong {verdict}" for verdict in verdicts if not verdict.ok), None)
    except OutOfResources:
        return TOO_LARGE


@contextmanager
def _applied(tunable: Tunable, settings: tuning.Settings) -> Iterator[None]:
    # Other values for each candidate, or memory that it fails to write could hold right results.
    torch.manual_seed(zlib.crc32(repr(settings).encode()))
    cudnn = torch.backends.cudnn
    before, cudnn.benchmark = cudnn.benchmark, True  # cuDNN only gets shapes that repeat
    try:
        with tuning.trying(settings), use_backend("auto" if tunable.is_handover else "triton"):
            yield
    finally:
        cudnn.benchmark = before
        torch.cuda.empty_cache()  # the other workers share the GPU


def _one_sm(device: str) -> AbstractContextManager[None]:
    """With one SM to fill, a small call takes the tiles of a large one."""
    return targeting(Gpu(gpu(torch.device(device, 0)).family, 1))


def _step(call: Call, device: str) -> Callable[[], object]:
    function, problem = OPERATIONS[call.operation].function, call.problem(device)
    inputs: dict[str, Any] = problem.inputs | {"dropout_p": problem.dropout_p}
    if call.stacked:
        parts = [inputs.pop(name).detach().transpose(1, 2) for name in ("query", "key", "value")]
        inputs["query"] = torch.stack(parts, 2).permute(2, 0, 3, 1, 4).requires_grad_()
        function = partial(stacked_attention, key=None, value=None)
    forward = partial(function, **inputs)
    return make_step(forward, leaves_of(inputs), backward_only=call.which == "backward")[0]
