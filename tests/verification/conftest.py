import pytest

from tests.families.harness import Case, Workbench
from tests.families.test_internvl import INTERNVL
from tests.families.test_smolvlm import CASES as SMOLVLM


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    return Workbench(SMOLVLM[0], tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="session")
def intern(tmp_path_factory):
    case = Case("three blocks, as SmolVLM's has", INTERNVL.but({"vision_config.num_hidden_layers": 3}))
    return Workbench(case, tmp_path_factory.mktemp("internvl"))
