"""What is said when a dependency is absent or of another version."""

import shlex
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from testkit.support import ROOT
from vlmconv.core import extras
from vlmconv.core.errors import MissingExtraError


def test_nothing_forces_a_trainers_environment_to_change():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    theirs = {"transformers": "4.57.6", "llama-cpp-python": "0.3.16", "huggingface_hub": "0.36.0", "numpy": "1.26.4"}
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for wanted in map(Requirement, group):
            assert wanted.name not in theirs or theirs[wanted.name] in wanted.specifier


def test_the_releases_that_are_called_tested_are_those_of_the_test_script():
    assert set(extras.TESTED.values()) <= set(shlex.split((ROOT / "tools/test.sh").read_text(), comments=True))


@pytest.mark.parametrize(
    ("present", "start"),
    [("pip", [sys.executable, "-m", "pip", "install"]), ("", ["uv", "pip", "install", "-p", sys.executable])],
)
def test_a_hint_installs_just_what_is_missing_into_this_environment(monkeypatch, present, start):
    monkeypatch.setattr(extras, "_installed", lambda module: module in (present, "torch", "transformers"))
    with pytest.raises(MissingExtraError) as caught:
        extras.require_extra("verify", "this")
    assert shlex.split(str(caught.value).partition("Run: ")[2]) == [
        *start, "pillow>=10", "llama-cpp-python==0.3.38", "peft>=0.17", "av>=14.1", "psutil>=5",
        "--extra-index-url", "https://abetlen.github.io/llama-cpp-python/whl/cpu",
    ]  # fmt: skip


def test_the_isolated_run_mends_every_version_and_repeats_no_other_programs_arguments(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", {"transformers": "5.2.0", "llama-cpp-python": "0.3.16"}.get)
    monkeypatch.setattr(sys, "argv", ["train.py", "--token", "made-up"])
    with pytest.raises(MissingExtraError, match=r"needs transformers>=5.26, but 5.2.0 is installed") as caught:
        extras.require_extra("verify", "this", "transformers")
    ending = "--with 'transformers==5.27.*' --with llama-cpp-python==0.3.38 python -m vlmconv COMMAND ..."
    assert str(caught.value).endswith(ending)
