import importlib
from pathlib import Path

import pytest

from tests.models import tapes

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    """Imports a module as a script in examples/ would."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def cuda(monkeypatch):
    return tapes.install(monkeypatch)
