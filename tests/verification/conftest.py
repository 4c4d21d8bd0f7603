import pytest

from testkit.families.internvl import INTERNVL
from testkit.families.smolvlm import CASES as SMOLVLM
from testkit.harness import Case, Workbench


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    return Workbench(SMOLVLM[0], tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="session")
def intern(tmp_path_factory):
    case = Case("three blocks, as SmolVLM's has", INTERNVL.but({"vision_config.num_hidden_layers": 3}))
    return Workbench(case, tmp_path_factory.mktemp("internvl"))
