"""A pickle finds what has moved, whether or not its old module still exists."""

import pickle
import pkgutil
import subprocess
import sys

import pytest

import fastattn
from fastattn import stored


def pickle_of(path):
    module, _, name = path.rpartition(".")
    return f"cfastattn.{module}\n{name}\n.".encode()


@pytest.mark.parametrize(("old", "new"), stored.MOVED.items())
def test_a_moved_name(old, new):
    assert pickle.loads(pickle_of(old)) is pkgutil.resolve_name(f"fastattn.{new}")


@pytest.mark.parametrize("module", ["gone", "nn.gone", "gone.long.ago"])
def test_a_module_that_is_gone_has_only_its_moved_names(module, monkeypatch):
    monkeypatch.setattr(stored, "MOVED", {f"{module}.Old": "nn.Transformer"})
    stored.install()
    try:
        assert pickle.loads(pickle_of(f"{module}.Old")) is fastattn.nn.Transformer
        with pytest.raises(AttributeError, match="Other"):
            pickle.loads(pickle_of(f"{module}.Other"))
    finally:
        del sys.modules[f"fastattn.{module}"]


@pytest.mark.slow
@pytest.mark.parametrize("old", [next(iter(stored.MOVED)), next(reversed(stored.MOVED))])
def test_a_pickle_can_be_the_first_to_import_fastattn(old):
    program = f"import pickle; pickle.loads({pickle_of(old)!r})"
    subprocess.run([sys.executable, "-c", program], check=True)
