"""The hub's tests again, on other releases of huggingface_hub than the installed one. Needs a package index."""

import sys

import pytest

from tests.support import ROOT

TESTS = ("tests/sources/test_hub.py", "tests/locking/test_hub_targets.py")
SELECTION = "not real_hub and not reading_ahead"


@pytest.mark.parametrize("release", ["==0.36.0", "==1.0.0", ""], ids=["oldest", "first with httpx", "newest"])
def test_a_release_of_huggingface_hub(run, tmp_path, release):
    install = (sys.executable, "-m", "pip", "install", "--no-compile", "--target", tmp_path)
    run(*install, f"huggingface_hub{release}", cwd=tmp_path)
    paths = {"PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    found = run(sys.executable, "-c", "import huggingface_hub; print(huggingface_hub.__file__)", cwd=ROOT, **paths)
    assert found.out.startswith(str(tmp_path))
    run(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-k", SELECTION, *TESTS, cwd=ROOT, **paths)
