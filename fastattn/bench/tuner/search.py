"""Which candidates to try, and which to keep.

Candidates are compiled and checked side by side, and then timed one at a time on an idle GPU.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any, NamedTuple

from fastattn import tuning
from fastattn.bench.tuner import trials
from fastattn.bench.tuner.tunables import Tunable
from fastattn.testing.workers import Lost, Workers

MARGIN = 1.03  # a smaller ratio of two times is taken for noise


@dataclass
class Trial:
    value: Any
    seconds: list[float] = field(default_factory=list)  # for each of the tunable's calls
    refusal: str | None = None

    @property
    def is_fault(self) -> bool:
        return self.refusal not in (None, trials.TOO_LARGE)

    def speed_ups(self, over: "Trial") -> list[float]:
        return [theirs / ours for theirs, ours in zip(over.seconds, self.seconds, strict=True)]

    def gain(self, over: "Trial") -> float:
        return geometric_mean(self.speed_ups(over))

    def beats(self, other: "Trial") -> bool:
        """Faster on the whole, clearly faster on some call, and clearly slower on none."""
        if self.refusal or other.refusal:
            return False
        ratios = self.speed_ups(other)
        return self.gain(other) > 1 and max(ratios) > MARGIN and min(ratios) > 1 / MARGIN


class Sweep(NamedTuple):
    tunable: Tunable
    current: Trial  # the value in use
    candidates: list[Trial]


class OutOfTime(Exception):
    pass


@dataclass
class Search:
    workers: Workers
    device: str
    jobs: int
    deadline: float = math.inf  # on the monotonic clock. Past it, each method raises OutOfTime
    settings: dict[str, Any] = field(default_factory=dict)  # those that differ from the defaults
    timeout: float = 180  # seconds for one candidate to compile and run
    report: Callable[[str], object] = lambda activity: None

    def tune(self, tunables: Sequence[Tunable], hill_climb: bool) -> Iterator[tuple[Sweep, Trial]]:
        """Each sweep with its winner, which is in `settings` by then.

        The first round has each tunable's rivals. With `hill_climb` it also has the values next to
        the one in use, and a winner meets its own neighbours in the next round.
        """
        tried: dict[str, set] = {each.name: set() for each in tunables}

        def untried(tunable: Tunable) -> list[Any]:
            held = self.value(tunable)
            values = [tunable.default, *tunable.rivals, *(tunable.near(held) if hill_climb else ())]
            known = tried[tunable.name] | {held}
            return [value for value in dict.fromkeys(values) if value not in known]

        active = list(tunables)
        while active:
            changed = []
            entries = [(each, values) for each in active if (values := untried(each))]
            for sweep in self.sweeps(entries):
                tunable, winner = sweep.tunable, self._winner(sweep)
                if winner is not sweep.current:
                    self.settings = self._with(tunable, winner.value)
                    changed.append(tunable)
                if not tunable.is_handover:
                    tried[tunable.name] |= {t.value for t in (sweep.current, *sweep.candidates)}
                yield sweep, winner
            # A faster kernel can win back what was handed over.
            faster = {each.calls[0].operation for each in changed if not each.is_handover}
            active = [
                each
                for each in tunables
                if (each.calls[0].operation in faster if each.is_handover else each in changed)
            ] * hill_climb

    def sweeps(self, entries: Iterable[tuple[Tunable, Sequence[Any]]]) -> Iterator[Sweep]:
        """Each tunable's value in use beside those given. It changes no setting."""
        batch: list[Sweep] = []
        for tunable, values in entries:
            batch.append(Sweep(tunable, Trial(self.value(tunable)), list(map(Trial, values))))
            # Enough to keep the cores busy, and few enough that an interrupt loses little.
            if sum(1 + len(sweep.candidates) for sweep in batch) >= 2 * self.jobs:
                yield from self._measure(batch)
                batch = []
        yield from self._measure(batch)

    def value(self, tunable: Tunable) -> Any:
        return self.settings.get(tunable.name, tunable.default)

    def _measure(self, batch: list[Sweep]) -> Iterator[Sweep]:
        entries = [(c.tunable, trial) for c in batch for trial in (c.current, *c.candidates)]
        jobs = [self._job(tunable, trial.value) for tunable, trial in entries]
        refusals = self._run("Compiling and checking", trials.check_calls, jobs, self.jobs)
        for (_, trial), refusal in zip(entries, refusals, strict=True):
            trial.refusal = refusal.reason if isinstance(refusal, Lost) else refusal
        for sweep in batch:
            self._time(sweep.tunable, sweep.current, *sweep.candidates)
            yield sweep

    def _winner(self, sweep: Sweep) -> Trial:
        tunable, current, candidates = sweep
        ahead = [trial for trial in candidates if trial.beats(current)]
        for trial in sorted(ahead, key=lambda trial: -trial.gain(current)):
            self._time(tunable, trial, current)  # the best of many may have been lucky
            if trial.beats(current):
                job = self._job(tunable, trial.value)
                jobs = [(*job, name) for name in trials.case_names(*job)]
                refusals = self._run("Checking every mask for", trials.check_case, jobs, self.jobs)
                refusal = next(filter(None, refusals), None)
                trial.refusal = refusal.reason if isinstance(refusal, Lost) else refusal
                if trial.refusal is None:
                    return trial
        return current

    def _time(self, tunable: Tunable, *entries: Trial) -> None:
        valid = [trial for trial in entries if trial.refusal is None]
        jobs = [self._job(tunable, trial.value) for trial in valid]
        for trial, result in zip(
            valid, self._run("Timing", trials.time_calls, jobs, 1), strict=True
        ):
            if isinstance(result, Lost):
                trial.seconds, trial.refusal = [], result.reason
            else:
                trial.seconds = result

    def _job(self, tunable: Tunable, value: Any) -> tuple[Tunable, tuning.Settings, str]:
        return tunable, self._with(tunable, value), self.device

    def _with(self, tunable: Tunable, value: Any) -> dict[str, Any]:
        others = {name: each for name, each in self.settings.items() if name != tunable.name}
        return others if value == tunable.default else others | {tunable.name: value}

    def _run(self, verb: str, function: Callable, jobs: Sequence[tuple], at_once: int) -> list[Any]:
        """The results in the order of the jobs."""
        results = {}
        if jobs:
            self.report(f"{verb} {jobs[0][0].name}")
        for job, result in self.workers.map(
            function, jobs, timeout=self.timeout, deadline=self.deadline, at_once=at_once
        ):
            results[id(job)] = result
            self.report(f"{verb} {job[0].name}: {len(results)} of {len(jobs)}")
        if len(results) < len(jobs):
            raise OutOfTime
        return [results[id(job)] for job in jobs]
