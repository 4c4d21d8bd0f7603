"""A lock that recorded ggml's quantizer keeps it until it is upgraded."""

import platform
import shutil
from pathlib import Path

import pytest

from tests.locking.ggml_project import TARGETS, write_project
from vlmconv import extras
from vlmconv.locking.lockfile import read_lock
from vlmconv.quant import ggml

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="ggml's bytes differ between architectures")
STORED = Path(__file__).with_name("ggml-quantizer.lock")


@pytest.fixture
def lock(tmp_path):
    write_project(tmp_path)
    return Path(shutil.copy(STORED, tmp_path / "vlmconv.lock"))


def test_it_still_checks_builds_and_locks(cli, lock):
    assert [cli(command).status for command in ("check", "build", "check", "lock")] == [0] * 4
    for name, record in read_lock(lock).items():
        assert (record.sha256, record.tools) == (read_lock(STORED)[name].sha256, read_lock(STORED)[name].tools)


def test_small_types_without_a_named_quantizer_are_ggmls(cli, lock):
    """Version 0.1.0 named none if only an overflow made a budget take small types."""
    lock.write_text(lock.read_text().replace('quantizer = "llama-cpp-python 0.3.38"\n', ""))
    assert "quantizer" not in lock.read_text()
    assert cli("check").status == 0


def test_without_the_extra_it_says_how_to_go_on_and_upgrading_needs_none(cli, lock, monkeypatch):
    ggml._quantize_chunk.cache_clear()
    monkeypatch.setattr(extras, "_installed", lambda module: False)
    outcome = cli("check")
    assert outcome.status and all(text in outcome.out + outcome.err for text in ("[quant]", "lock --upgrade"))
    assert [cli(*command.split()).status for command in ("lock --upgrade", "build", "check")] == [0] * 3
    for name in TARGETS:
        assert read_lock(lock)[name].tools["quantizer"] == "vlmconv 1"
        assert read_lock(lock)[name].sha256 != read_lock(STORED)[name].sha256
