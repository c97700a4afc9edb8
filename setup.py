"""Installs kernels/ as `fastattn.kernels`; everything else is in pyproject.toml.

The top-level name `kernels` belongs to a Hugging Face package that transformers imports, so the
folder has no `__init__.py` to shadow it. In a checkout the symlink fastattn/kernels stands in.
"""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["fastattn", "fastattn.*"], exclude=["fastattn.kernels*"]),
        "fastattn.kernels",
        *(f"fastattn.kernels.{name}" for name in find_packages("kernels")),
    ],
    package_dir={"fastattn.kernels": "kernels"},
    package_data={"fastattn": ["py.typed"]},
)
