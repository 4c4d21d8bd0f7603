"""Locks that the released commits wrote, and their saved calibration, for the project in `released/`."""

import shutil
from pathlib import Path

import pytest

import vlmconv
from testkit.support import Editable
from vlmconv.locking.lockfile import read_lock

STORED = Path(__file__).with_name("released")
#: InternVL's default file is corrected, and the first release encoded types below 8 bits with ggml's quantizer.
DRIFTING = {"1dbf797": {"default", "mix", "calibrated"}, "be3ab96": {"default"}}


@pytest.mark.parametrize("commit", DRIFTING)
def test_a_target_keeps_its_bytes_or_drifts_by_converter_and_is_renewed(commit, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    Editable(tmp_path / "tiny", width=256, ffn=512, blocks=1).save()
    before = read_lock(shutil.copy(STORED / f"{commit}.lock", tmp_path / "vlmconv.lock"))
    expected = {name: ("converter",) * (name in DRIFTING[commit]) for name in before}
    for command in (vlmconv.check, vlmconv.build):
        assert {target.name: target.causes for target in command(tmp_path).targets} == expected
    assert [command(tmp_path).ok for command in (vlmconv.lock, vlmconv.build, vlmconv.check)] == [True] * 3
    after = read_lock(tmp_path / "vlmconv.lock")
    assert {name for name in before if after[name].sha256 != before[name].sha256} == DRIFTING[commit]
