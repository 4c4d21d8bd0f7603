import pytest

from tests.families.harness import Workbench
from tests.families.test_internvl import CASES as INTERNVL
from tests.families.test_smolvlm import CASES as SMOLVLM


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    return Workbench(SMOLVLM[0], tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="session")
def intern(tmp_path_factory):
    return Workbench(INTERNVL[0], tmp_path_factory.mktemp("internvl"))
