"""Run every property on fresh seeds, for as long as asked.

    python -m tests.properties.campaign --minutes 30

A case that fails is listed with its choices, and the campaign goes on. The same call is then made
on other values: a fault fails on most of them, and an unlucky rounding on few. Either fails the
campaign, and the command beside it has Hypothesis look for the smallest case that does.
"""

import tests.conftest  # noqa: F401  (it installs the interpreter before Triton is imported)

# isort: split

import argparse
import math
import random
import secrets
import sys
import time
from collections import Counter

import hypothesis
from hypothesis import strategies as st

from tests.properties.catalogue import PROPERTIES, run_case
from tests.properties.choices import Choices, replayed

ROUND = 40  # cases from one seed
OTHER_VALUES = 6


class Campaign:
    def __init__(self, cases, minutes):
        self.wanted, self.deadline = cases, time.monotonic() + 60 * minutes
        self.cases, self.failures, self.persistent = Counter(), Counter(), Counter()
        self.seen = set()

    def is_over(self):
        return self.cases.total() >= self.wanted or time.monotonic() > self.deadline

    def play(self, check, seed):
        def attempt(data):
            if self.is_over():
                raise KeyboardInterrupt  # the one exception that Hypothesis neither keeps nor tries
            choices = drawn(data)
            error = failure_of(check, choices)
            if (case := (check, repr(choices.made))) in self.seen:
                return
            self.seen.add(case)
            self.cases[check] += 1
            if self.cases.total() % 500 == 0:
                print(f"{self.cases.total()} cases so far", flush=True)
            if error is not None:
                self.failures[check] += 1
                again = repeats(check, choices)
                self.persistent[check] += again > OTHER_VALUES // 2
                report(check, seed, choices.made, error, again)

        one_round(attempt, seed, [hypothesis.Phase.generate])


def drawn(data):
    return Choices(lambda options: data.draw(st.sampled_from(options)))


def noted_case(check, choices):
    try:
        run_case(check, choices)
    finally:
        hypothesis.note(str(choices.made))


def one_round(attempt, seed, phases):
    settings = hypothesis.settings(
        max_examples=ROUND, phases=phases, derandomize=False, database=None, deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )  # fmt: skip
    hypothesis.seed(seed)(settings(hypothesis.given(st.data())(attempt)))()


def failure_of(check, choices):
    try:
        run_case(check, choices)
    except hypothesis.errors.HypothesisException:
        raise
    except Exception as error:
        return error
    return None


def repeats(check, choices):
    others = (replayed(choices, step) for step in range(1, OTHER_VALUES + 1))
    return sum(failure_of(check, other) is not None for other in others)


def report(check, seed, made, error, again):
    print(
        f"FAILED {check.__name__}, and on {again} of {OTHER_VALUES} other values\n"
        f"  {type(error).__name__}: {error}\n"
        f"  {made}\n"
        f"  python -m tests.properties.campaign --only {check.__name__} --shrink {seed}",
        flush=True,
    )


def main(argv=None):
    named = {check.__name__: check for check in PROPERTIES}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, help="stop after this long (default: 10)")
    parser.add_argument("--cases", type=int, help="stop after this many distinct cases")
    parser.add_argument("--only", nargs="+", choices=named, default=list(named), metavar="PROPERTY")
    parser.add_argument("--seed", type=int, help="repeat a campaign (default: a fresh one)")
    parser.add_argument("--shrink", type=int, metavar="SEED", help="minimise a listed failure")
    options = parser.parse_args(argv)
    checks = [named[name] for name in options.only]
    if not all(limit is None or limit > 0 for limit in (options.minutes, options.cases)):
        parser.error("--minutes and --cases must be above 0")
    if options.shrink is not None:
        if len(checks) > 1:
            parser.error("--shrink needs --only and the one property that failed")
        phases = [hypothesis.Phase.generate, hypothesis.Phase.shrink]
        one_round(lambda data: noted_case(checks[0], drawn(data)), options.shrink, phases)
        print("no case of that round fails")
        return 0

    first = secrets.randbits(32) if options.seed is None else options.seed
    print(f"seed {first}", flush=True)
    minutes = options.minutes or (math.inf if options.cases else 10)
    campaign, seeds = Campaign(options.cases or math.inf, minutes), random.Random(first)
    rounds = Counter()
    try:
        while True:  # the property that is furthest behind its share plays next
            check = min(checks, key=lambda check: rounds[check] / PROPERTIES[check])
            rounds[check] += 1
            campaign.play(check, seeds.getrandbits(32))
    except KeyboardInterrupt:
        pass
    counts = campaign.cases, campaign.failures, campaign.persistent
    rows = [("", "cases", "failed", "also on most other values")]
    rows += [(check.__name__, *(count[check] for count in counts)) for check in checks]
    rows.append(("all", *(count.total() for count in counts)))
    print("\n".join("{:38}{:>7}{:>8}{:>27}".format(*row) for row in rows))
    return 1 if campaign.failures else 0


if __name__ == "__main__":
    sys.exit(main())
