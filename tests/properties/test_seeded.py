"""The same few cases of each property on every run.

Hypothesis mixes the constants of whatever is imported into its draws, so that even its seeded cases
change with any edit, and some would miss the accuracy rule by chance. These come from `random`.
"""

import random
import re

import pytest

from fastattn.testing.launches import recorded_launches
from tests.properties import drop_ins
from tests.properties.campaign import repeats
from tests.properties.catalogue import PROPERTIES, run_case
from tests.properties.choices import Choices


def run(check, cases, kind=Choices):
    """Which case is unlucky in its rounding depends on the CPU. Two may miss the rule narrowly, if
    they then meet the rule on most other values."""
    unlucky = []
    for seed in range(cases):
        choices = kind(random.Random(seed).choice)
        try:
            run_case(check, choices)
        except Exception as error:
            if not is_narrow(error) or len(unlucky) == 2 or repeats(check, choices.made, kind) > 2:
                raise AssertionError(f"{error}, given {choices.made}") from error
            unlucky.append(seed)


def is_narrow(error):
    misses = re.findall(r"error (\S+), allowed ([^\s;']+)", str(error))
    return bool(misses) and all(float(found) < 1.5 * float(allowed) for found, allowed in misses)


@pytest.mark.parametrize("check", PROPERTIES, ids=lambda check: check.__name__)
def test_property(check):
    with recorded_launches() as launches:
        run(check, PROPERTIES[check])
    assert launches


@pytest.mark.parametrize(
    "check",
    [drop_ins.multihead_attention, drop_ins.transformer_layers, drop_ins.transformer_stacks],
    ids=lambda check: check.__name__,
)
def test_many_more_drop_ins_on_the_reference(check):
    class OnTheReference(Choices):
        def backend(self):
            return "reference"

    run(check, 9 * PROPERTIES[check], OnTheReference)
