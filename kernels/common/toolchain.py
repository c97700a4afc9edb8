"""Whether Triton can build the C module that launches its kernels. Slim images often can't."""

from pathlib import Path
from tempfile import TemporaryDirectory

import triton
from triton.runtime import build


def why_unable_to_build() -> str | None:
    """Attempts a build, since the compiler and its headers can be configured in too many ways."""
    if triton.knobs.runtime.interpret:
        return None
    try:
        triton.runtime.driver.active  # noqa: B018 (builds the module, or finds it in the cache)
        if triton.__version__.startswith("3.6."):
            _build_afresh()  # it builds one more for each kernel, so a warm cache proves nothing
    except Exception as error:
        return advice(error)
    return None


def advice(error: Exception) -> str:
    return (
        "Triton can't build its launcher, which needs a C compiler and Python.h: install them, as "
        "with `apt install gcc libc6-dev python3-dev`, or set CC to your compiler "
        f"({type(error).__name__}: {error})"
    )


def _build_afresh() -> None:
    with TemporaryDirectory() as folder:
        source = Path(folder, "probe.c")
        source.write_text("#include <Python.h>\n")
        build._build("probe", str(source), folder, [], [], [], [])
