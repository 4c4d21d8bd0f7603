"""Weight files beside those that are read: each is harmless, or is named."""

import argparse

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from tests.sources.kit import CONFIG, adapter, assert_tower, review, save, save_sharded, weights, write_json
from vlmconv.core.errors import SourceError
from vlmconv.sources import limits, open_checkpoint
from vlmconv.sources.files import Folder
from vlmconv.sources.shards import peek

TEXT = {name: values for name, values in weights(2).items() if name.startswith(("layers", "embed"))}
TRAINED = {name: values for name, values in weights(1).items() if name not in TEXT}
JUNK = b"neither a pickle nor safetensors"


def as_torch(tensors):
    return {name: torch.from_numpy(values) for name, values in tensors.items()}


def put(folder, path, content):
    """`content` in the format that the path's suffix stands for."""
    file = folder / path
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        file.write_bytes(content)
    elif file.suffix == ".safetensors":
        save(file.parent, content, None, file.name)
    elif file.suffix == ".npz":
        np.savez(file, **content)
    elif file.suffix == ".ckpt":
        torch.save({"epoch": 3, "arguments": argparse.Namespace(lr=1), "state_dict": as_torch(content)}, file)
    else:
        torch.save(as_torch(content), file, _use_new_zipfile_serialization=file.suffix != ".pth")
    return folder


@pytest.fixture(params=["source", "adapter", "--lora"])
def opened(request, tmp_path):
    """A folder in one of its roles, and a function that reviews it."""
    base = save(tmp_path / "base")
    if request.param == "source":
        return save_sharded(tmp_path / "out"), lambda: review(open_checkpoint(tmp_path / "out"))
    folder = adapter(tmp_path / "out", base_model_name_or_path=str(base))
    source, lora = (base, [folder]) if request.param == "--lora" else (folder, [])
    return folder, lambda: review(open_checkpoint(source, lora=lora))


