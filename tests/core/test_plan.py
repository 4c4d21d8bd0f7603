import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vlmconv
from testkit.support import BLOCK, Editable


def problems(tiny, **options):
    with pytest.raises(vlmconv.PlanError) as caught:
        vlmconv.plan(tiny.save(), **options)
    return caught.value.problems


def test_a_plan_is_frozen_and_predicts_the_file(tiny, tmp_path):
    plan = vlmconv.plan(tiny.save(), outtype="q8_0")
    assert plan.size == vlmconv.convert(tiny.folder, tmp_path, outtype="q8_0").path.stat().st_size
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.outtype = "f16"
    with pytest.raises(TypeError):
        plan.metadata["x"] = 1


def test_problems_are_reported_together(tiny):
    tiny.tensors[f"{BLOCK}.mlp.fc3.weight"] = tiny.tensors.pop(f"{BLOCK}.mlp.fc2.weight")
    tiny.tensors["mlp1.1.bias"] = np.ones(7, np.float32)
    tiny.tensors[f"{BLOCK}.norm1.weight"] = np.ones(64, np.int32)
    tiny.config["ps_version"] = "v1"
    found = problems(tiny)
    assert len(found) == 5, found
    for part in ("ps_version is 'v1'", "no rule for tensor", f"{BLOCK}.mlp.fc2.weight is missing", "[7]", "I32"):
        assert any(part in problem for problem in found), part


def test_absent_settings_are_reported_together_with_their_flag(tiny):
    tiny.tower["hidden_size"] = "wide"
    (tiny.save() / "preprocessor_config.json").unlink()
    with pytest.raises(vlmconv.PlanError) as refusal:
        vlmconv.plan(tiny.folder)
    assert len(refusal.value.problems) == 3
    found = str(refusal.value)
    for part in ("vision_config.hidden_size is 'wide'", "--set image_mean=VALUE", "--set image_std=VALUE"):
        assert part in found


def test_a_published_value_comes_before_the_default_with_a_warning(tiny):
    del tiny.processor["image_mean"]
    plan = vlmconv.plan(tiny.save())
    assert plan.metadata["clip.vision.image_mean"].plain() == [0.485, 0.456, 0.406]
    assert sum("published checkpoints" in line and "image_mean" in line for line in plan.warnings) == 1


def test_a_number_for_a_flag_is_read_as_python_reads_it(tiny):
    tiny.processor["do_normalize"] = 0
    assert vlmconv.plan(tiny.save()).metadata["clip.vision.image_std"].plain() == [1, 1, 1]
    tiny.processor["do_normalize"] = "false"
    assert "do_normalize is 'false', but must be true or false" in problems(tiny)[0]


def test_another_size_of_the_processor_is_warned_of(tiny):
    tiny.processor["size"] = {"shortest_edge": 500}
    assert any("size.shortest_edge 500" in line for line in vlmconv.plan(tiny.save()).warnings)


def test_all_defaults_share_one_note(tiny):
    del tiny.tower["layer_norm_eps"], tiny.config["downsample_ratio"]
    (note,) = vlmconv.plan(tiny.save(), runtime="plain").notes
    assert "vision_config.layer_norm_eps" in note and "1e-06" in note and "downsample_ratio=0.5" in note


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("intermediate_size", 128, r"ffn_up.weight .* has shape \[96, 64\], but the settings imply \[128, 64\]"),
        ("num_hidden_layers", 3, "layers.2.norm1.weight is missing"),
        ("num_hidden_layers", 1, "layers.1.* this graph does not read"),
        ("num_hidden_layers", 10**9, "from 1 to 1024"),
        ("num_attention_heads", 5, "among 5 heads"),
        ("qkv_bias", False, "the config rules it out"),
        ("hidden_act", "relu", "'relu', but must be one of gelu"),
        ("image_size", [56, 28], "square"),
    ],
)
def test_a_config_that_contradicts_the_weights(tiny, key, value, message):
    tiny.tower[key] = value
    with pytest.raises(vlmconv.PlanError, match=message):
        vlmconv.plan(tiny.save())


