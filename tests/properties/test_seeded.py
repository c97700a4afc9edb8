"""The same few cases of each property on every run. None may miss the accuracy rule.

Hypothesis mixes the constants of whatever is imported into its draws, so that even its seeded cases
change with any edit, and some would miss the accuracy rule by chance. These come from `random`.
"""

import random

import pytest

from fastattn.testing.launches import recorded_launches
from tests.properties import drop_ins
from tests.properties.catalogue import PROPERTIES
from tests.properties.choices import Choices
from tests.properties.pooling import pooled_verdicts

QUICK = 10  # of a property's cases, which `make test` runs


def run(check, seeds, kind=Choices):
    for seed in seeds:
        choices = kind(random.Random(seed).choice)
        try:
            misses = [str(each) for each in pooled_verdicts(check, choices) if not each.ok]
        except Exception as error:
            raise AssertionError(f"{error}, given {choices.made}") from error
        assert not misses, f"{misses}, given {choices.made}"


@pytest.mark.parametrize("check", PROPERTIES, ids=lambda check: check.__name__)
def test_property(check):
    with recorded_launches() as launches:
        run(check, range(PROPERTIES[check])[:QUICK])
    assert launches


@pytest.mark.slow
@pytest.mark.parametrize(
    "check", [each for each in PROPERTIES if PROPERTIES[each] > QUICK], ids=lambda c: c.__name__
)
def test_more_cases_of_a_property(check):
    with recorded_launches() as launches:
        run(check, range(QUICK, PROPERTIES[check]))
    assert launches


@pytest.mark.slow
@pytest.mark.parametrize(
    "check",
    [drop_ins.multihead_attention, drop_ins.transformer_layers, drop_ins.transformer_stacks],
    ids=lambda check: check.__name__,
)
def test_many_more_drop_ins_on_the_reference(check):
    class OnTheReference(Choices):
        def backend(self):
            return "reference"

    run(check, range(9 * PROPERTIES[check]), OnTheReference)
