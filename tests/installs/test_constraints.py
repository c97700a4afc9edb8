"""The Makefile's pins can be met on the oldest Python that the project names."""

import re
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.installs.environment import run

ROOT = Path(__file__).parents[2]
OLDEST = re.search(r'requires-python = ">=(.*)"', (ROOT / "pyproject.toml").read_text())[1]
PINS = [Requirement(line) for line in (ROOT / "constraints.txt").read_text().splitlines()]


@pytest.mark.parametrize("name", sorted({pin.name for pin in PINS}))
def test_the_pin_is_released_for_the_oldest_python(name):
    (pin,) = (
        pin
        for pin in PINS
        if pin.name == name and (not pin.marker or pin.marker.evaluate({"python_version": OLDEST}))
    )
    query = "index", "versions", name, f"--python-version={OLDEST}", "--only-binary=:all:"
    output = run(sys.executable, "-m", "pip", *query, cwd=ROOT)
    versions = re.search("Available versions: (.*)", output)[1].split(", ")
    assert any(version in pin.specifier for version in versions)
