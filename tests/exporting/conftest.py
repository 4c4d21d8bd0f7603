import pytest

from tests.exporting.fine_tune import FineTune
from tests.sources.conftest import bitsandbytes, hub  # noqa: F401


@pytest.fixture(autouse=True)
def _peft_loads_no_kernels(bitsandbytes):  # noqa: F811
    pass


@pytest.fixture
def tuned(tmp_path):
    return FineTune(tmp_path)
