"""The private names of torch and Triton stay in `fastattn/internals.py`."""

import ast
import importlib
from itertools import chain
from pathlib import Path

import pytest
import torch
from torch import nn

import fastattn
from fastattn.internals import IN_PLACE

PACKAGE = Path(fastattn.__file__).parent
# Those of Python and of transformers.
OTHER_LIBRARIES = {
    "_asdict", "_fields", "_make", "_replace", "_getframe", "_DummyThread",
    "_attn_implementation", "_active_collector", "_registered_model_output_types",
}  # fmt: skip
ALLOWED = OTHER_LIBRARIES.union(*IN_PLACE.values())


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and not name.startswith("_fastattn")


def defined(tree):
    """The functions, variables and attributes of `self` that a file makes."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def imports(tree):
    """Each name that an import from torch or Triton binds, with its whole path."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            start = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
            for alias in node.names:
                if (path := start + alias.name.split("."))[0] in ("torch", "triton"):
                    yield alias.asname or alias.name.split(".")[0], path


def strays(tree, ours):
    imported = list(imports(tree))
    roots = {name for name, _ in imported}
    yield from filter(is_private, chain.from_iterable(path for _, path in imported))
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name):
                pass
            case ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(str(name)), *_]
            ):
                pass
            case _:
                continue
        while isinstance(owner, ast.Attribute):
            owner = owner.value
        is_theirs = name not in ours or (isinstance(owner, ast.Name) and owner.id in roots)
        if is_private(name) and is_theirs and name not in ALLOWED:
            yield name


def test_no_other_file_has_a_private_name():
    files = {*PACKAGE.rglob("*.py"), *(PACKAGE / "kernels").rglob("*.py")}
    files.remove(PACKAGE / "internals.py")
    trees = {file.relative_to(PACKAGE): ast.parse(file.read_text()) for file in files}
    ours = set(chain.from_iterable(map(defined, trees.values())))
    assert not {(str(path), name) for path, tree in trees.items() for name in strays(tree, ours)}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch._C import Tag",
        "from torch.utils import _pytree as pytree",
        "import torch; torch.cuda._ours()",
        "from triton.runtime import jit as theirs; theirs._ours",
        "tensor._version",
        "getattr(tensor, '_version', 0)",
    ],
)
def test_the_scan_finds(source):
    assert len(list(strays(ast.parse(source), {"_ours"}))) == 1


@pytest.mark.portable
@pytest.mark.parametrize("owner", IN_PLACE)
def test_the_names_that_are_used_in_place_exist(owner):
    layer = nn.TransformerDecoderLayer(2, 1, 2)
    if owner.startswith("triton"):
        found = dir(importlib.import_module(owner))
    elif "replica" in owner:
        found = [
            *dir(layer._replicate_for_data_parallel()),
            *nn.parallel.replicate.__code__.co_names,
        ]
    elif "compile" in owner:
        found = dir(torch.compile(layer, backend="eager"))
    else:
        found = dir(layer.self_attn if "Attention" in owner else layer)
    assert set(IN_PLACE[owner]) <= set(found)
