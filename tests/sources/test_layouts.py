"""The ways in which one model's weights and settings are spread over files and names."""

import json
import os
import shutil

import numpy as np
import pytest

from tests.sources.kit import CONFIG, INDEX, assert_tower, review, save, save_sharded, weights, write_json
from vlmconv.core.errors import SourceError, UsageError
from vlmconv.sources import open_checkpoint
from vlmconv.sources.names import canonical


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ("model.language_model.visual.blocks.0.w", "visual.blocks.0.w"),
        ("module._orig_mod.model.visual._orig_mod.blocks.0.w", "visual.blocks.0.w"),
        ("thinker.audio_tower.conv1.bias", "audio_tower.conv1.bias"),
        ("model.vision_tower.vision_tower.vision_model.encoder.w", "vision_tower.encoder.w"),
        ("vision_model.vision_model.encoder.w", "vision_model.encoder.w"),
        ("base_model.model.visual.fc.base_layer.weight", "visual.fc.weight"),
        ("visual.blocks.0._checkpoint_wrapped_module.w", "visual.blocks.0.w"),
        ("language_model.model.embed_tokens.weight", "embed_tokens.weight"),
        ("talker.model.embed_tokens.weight", "talker.model.embed_tokens.weight"),
        ("model.vision_model.transformer.layers.0.w", "vision_model.transformer.layers.0.w"),
        ("vlm.model.visual.blocks.0.w", "visual.blocks.0.w"),
        ("text_encoders.qwen25_7b.transformer.visual.blocks.0.w", "visual.blocks.0.w"),
        ("vision_model.base_model.model.encoder.w", "vision_model.encoder.w"),
        ("model.image_newline", "image_newline"),
        ("models.my_base_layer.w", "models.my_base_layer.w"),
    ],
)
def test_canonical_names(stored, expected):
    assert canonical(stored) == expected


def test_no_published_index_has_two_tensors_with_one_canonical_name(published):
    indexes = sorted(published.glob("*/*.index.json"))
    assert indexes
    for index in indexes:
        names = json.loads(index.read_text())["weight_map"]
        assert len(set(map(canonical, names))) == len(names), index


def test_origin_keeps_the_stored_name_and_buffers_are_not_listed(tmp_path):
    stored = {f"model.{name}": values for name, values in weights().items()}
    checkpoint = open_checkpoint(save(tmp_path, stored | {"model.visual.position_ids": np.arange(4)}))
    assert_tower(checkpoint)
    assert checkpoint.tensors["projector.weight"].origin == "model.projector.weight"


def test_float64_is_narrowed(tmp_path):
    assert_tower(open_checkpoint(save(tmp_path, {name: v.astype(np.float64) for name, v in weights().items()})))


def test_two_candidate_towers_are_reported(tmp_path):
    checkpoint = open_checkpoint(save(tmp_path, weights() | {"model.projector.weight": np.ones((5, 6), np.float32)}))
    with pytest.raises(SourceError, match=r"two candidates.*'model.projector.weight' and 'projector.weight'"):
        checkpoint.tensors["projector.weight"]


def test_two_files_with_one_tensor_are_reported(tmp_path):
    save(tmp_path, file="a.safetensors")
    save(tmp_path, {"projector.weight": np.ones((5, 6), np.float32)}, file="b.safetensors")
    with pytest.raises(SourceError, match=r"in both .*a.safetensors and .*b.safetensors"):
        assert_tower(open_checkpoint(tmp_path))
    assert_tower(open_checkpoint(tmp_path / "a.safetensors"))


@pytest.mark.parametrize("count", [1, 2, 3, 6])
@pytest.mark.parametrize("indexed", [True, False])
def test_shards(tmp_path, count, indexed):
    save_sharded(tmp_path, count=count)
    if not indexed:
        (tmp_path / INDEX).unlink()
    checkpoint = open_checkpoint(tmp_path)
    assert_tower(checkpoint)
    assert not review(checkpoint).warnings


@pytest.mark.parametrize("resave", [save, lambda folder: save_sharded(folder, count=2)])
def test_an_index_whose_shards_are_gone_is_ignored(tmp_path, resave):
    old = save_sharded(tmp_path / "old")
    shutil.copy(old / INDEX, resave(tmp_path / "new"))
    checkpoint = open_checkpoint(tmp_path / "new")
    assert_tower(checkpoint)
    assert "stale" in review(checkpoint).notes[0]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda index: dict(zip(index, reversed(index.values()), strict=True)),
        lambda index: {f"model.{name}": shard for name, shard in index.items()},
        lambda index: {name: shard for name, shard in index.items() if not name.endswith("bias")},
        lambda index: index | {"visual.gone": index["projector.weight"]},
    ],
    ids=["moved", "renamed", "omitted", "invented"],
)
def test_headers_win_over_a_stale_index(tmp_path, spoil):
    save_sharded(tmp_path)
    write_json(tmp_path / INDEX, {"weight_map": spoil(json.loads((tmp_path / INDEX).read_text())["weight_map"])})
    checkpoint = open_checkpoint(tmp_path)
    assert_tower(checkpoint)
    assert "stale" in review(checkpoint).warnings[0]


