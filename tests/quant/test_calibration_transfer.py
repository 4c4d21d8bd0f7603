"""A calibration applies to every form of its tower, and to no other weights.

`released/` holds what those commits saved for the LLaVA fixture, from two passes over one generated image.
"""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import vlmconv
from testkit.families.deepseek_ocr import CLIP_L
from testkit.families.glm_asr import GLM
from testkit.families.llava import LLAVA
from testkit.families.omni import OMNI25
from testkit.harness import audio
from tests.encoders.files import write_sound
from tests.quant.helpers import error
from vlmconv.mmproj.types import Role
from vlmconv.pipeline.planning import draft_source
from vlmconv.projectors.graphs import roles
from vlmconv.quant.blocks import LAYOUTS
from vlmconv.quant.calibration_file import Calibration, fingerprints
from vlmconv.quant.calibration_transfer import transferred
from vlmconv.quant.conditioning import Rewrites
from vlmconv.quant.gptq import Inputs

RELEASED = sorted(Path(__file__).with_name("released").iterdir())
each_released = pytest.mark.parametrize("saved", RELEASED, ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return LLAVA(tmp_path_factory.mktemp("llava"))


def assert_applies(saved, source, folder, media=(), **options):
    exact = vlmconv.convert(source, folder / "f16.gguf", outtype="f16", **options).path
    plain = vlmconv.quantize(exact, folder / "plain.gguf", outtype="q4_1").path
    tuned = vlmconv.convert(source, folder / "tuned.gguf", outtype="q4_1", calibrate=saved, **options)
    assert tuned.plan.metadata["vlmconv.calibration"].value == hashlib.sha256(saved.read_bytes()).hexdigest()
    assert not any("no calibration input" in warning for warning in tuned.plan.warnings)
    assert error(tuned.path, exact, *media) < 0.95 * error(plain, exact, *media)
    vlmconv.quantize(exact, calibrate=saved, dry_run=True)


@each_released
@pytest.mark.parametrize("exact_clip", [True, False])
def test_a_released_calibration_applies_with_and_without_added_blocks(saved, exact_clip, llava, tmp_path):
    assert_applies(saved, llava, tmp_path, exact_clip=exact_clip)


@each_released
def test_it_is_refused_for_other_weights(saved, tmp_path):
    other = replace(LLAVA, values={**LLAVA.values, r"1\.mlp\.fc2\.weight": np.negative})(tmp_path)
    with pytest.raises(vlmconv.UsageError, match="other weights"):
        vlmconv.plan(other, outtype="q4_1", calibrate=saved)


@pytest.mark.parametrize(("array", "byte"), [("rms", 3), ("fold", 3), ("order", 0)])
def test_gross_damage_shows_without_a_checksum(array, byte, llava, tmp_path):
    data = bytearray(RELEASED[0].read_bytes())
    length = int.from_bytes(data[:8], "little")
    entry = next(entry for name, entry in json.loads(data[8 : 8 + length]).items() if name.startswith(array))
    data[8 + length + entry["data_offsets"][0] + byte] ^= 32
    (tmp_path / "damaged").write_bytes(data)
    with pytest.raises(vlmconv.FormatError, match="is damaged"):
        vlmconv.plan(llava, outtype="q4_1", calibrate=tmp_path / "damaged")


@pytest.mark.parametrize("write", [GLM, OMNI25.write], ids=["glm-asr", "qwen2.5-omni"])
def test_one_of_the_plain_tower_applies_to_wider_heads(write, tmp_path, brief):
    source, saved, options = write(tmp_path / "model"), tmp_path / "saved", {"only": "audio", "accept": "all"}
    write_sound(tmp_path / "sound.wav", audio(4).samples * (20000 / 32767))
    vlmconv.plan(source, outtype="q4_1", calibrate=tmp_path, save_calibration=saved, runtime="plain", **options)
    assert_applies(saved, source, tmp_path, [audio(3, seed=4)], **options)


def test_statistics_follow_their_columns_into_a_wider_tower(tmp_path):
    """DeepSeek-OCR is too slow to measure here, so each column's statistic is its first weight."""
    source = CLIP_L(tmp_path)
    plain, wider = (draft_source(source, options)[0] for options in ({"runtime": "plain"}, {}))

    def first_rows(draft):
        names = (name for name, role in roles(draft.metadata, draft.tensors).items() if role is Role.MATRIX)
        return {name: np.abs(draft.tensors[name].floats(0, draft.tensors[name].shape[-1])) for name in names}

    inputs = {name: Inputs(row, np.zeros((len(row), 1), np.float16)) for name, row in first_rows(plain).items()}
    folds = Rewrites(folds={"v.blk.0.ln1": np.full(plain.tensors["v.blk.0.ln1.weight"].size, 2, np.float32)})
    errors = {name: dict.fromkeys(LAYOUTS, 1.0) for name in inputs}
    calibration = Calibration(tuple(fingerprints(plain, inputs)), folds, inputs, errors)
    moved = transferred(calibration, wider)
    assert not calibration.suits(wider) and moved.digest == calibration.digest
    assert set(moved.rewrites.folds["v.blk.2.ln1"]) == {1, 2}
    expected = first_rows(wider)
    expected["mm.model.fc.weight"][-1] = 0  # An added column that reads SAM's mean has no statistics.
    np.testing.assert_equal({name: each.rms for name, each in moved.inputs.items()}, expected)
