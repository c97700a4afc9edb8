"""Imports run one way."""

import ast
from pathlib import Path

import pytest

import fastattn

PACKAGE = Path(fastattn.__file__).parent
BELOW = {
    "kernels": set(),
    "reference": set(),
    "ops": {"kernels"},
    "functional": {"ops", "reference", "backend"},
    "nn": {"functional", "reference", "backend"},
    "models": {"nn", "functional", "backend"},
}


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


@pytest.mark.parametrize("part", BELOW)
def test_a_part_imports_only_what_is_below_it(part):
    files = list((PACKAGE / part).rglob("*.py"))
    strays = {(file.name, name) for file in files for name in imported_parts(file)}
    assert files and not {stray for stray in strays if stray[1] not in BELOW[part] | {part}}


def test_kernels_does_not_shadow_the_hugging_face_package():
    assert not (PACKAGE / "kernels" / "__init__.py").exists()
