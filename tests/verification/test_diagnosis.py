import numpy as np
import PIL.Image
import pytest

import vlmconv
from testkit.faults import FAULTS, zero
from testkit.harness import edited, image
from vlmconv.mmproj.metadata import u32


@pytest.mark.parametrize("family", ["smol", "intern"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_at_its_place(request, tmp_path, family, fault):
    bench, (edit, where, block, word) = request.getfixturevalue(family), FAULTS[fault]
    result = vlmconv.verify(edited(bench.file("f16"), tmp_path / "bad.gguf", edit), bench.source)
    (check,) = result.checks
    assert not result.passed
    assert (check.diagnosis.where, check.diagnosis.block) == (where, block), check
    assert word in check.diagnosis.message


def test_the_copy_passes_without_a_fault(smol, tmp_path):
    result = vlmconv.verify(edited(smol.file("f16"), tmp_path / "same.gguf", lambda *_: None), smol.source)
    (check,) = result.checks
    assert result.passed and check.diagnosis is None
    assert [stage.name for stage in check.correctness.stages] == [
        "preprocessing",
        "embeddings",
        "block 0",
        "block 1",
        "block 2",
    ]
    assert 0.99999 < check.delivery.min_cosine <= check.delivery.mean_cosine <= 1


def test_a_tall_photo_is_resized_alike_in_every_pillow(smol):
    resize = PIL.Image.Image.resize
    (check,) = smol.checks(smol.file(), [image(150, 700)], defaults=False)
    assert check.passed and check.correctness.stages[0].error < 1e-6
    assert PIL.Image.Image.resize is resize


def test_a_slight_difference_of_the_input_does_not_hide_a_fault(smol, tmp_path):
    file = edited(smol.file(), tmp_path / "bad.gguf", zero("v.blk.1.ffn_down.bias"))
    (check,) = vlmconv.verify(file, smol.source, set={"image_std": [0.211, 0.261, 0.311]}).checks
    assert check.correctness.stages[0].error > 2e-3
    assert check.diagnosis.block == 1


def test_a_wrong_token_count_is_blamed_on_preprocessing(smol, tmp_path):
    file = edited(
        smol.file(), tmp_path / "f.gguf", lambda keys, _: keys.update({"clip.vision.preproc_image_size": u32(96)})
    )
    (check,) = smol.checks(file)
    assert (check.delivery.tokens, check.delivery.model_tokens, check.delivery.residual_error) == (27, 36, None)
    assert check.diagnosis.where == "preprocessing"


def test_an_ignored_feature_layer_is_named(intern):
    (check,) = vlmconv.verify(intern.file(), intern.source, set={"vision_feature_layer": -2}).checks
    assert (check.diagnosis.block, "one too many" in check.diagnosis.message) == (2, True)


def test_another_models_width_is_named(smol, tmp_path):
    def narrow(_, tensors):
        tensors["mm.model.fc.weight"] = tensors["mm.model.fc.weight"][:128]

    (check,) = smol.checks(edited(smol.file(), tmp_path / "f.gguf", narrow))
    assert not check.passed
    assert "128 wide and the model's 160" in check.diagnosis.message


def test_values_that_are_not_numbers_fail(smol, tmp_path):
    file = edited(smol.file(), tmp_path / "f.gguf", lambda _, tensors: tensors["mm.model.fc.weight"].fill(np.nan))
    (check,) = smol.checks(file)
    assert not check.passed
    assert np.isfinite([check.delivery.residual_error, check.delivery.min_cosine, check.delivery.mean_cosine]).all()


@pytest.fixture
def letterboxed(tmp_path):
    PIL.Image.fromarray(image(112, 52).pixels).save(tmp_path / "wide.png")
    return tmp_path / "wide.png"


def test_a_known_difference_clears_a_sound_file(intern, letterboxed):
    (check,) = vlmconv.verify(intern.file(), intern.source, image=letterboxed).checks
    assert not check.passed
    assert [known.name for known in check.known_differences] == ["letterboxing"]
    assert check.diagnosis.where == "runtime" and "not at fault" in check.diagnosis.message


def test_a_known_difference_does_not_hide_a_fault(intern, letterboxed, tmp_path):
    file = edited(intern.file(), tmp_path / "bad.gguf", zero("v.blk.1.ffn_up.bias"))
    (check,) = vlmconv.verify(file, intern.source, image=letterboxed).checks
    assert (check.diagnosis.where, check.diagnosis.block) == ("block", 1)


def test_a_wrong_tile_limit_is_not_excused(intern, tmp_path):
    file = edited(
        intern.file(), tmp_path / "f.gguf", lambda keys, _: keys.update({"clip.vision.preproc_max_tiles": u32(2)})
    )
    (check,) = intern.checks(file, [image(112, 112)], defaults=False)
    assert check.diagnosis.where == "preprocessing"