def test_a_single_file_beside_shards_must_agree_with_them(tmp_path):
    save_sharded(save(tmp_path))
    assert not review(open_checkpoint(tmp_path)).problems
    save(tmp_path, weights(1))
    [problem] = review(open_checkpoint(tmp_path)).problems
    assert "model.safetensors and model-00001-of-00003.safetensors" in problem
    for file, seed in (("model.safetensors", 1), ("model-00002-of-00003.safetensors", 0), (INDEX, 0)):
        checkpoint = open_checkpoint(tmp_path / file)
        assert_tower(checkpoint, weights(seed))
        assert not review(checkpoint).problems


def test_shards_of_two_saves_without_an_index(tmp_path):
    save_sharded(save_sharded(tmp_path, weights(1), count=2))
    assert_tower(open_checkpoint(tmp_path))
    (tmp_path / INDEX).unlink()
    with pytest.raises(SourceError, match="shards of several saves"):
        open_checkpoint(tmp_path)
    assert_tower(open_checkpoint(tmp_path / "model-00001-of-00002.safetensors"), weights(1))


def test_the_config_goes_with_the_weights_when_mistrals_own_files_lie_beside_shards(tmp_path):
    save(save_sharded(tmp_path), weights(1), file="consolidated.safetensors")
    write_json(tmp_path / "params.json", {"dim": 5})

    def check(source, file, seed):
        checkpoint = open_checkpoint(source)
        assert checkpoint.config().file == file
        assert_tower(checkpoint, weights(seed))

    check(tmp_path, "config.json", 0)
    check(tmp_path / "params.json", "params.json", 1)
    check(tmp_path / "consolidated.safetensors", "params.json", 1)
    for shard in tmp_path.glob("model-*"):
        shard.unlink()
    check(tmp_path, "params.json", 1)


@pytest.mark.parametrize(
    "mark",
    [
        {"metadata": {"format": "mlx"}},
        {"config": CONFIG | {"quantization": {"group_size": 64, "bits": 4}}},
        {"tensors": {"visual.patch.weight": np.ones((8, 14, 14, 3), np.float32)}},
        {"tensors": {"visual.patch.weight": np.ones((8, 2, 14, 14, 3), np.float32)}},
        {"tensors": {"visual.depthwise_conv1d.weight": np.ones((8, 5, 1), np.float32)}},
    ],
    ids=["header", "config", "conv2d", "conv3d", "depthwise"],
)
def test_an_mlx_save_is_refused(tmp_path, mark):
    with pytest.raises(SourceError, match="saved by MLX"):
        review(open_checkpoint(save(tmp_path, **mark)))


