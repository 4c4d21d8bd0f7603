"""vlmconv beside the releases that other tools pin. They are laid over this environment, from a package index."""

import sys

import pytest

from testkit.support import ROOT

HUB_TESTS = ("-k", "not real_hub and not reading_ahead", "tests/sources/test_hub.py")


@pytest.fixture
def python_with(run, tmp_path_factory):
    def install(module, *requirements):
        folder = tmp_path_factory.mktemp("packages")
        run(sys.executable, "-m", "pip", "install", "--no-compile", "--target", folder, *requirements, cwd=folder)
        variables = {"PYTHONPATH": str(folder), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

        def python(*arguments, status=0):
            return run(sys.executable, *arguments, cwd=ROOT, status=status, **variables)

        assert str(folder) in python("-c", f"import importlib.util as u; print(u.find_spec('{module}'))").out
        return python

    return install


@pytest.mark.parametrize("release", ["==0.36.0", ""], ids=["oldest", "newest"])
def test_the_hub_tests_pass_with_huggingface_hub(python_with, release):
    python = python_with("huggingface_hub", f"huggingface_hub{release}")
    python("-m", "pytest", "-p", "no:cacheprovider", *HUB_TESTS)


def test_the_transformers_that_llama_cpp_pins(python_with, tmp_path, tiny, mmproj):
    releases = ("transformers==4.57.6", "tokenizers==0.22.*", "huggingface_hub==0.36.*")
    python = python_with("transformers", "--no-deps", *releases)
    python("-m", "tests.integration.models_in_memory", tmp_path)
    error = python("-m", "vlmconv", "verify", mmproj, "--source", tiny.save(), status=2).err
    assert "needs transformers>=5.26, but 4.57.6 is installed" in error
    assert error.endswith(f"--with 'transformers==5.27.*' python -m vlmconv verify {mmproj} --source {tiny.folder}\n")