LOST = {
    "tower.safetensors": TRAINED,
    "more.bin": {f"base_model.model.{name}": values for name, values in TRAINED.items()},
    "ema.pt": {f"shadow.backbone.{name}": values for name, values in TRAINED.items()},
    "early.pth": TRAINED,
    "last.ckpt": TRAINED,
    "arrays.npz": TRAINED,
    "one/two/part.safetensors": {"blocks.0.fc.weight": TRAINED["visual.blocks.0.fc.weight"]},
    "projector.pt": {"linear.weight": TRAINED["projector.weight"]},
    "scales.safetensors": {"visual.blocks.0.fc.weight_scale": np.ones(1, np.float32)},
    "second/adapter_model.safetensors": weights(3, {"visual.blocks.0.fc.lora_A.weight": (2, 8)}),
    "sampler.pt": TRAINED,
    "merged_projector/weights.safetensors": {"projector.weight": TRAINED["projector.weight"]},
    "extra.pt": weights(0, {"gate.weight": (6, 6)}),
    "parts/damaged.safetensors": JUNK,
    "vision.bin": JUNK,
    "pointer.pt": b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("path", LOST)
def test_a_file_that_may_hold_a_trained_tower_is_named(opened, path):
    folder, reviewed = opened
    put(folder, path, LOST[path])
    [problem] = reviewed().problems
    assert path in problem


def test_what_trainers_and_publishers_leave_beside_a_model_is_harmless(opened):
    folder, reviewed = opened
    state = ["optimizer.pt", "scheduler.pt", "rng_state_3.pth", "training_args.bin", "random_states_0.pkl", "scaler.pt"]
    state += ["global_step9/mp_rank_00_model_states.pt", "pytorch_model_fsdp_0/__0_0.distcp", "data/train.bin"]
    exports = ["onnx/vision_encoder.onnx", "openvino_vision_model.bin", "mmproj-f16.gguf", "flax_model.msgpack"]
    for path in (*state, *exports, "original/consolidated.00.pth", "spk_dict.pt", "value_head.safetensors"):
        put(folder, path, JUNK)
    for path in ("checkpoint-5/model.safetensors", "merged/model.safetensors", "last-checkpoint/vit.pt"):
        put(folder, path, weights(1) if "merged" in path else TRAINED)
    for step in ("checkpoint-5", "last-checkpoint"):
        write_json(folder / step / "trainer_state.json", {})
    torch.save({"state": {name: {"exp_avg": v} for name, v in as_torch(TRAINED).items()}}, folder / "optimizer.bin")
    put(folder, "text.safetensors", TEXT)
    put(folder, "copy.pt", weights())
    put(
        folder,
        "narrow.safetensors",
        {name: values.astype(np.float16) for name, values in weights().items() if name in TRAINED},
    )
    save(folder, weights(0, {"rms/mm.0.weight": (6,)}), None, "calibration.safetensors", {"vlmconv.calibration": "{}"})
    torch.save({"loss": [1.5, 0.5]}, folder / "history.pt")
    (folder / "loop").symlink_to(folder)
    findings = reviewed()
    assert (findings.problems, findings.warnings) == ([], [])


@pytest.mark.parametrize("path", ["pytorch_model.bin", "model-00001-of-00002.safetensors", "mm_projector.bin"])
@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("small", [0, limits.MIB])
def test_a_second_set_of_weights_must_be_a_copy(tmp_path, hub, monkeypatch, path, remote, small):
    monkeypatch.setattr("vlmconv.sources.unused_files._SMALL_FILE", small)
    folder = save_sharded(tmp_path / "model")
    source = "someone/model" if remote else str(folder)
    for seed in (0, 1):
        hub.publish("someone/model", put(folder, path, weights(seed)))
        assert [path in problem for problem in review(open_checkpoint(source)).problems] == [True] * seed
    findings = review(open_checkpoint(f"{source}/model-00001-of-00003.safetensors"))
    assert not findings.problems
    assert path in findings.warnings[0]


def test_llavas_own_projector_file_yields_to_its_full_weights(tmp_path):
    put(save(tmp_path, config=CONFIG | {"mm_vision_tower": "clip"}), "mm_projector.bin", TRAINED)
    findings = review(open_checkpoint(tmp_path))
    assert not findings.problems
    assert "mm_projector.bin" in findings.warnings[0]


def test_foreign_tensors_stop_a_run_only_where_the_tower_comes_from_elsewhere(tmp_path):
    foreign = weights(0, {"decoder.conv.weight": (2, 2)})
    checkpoint = open_checkpoint(put(save(tmp_path / "model"), "speech.pt", foreign))
    assert "speech.pt" in review(checkpoint).warnings[0]
    assert tmp_path / "model" / "speech.pt" not in checkpoint.local_inputs()
    lora = put(adapter(tmp_path / "lora"), "speech.pt", foreign)
    put(lora, "predictions.npz", weights(0, {"logits": (3,)}))
    [problem] = review(open_checkpoint(tmp_path / "model", lora=[lora])).problems
    assert "speech.pt" in problem
    assert "predictions" not in problem


def test_an_adapter_whose_config_names_the_tower_may_have_other_saves(tmp_path):
    folder = put(adapter(tmp_path / "out"), "global_step9/mp_rank_00_model_states.pt", TRAINED)
    checkpoint = open_checkpoint(folder, base=save(tmp_path / "text", TEXT)).with_tower(save(tmp_path / "clip").name)
    assert not review(checkpoint).problems


def test_folders_that_are_in_use_are_no_leftovers(tmp_path):
    lora = adapter(save(tmp_path) / "lora")
    assert f"add --lora {lora}" in review(open_checkpoint(tmp_path)).problems[0]
    assert not review(open_checkpoint(tmp_path, lora=[lora], base=save(tmp_path / "base", weights(1)))).problems


def test_files_beyond_the_limit_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNUSED_FILES", 1)
    put(put(save(tmp_path), "a.safetensors", TEXT), "b.safetensors", TRAINED)
    assert "1 more weight file" in review(open_checkpoint(tmp_path)).problems[0]


OTHER_FORMS = {
    "global_step9/zero_pp_rank_0_mp_rank_00_model_states.pt": ({}, "DeepSpeed.*zero_to_fp32"),
    "global_step9/mp_rank_00_model_states.pt": (TRAINED, "DeepSpeed.*zero_to_fp32"),
    "pytorch_model_fsdp_0/__0_0.distcp": (JUNK, "FSDP.*accelerate merge-weights"),
    "pytorch_model_fsdp.bin": (TRAINED, "FSDP.*Name that file"),
    "model_world_size_2_rank_0.pt": (TRAINED, "FSDP.*model_merger"),
    "checkpoint-5/model.safetensors": (TRAINED, "checkpoint-5"),
    "model.ckpt": (TRAINED, "model.ckpt"),
    "weights.npz": (TRAINED, "weights.npz"),
    "onnx/vision_encoder.onnx": (JUNK, "vision_encoder.onnx"),
    "mmproj-f16.gguf": (b"GGUF", "mmproj-f16.gguf"),
}


@pytest.mark.parametrize("path", OTHER_FORMS)
def test_a_base_never_stands_in_for_a_tower_in_another_form(tmp_path, path):
    content, message = OTHER_FORMS[path]
    folder, base = put(tmp_path / "out", path, content), save(tmp_path / "base")
    write_json(folder / "config.json", CONFIG)
    with pytest.raises(SourceError, match=message):
        review(open_checkpoint(folder))
    for has_text in (False, True):
        [problem] = review(open_checkpoint(save(folder, TEXT) if has_text else folder, base=base)).problems
        assert path in problem


def test_a_text_models_run_takes_its_tower_from_the_base(tmp_path):
    folder = save(tmp_path / "out", TEXT, {"hidden_size": 5})
    put(folder, "checkpoint-5/model.safetensors", TEXT)
    put(folder, "pytorch_model_fsdp_0/__0_0.distcp", JUNK)
    put(folder, "text.gguf", b"GGUF llama.block_count")
    put(folder, "mmproj.gguf", b"GGUF clip.has_vision_encoder vlmconv.vision.family")
    findings = review(open_checkpoint(folder, base=save(tmp_path / "base")))
    assert (findings.problems, findings.warnings) == ([], [])


@pytest.mark.parametrize("rename", [lambda name: f"backbone.{name}", lambda name: name.partition(".")[2]])
def test_a_base_never_stands_in_for_a_tower_with_more_or_fewer_prefixes(tmp_path, rename):
    folder = save(tmp_path / "out", TEXT | {rename(name): values for name, values in TRAINED.items()})
    [problem] = review(open_checkpoint(folder, base=save(tmp_path / "base"))).problems
    assert "two candidate towers" in problem


@pytest.mark.parametrize("remote", [False, True])
def test_a_second_copy_is_compared_in_full_and_on_the_hub_in_each_matrix(tmp_path, hub, monkeypatch, remote):
    monkeypatch.setattr("vlmconv.sources.unused_files._SMALL_FILE", 0)
    tower = weights(shapes={f"visual.blocks.{number}.qkv.weight": (384, 128) for number in range(6)})
    folder, name = save(tmp_path / "model", tower), "visual.blocks.2.qkv.weight"
    for rows in (slice(0), slice(128, 256), slice(256, 384), *([] if remote else [slice(77, 78)])):
        trained = tower[name].copy()
        trained[rows] *= 1.01
        hub.publish("someone/model", put(folder, "second.pt", tower | {name: trained}))
        hub.requests.clear()
        assert len(review(open_checkpoint("someone/model" if remote else folder)).problems) == bool(rows.stop)
        assert sum(request.sent for request in hub.requests) < 384 * 128 * 4 * 2


def test_a_part_of_the_tower_under_names_like_the_text_models(tmp_path):
    tower = weights(shapes={"visual.encoder.layers.0.fc.weight": (6, 8)})
    folder = save(tmp_path / "model", tower | TEXT)
    assert not review(open_checkpoint(put(folder, "a.pt", weights(1, {"layers.0.fc.weight": (5, 5)})))).problems
    assert (
        "a.pt" in review(open_checkpoint(put(folder, "a.pt", weights(1, {"layers.0.fc.weight": (6, 8)})))).problems[0]
    )
    (folder / "a.pt").unlink()
    lora = adapter(tmp_path / "lora", {"layers.0.fc.lora_A.weight": (2, 8), "layers.0.fc.lora_B.weight": (6, 2)})
    assert "match nothing" in review(open_checkpoint(folder, lora=[lora])).problems[0]


def test_full_weights_in_an_adapters_folder_must_be_its_base_or_its_merge(tmp_path):
    base, lora = save(tmp_path / "base"), adapter(tmp_path / "lora")
    merged = {
        name: tensor.numpy().astype(np.float16) for name, tensor in open_checkpoint(base, lora=[lora]).tensors.items()
    }
    for tensors, count in ((weights(), 0), (merged, 0), (weights(1), 1)):
        assert len(review(open_checkpoint(base, lora=[put(lora, "model.safetensors", tensors)])).problems) == count


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_an_ungathered_save_is_one_problem(tmp_path, file):
    checkpoint = open_checkpoint(put(tmp_path, file, dict.fromkeys(TRAINED, np.empty(0, np.float32))))
    messages = set()
    for name in TRAINED:
        with pytest.raises(SourceError, match=r"ZeRO-3.*zero_to_fp32") as raised:
            checkpoint.tensors[name]
        messages.add(str(raised.value))
    assert len(messages) == 1


def test_other_traces_of_a_save_that_was_not_gathered(tmp_path):
    base = save(tmp_path / "base")
    empty = put(adapter(tmp_path / "lora"), "adapter_model.safetensors", {})
    assert "ZeRO-3" in review(open_checkpoint(base, lora=[empty])).problems[0]
    assert "ZeRO-3" in review(open_checkpoint(save(tmp_path / "empty", {}), base=base)).problems[0]
    with pytest.raises(SourceError, match=r"flattened.*FSDP"):
        review(open_checkpoint(save(tmp_path / "flat", weights(0, {"_flat_param": (9,)})), base=base))
    with pytest.raises(SourceError, match=r"flattened.*FSDP"):
        review(open_checkpoint(save(tmp_path / "part", weights(0, {"visual.blocks.0.qkv.weight": (9,)}))))
    put(tmp_path / "zero", "global_step9/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", JUNK)
    assert "DeepSpeed" in review(open_checkpoint(tmp_path / "zero", base=base)).problems[0]


@pytest.mark.parametrize(
    "file", ["non_lora_trainables.bin", "non_lora_state_dict.bin", "vit.safetensors", "mm_projector.bin"]
)
def test_what_was_trained_in_full_beside_an_adapter_is_merged(tmp_path, file):
    base, folder = save(tmp_path / "base"), adapter(tmp_path / "out", base_model_name_or_path="base")
    down, up = load_file(folder / "adapter_model.safetensors").values()
    put(folder, file, {f"base_model.model.{name}".replace("fc.", "fc.base_layer."): v for name, v in TRAINED.items()})
    expected = TRAINED | {"visual.blocks.0.fc.weight": TRAINED["visual.blocks.0.fc.weight"] + 1.5 * up @ down}
    for checkpoint in (open_checkpoint(folder), open_checkpoint(base, lora=[folder])):
        for name, values in expected.items():
            np.testing.assert_allclose(checkpoint.tensors[name].numpy(), values, atol=1e-6)
        assert not review(checkpoint).problems


def test_a_dump_of_all_parameters_may_repeat_a_module_that_peft_saved(tmp_path):
    folder = adapter(tmp_path / "out", {"base_model.model.projector.weight": (5, 6)})
    [saved] = load_file(folder / "adapter_model.safetensors").values()
    dump = {"original_module": weights()["projector.weight"], "modules_to_save.default": saved}
    put(folder, "non_lora_state_dict.bin", {f"base_model.model.projector.{key}.weight": v for key, v in dump.items()})
    assert_tower(open_checkpoint(folder, base=save(tmp_path / "base")), weights() | {"projector.weight": saved})


def test_a_look_into_a_pickle_gives_its_values_and_runs_none_of_its_code(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    values = torch.randn(6, 4).bfloat16()
    state = {"a": values[2:], "b": {"c": torch.nn.Parameter(values.float())}, "strided": values.T, "marker": Marker()}
    torch.save({"module": state, "whole": torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False))}, tmp_path / "x.pt")
    held = peek(Folder(tmp_path), "x.pt")
    assert list(held) == ["a", "b.c", "strided", "whole.0.weight"]
    np.testing.assert_array_equal(held["a"].numpy(), values[2:].float())
    np.testing.assert_array_equal(held["b.c"].numpy(), values.float())
    np.testing.assert_array_equal(held["strided"].numpy(), values.T.float())
    assert not (tmp_path / "ran").exists()