@pytest.mark.parametrize(
    "mark", [{"metadata": {"format": "mlx"}}, {"config": {"quantization": {"group_size": 64, "bits": 4}}}]
)
def test_a_text_only_mlx_save_takes_all_from_the_base(tmp_path, mark):
    text = save(tmp_path / "text", {"language_model.model.embed_tokens.weight": np.ones((11, 1), np.uint32)}, **mark)
    checkpoint = open_checkpoint(text, base=save(tmp_path / "base"))
    assert_tower(checkpoint)
    np.testing.assert_array_equal(checkpoint.tensors["embed_tokens.weight"].numpy(), weights()["embed_tokens.weight"])
    assert not review(checkpoint).problems
    with pytest.raises(SourceError, match="saved by MLX"):
        review(open_checkpoint(save(text, {"vision_tower.w": np.ones(1, np.float32)}, **mark), base=tmp_path / "base"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_as_editors_save_it(tmp_path, encoding):
    config = CONFIG | {"note": "模型", "limit": float("inf")}
    save_sharded(tmp_path, config=config)
    for file in (tmp_path / "config.json", tmp_path / INDEX):
        text = json.dumps(json.loads(file.read_text()), indent=1, ensure_ascii=False).replace("\n", "\r\n")
        file.write_bytes(text.encode(encoding))
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.config().data == config
    assert_tower(checkpoint)


def test_litter_links_odd_names_and_a_read_only_folder(tmp_path):
    blobs = save(tmp_path / "blobs", file="weights.safetensors")
    folder = tmp_path / "моя 模型 [v2]"
    folder.mkdir()
    for file in blobs.iterdir():
        (folder / file.name).symlink_to(os.path.relpath(file, folder))
        (folder / f"._{file.name}").write_bytes(b"\0\5\26\7")
    folder.chmod(0o555)
    before = sorted(folder.iterdir())
    for source in (folder, f"{folder}/", folder / "config.json", folder / "weights.safetensors"):
        checkpoint = open_checkpoint(source)
        assert_tower(checkpoint)
        assert checkpoint.name == folder.name
    assert sorted(folder.iterdir()) == before
    folder.chmod(0o755)


def test_local_inputs_are_the_files_consulted(tmp_path):
    (save(tmp_path) / "README.md").touch()
    checkpoint = open_checkpoint(tmp_path)
    assert_tower(checkpoint)
    assert checkpoint.local_inputs() == [tmp_path / "config.json", tmp_path / "model.safetensors"]


def test_processor_settings_in_either_form(tmp_path):
    save(tmp_path)
    assert not open_checkpoint(tmp_path).processor("image").found
    image = {"image_mean": [0.1, 0.2, 0.3], "size": {"height": 4, "longest_edge": None}}
    nested = {"patch_size": 2, "image_processor": image, "feature_extractor": {"n_fft": 400}}
    write_json(tmp_path / "processor_config.json", nested)
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.processor("image").data == checkpoint.processor("video").data == {"patch_size": 2, **image}
    assert checkpoint.processor("audio").data == {"patch_size": 2, "n_fft": 400}

    write_json(tmp_path / "preprocessor_config.json", {"image_mean": [0.5] * 3, "size": {"height": 4}})
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.processor("image").data["image_mean"] == [0.1, 0.2, 0.3]
    [warning] = review(checkpoint).warnings
    assert "disagree: image_processor.image_mean" in warning


def test_a_base_supplies_absent_configs_and_keys(tmp_path):
    base = save(tmp_path / "base", weights(1), CONFIG | {"audio_config": {"d_model": 3}})
    write_json(base / "preprocessor_config.json", {"image_std": 0.2, "max_pixels": 9})
    own = {"model_type": "toy", "vision_config": {"image_size": 56}, "audio_config": None}
    tuned = save(tmp_path / "tuned", config=own)
    checkpoint = open_checkpoint(tuned, base=base)
    assert checkpoint.config().data == own | {"vision_config": {"hidden_size": 8, "image_size": 56}}
    assert checkpoint.processor("image").data == {"image_std": 0.2, "max_pixels": 9}
    assert_tower(checkpoint)
    assert f"took preprocessor_config.json from {base}" in review(checkpoint).notes

    write_json(tuned / "preprocessor_config.json", {"size": {"longest_edge": 4}})
    assert open_checkpoint(tuned, base=base).processor("image").data == {"image_std": 0.2, "size": {"longest_edge": 4}}


def test_a_base_supplies_the_tower_of_a_text_only_save(tmp_path):
    base = save(tmp_path / "base", config=CONFIG | {"text_config": {"hidden_size": 5}})
    text = {"model.layers.0.fc.weight": np.ones((7, 7), np.float32)}
    checkpoint = open_checkpoint(
        save(tmp_path / "text", text, {"architectures": ["Llama"], "hidden_size": 7}), base=base
    )
    assert checkpoint.config().data["architectures"] == ["Toy"]
    assert_tower(checkpoint)
    findings = review(checkpoint)
    assert any("took 4 tensors" in note for note in findings.notes)
    assert "width 7" in findings.problems[0]


def test_a_base_does_not_patch_a_hole_in_a_tower(tmp_path):
    holed = {name: values for name, values in weights().items() if not name.endswith("bias")}
    assert_tower(open_checkpoint(save(tmp_path / "holed", holed), base=save(tmp_path / "base")), holed)


def test_a_base_does_not_replace_a_tower_under_other_names(tmp_path):
    renamed = {name.replace("visual", "vision_tower"): values for name, values in weights(1).items()}
    [problem] = review(open_checkpoint(save(tmp_path / "tuned", renamed), base=save(tmp_path / "base"))).problems
    assert "two candidate towers: vision_tower" in problem


def test_a_single_file_may_hold_the_tower_without_the_bases_outer_name(tmp_path):
    shapes = {"vision_tower.vision_model.fc.weight": (2, 3), "projector.weight": (5, 2)}
    own = {name.removeprefix("vision_tower."): values for name, values in weights(1, shapes).items()}
    file = save(tmp_path / "encoders", own, None, "one.safetensors") / "one.safetensors"
    checkpoint = open_checkpoint(file, base=save(tmp_path / "base", weights(0, shapes)))
    np.testing.assert_array_equal(checkpoint.tensors["vision_tower.fc.weight"].numpy(), own["vision_model.fc.weight"])
    assert not review(checkpoint, ("vision_tower", "projector")).problems


def test_a_tower_that_the_config_names(tmp_path):
    save(tmp_path / "clip")
    checkpoint = open_checkpoint(save(tmp_path / "llava", {"projector.weight": weights()["projector.weight"]}))
    assert checkpoint.base is None
    filled = checkpoint.with_tower("clip")
    assert_tower(filled)
    assert filled.base.name == "clip"
    assert filled.with_tower("other") is filled
    with pytest.raises(SourceError, match=r"'/gone/clip', which is not a folder.*--base"):
        checkpoint.with_tower("/gone/clip")


def test_settings_win_over_files(tmp_path):
    checkpoint = open_checkpoint(save(tmp_path), settings={"vision_config.image_size": 56, "image_mean": 0.5})
    assert checkpoint.config().data["vision_config"] == {"hidden_size": 8, "image_size": 56}
    assert checkpoint.processor("image").data["image_mean"] == 0.5
    with pytest.raises(UsageError, match="dotted name"):
        open_checkpoint(tmp_path, settings={"a..b": 1})
