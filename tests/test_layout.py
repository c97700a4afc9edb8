"""Imports run one way."""

import ast
from pathlib import Path

import pytest

import fastattn

PACKAGE = Path(fastattn.__file__).parent
# A part may import those before it.
ORDER = (
    "internals checkpoints backend casting reference plans tuning checks kernels ops functional "
    "blocks nn models integrations conversion plot testing comparison cli"
).split()
KEPT_APART = {
    "reference": {"backend", "casting"},
    "kernels": {"backend", "casting", "reference", "checks"},
    "ops": {"reference", "checks"},
    **{part: {"kernels", "ops"} for part in ("blocks", "nn", "models", "integrations")},
}
# The backend asks for the toolchain, and the others for the version.
ALLOWED = {"backend": {"kernels"}, "tuning": {""}, "testing": {""}, "cli": {""}}


def imported_parts(path):
    """The parts of fastattn that a file imports. The package itself counts as ""."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (f"{name}.".split(".")[1] for name in names if name.split(".")[0] == "fastattn")


@pytest.mark.parametrize("part", ORDER)
def test_a_part_imports_only_what_is_below_it(part):
    files = [*PACKAGE.glob(f"{part}.py"), *(PACKAGE / part).rglob("*.py")]
    below = set(ORDER[: ORDER.index(part) + 1]) - KEPT_APART.get(part, set())
    allowed = below | ALLOWED.get(part, set())
    strays = {(f.name, name) for f in files for name in imported_parts(f) if name not in allowed}
    assert files and not strays


def test_every_part_has_its_place():
    assert {path.stem for path in PACKAGE.glob("[a-z]*") if path.name != "py.typed"} == set(ORDER)


def test_kernels_does_not_shadow_the_hugging_face_package():
    assert not (PACKAGE / "kernels" / "__init__.py").exists()