def test_the_text_width_is_checked(tiny):
    tiny.config["llm_config"]["hidden_size"] = 192
    assert any("imply [192, 160]" in problem for problem in problems(tiny))


def test_one_absent_bias_among_blocks(tiny):
    del tiny.tensors[f"{BLOCK}.attn.proj.bias"]
    assert problems(tiny) == (f"tensor {BLOCK}.attn.proj.bias is missing (needed as v.blk.1.attn_out.bias)",)


def test_two_tensors_with_one_name(tiny):
    tiny.tensors["multi_modal_projector.linear_1.bias"] = tiny.tensors["mlp1.1.bias"]
    assert "two tensors would become mm.model.mlp.1.bias" in problems(tiny)[0]


def test_no_tower_shows_what_is_there(tiny):
    tiny.tensors = {f"eyes.{name}": values for name, values in tiny.tensors.items()}
    assert "(found: eyes)" in problems(tiny)[0]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": ["Qwen3TTSForConditionalGeneration"]}, "makes speech or music.*convert_hf_to_gguf"),
        ({"architectures": ["InternLVChatModel"], "vision_config": {"a": 1}}, "neither .* InternVLChatModel"),
        ({"architectures": ["LlamaForCausalLM"], "model_type": "llama"}, "also hold vision_model.*--base"),
        ({"architectures": ["Phi3VForCausalLM"], "img_processor": {"name": "clip"}}, r"'Phi3VForCausalLM'\. `vlmconv"),
        ({"architectures": ["HfMoondream"], "config": {}}, "neither vlmconv nor"),
        ({"architectures": ["WhisperForConditionalGeneration"], "num_mel_bins": 80}, "whisper.cpp runs it"),
        ({}, "neither architectures nor model_type"),
    ],
)
def test_an_unknown_architecture(tiny, config, message):
    tiny.config = config
    with pytest.raises(vlmconv.PlanError, match=message):
        vlmconv.plan(tiny.save())


def test_a_text_only_model_needs_no_mmproj(tiny):
    tiny.config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    tiny.tensors = {"model.embed_tokens.weight": np.ones((4, 4), np.float32)}
    assert "is a text-only model" in problems(tiny)[0]


def test_a_setting_without_effect_is_refused(tiny):
    assert "Did you mean 'vision_config.layer_norm_eps'" in problems(tiny, set={"vision_config.layernorm_eps": 1})[0]


def test_rescaling_is_folded_into_mean_and_std(tiny):
    tiny.processor |= {"rescale_factor": 1 / 127.5}
    metadata = vlmconv.plan(tiny.save()).metadata
    mean, std = (np.array(metadata[f"clip.vision.image_{key}"].value) for key in ("mean", "std"))
    expected = (200 / 127.5 - np.array(tiny.processor["image_mean"])) / tiny.processor["image_std"]
    np.testing.assert_allclose((200 / 255 - mean) / std, expected, rtol=1e-6)


def test_unknown_options_and_encoders(tiny):
    with pytest.raises(vlmconv.UsageError, match="Did you mean 'outtype'"):
        vlmconv.plan(tiny.save(), out_type="f16")
    with pytest.raises(vlmconv.UsageError, match="no audio encoder"):
        vlmconv.plan(tiny.folder, only="audio")


ODD = st.sampled_from([0, -1, 1, 3, 2**31, 1e300, 1e-300, 0.5, float("nan"), "", "x", [], [0], [1, 2], {}, True, None])


@given(st.data())
def test_any_setting_gives_a_plan_or_a_clear_error(tmp_path_factory, data):
    tiny = Editable(tmp_path_factory.getbasetemp() / "odd")
    for _ in range(data.draw(st.integers(1, 3))):
        section = data.draw(st.sampled_from([tiny.config, tiny.tower, tiny.processor]))
        section[data.draw(st.sampled_from(sorted(section)))] = data.draw(ODD)
    try:
        assert len(vlmconv.plan(tiny.save()).tensors) > 20
    except vlmconv.PlanError as error:
        assert error.problems
