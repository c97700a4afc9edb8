import pytest

from tests.conftest import PTX_ARCH

if not PTX_ARCH:
    raise pytest.UsageError("these tests run the compiled kernels: set PTX_ARCH to 80, 86 or 90")
