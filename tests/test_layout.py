"""Imports run one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import fastattn

PACKAGE = Path(fastattn.__file__).parent
# A part may import those before it.
ORDER = (
    "stored files internals checkpoints backend casting reference plans tuning checks kernels ops "
    "functional blocks nn models integrations recognize conversion plot testing bench comparison "
    "cli"
).split()
KEPT_APART = {
    "reference": {"backend", "casting"},
    "kernels": {"backend", "casting", "reference", "checks"},
    "ops": {"reference", "checks"},
    **{part: {"kernels", "ops"} for part in ("blocks", "nn", "models", "integrations")},
}
# The backend asks for the toolchain, and the others for the version.
ALLOWED = {"backend": {"kernels"}, "tuning": {""}, "testing": {""}, "cli": {""}}


def module_name(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


def imported_names(path):
    """Those of fastattn, wherever in the file the import stands."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (name for name in names if name.split(".")[0] == "fastattn")


def imported_parts(path):
    """The parts of fastattn that a file imports. The package itself counts as ""."""
    return (f"{name}.".split(".")[1] for name in imported_names(path))


@pytest.mark.parametrize("part", ORDER)
def test_a_part_imports_only_what_is_below_it(part):
    files = [*PACKAGE.glob(f"{part}.py"), *(PACKAGE / part).rglob("*.py")]
    below = set(ORDER[: ORDER.index(part) + 1]) - KEPT_APART.get(part, set())
    allowed = below | ALLOWED.get(part, set())
    strays = {(f.name, name) for f in files for name in imported_parts(f) if name not in allowed}
    assert files and not strays


def test_no_imports_form_a_circle():
    """Inside a folder either. The package's own `__init__.py` only gathers the public names."""
    files = {*PACKAGE.rglob("*.py"), *(PACKAGE / "kernels").rglob("*.py")}
    modules = {module_name(file): file for file in files - {PACKAGE / "__init__.py"}}
    order = TopologicalSorter()
    for module, file in modules.items():
        names = {n if n in modules else n.rpartition(".")[0] for n in imported_names(file)}
        order.add(module, *names - {module})
    assert set(order.static_order()) >= {"fastattn.plans.trace", "fastattn.kernels.layer_norm"}


def test_every_part_has_its_place():
    assert {path.stem for path in PACKAGE.glob("[a-z]*") if path.name != "py.typed"} == set(ORDER)


def test_kernels_does_not_shadow_the_hugging_face_package():
    assert not (PACKAGE / "kernels" / "__init__.py").exists()
