"""Loading only the tower must give the model that transformers itself would load, whatever names it saved under."""

import numpy as np
import pytest
import torch
import transformers

from testkit.families.smolvlm import SMOLVLM
from testkit.harness import without
from vlmconv.core.errors import SourceError
from vlmconv.sources import open_checkpoint
from vlmconv.verification.references import find_references
from vlmconv.verification.references.base import Reference, rows_of

TEXT = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER = {**TEXT, "num_hidden_layers": 2, "image_size": 16, "patch_size": 4}
MODELS = {
    "position ids and older names": (
        "LlavaForConditionalGeneration",
        {"vision_config": TOWER | {"model_type": "clip_vision_model"}},
        ("model.vision_tower", "model.multi_modal_projector"),
        {"pixel_values": (1, 3, 16, 16)},
    ),
    "rotary frequencies": (
        "Qwen2VLForConditionalGeneration",
        {"vision_config": {"depth": 2, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 4}},
        ("model.visual",),
        {"pixel_values": (16, 96), "image_grid_thw": torch.tensor([[1, 4, 4]])},
    ),
    "fused and permuted tensors": (
        "Kimi_K25ForConditionalGeneration",
        {"vision_config": TOWER, "projection_hidden_size": 32, "text_config": TEXT | {"model_type": "llama"}},
        ("model.vision_tower", "model.mm_projector"),
        {"pixel_values": (16, 3, 4, 4), "image_grid_thw": torch.tensor([[1, 4, 4]])},
    ),
}


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("kind", MODELS)
def test_equals_the_saved_model(tmp_path, kind, original_names):
    name, settings, paths, shapes = MODELS[kind]
    torch.manual_seed(0)
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**{"text_config": dict(TEXT)} | settings)).eval()
    model.save_pretrained(tmp_path, save_original_format=original_names)
    inputs = {key: torch.randn(value) if isinstance(value, tuple) else value for key, value in shapes.items()}

    class Loaded(Reference):
        model_class, parts = name, paths

    reference = Loaded(open_checkpoint(tmp_path))
    with torch.inference_mode():
        assert np.array_equal(reference.embed(inputs), rows_of(model.get_image_features(**inputs)))
    assert all(parameter.is_meta for parameter in reference.model.model.language_model.parameters())


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (without("layers.1.mlp.fc2.bias"), r"lacks tensors.*layers\.1\.mlp\.fc2\.bias"),
        (lambda tensors: tensors | {"vision_model.post_layernorm.bias": torch.zeros(3)}, r"shape \[3\].*\[64\]"),
    ],
)
def test_is_strict(tmp_path, layout, message):
    reference = find_references(open_checkpoint(SMOLVLM.laid_out(layout)(tmp_path)))["vision"]
    with pytest.raises(SourceError, match=message):
        reference.count(reference.default_input())


def test_a_large_tower_holds_one_block_at_a_time(smol, monkeypatch):
    whole, lean = smol.references["vision"], find_references(open_checkpoint(smol.source))["vision"]
    inputs = whole.preprocess(whole.default_input())
    expected = whole.embed(inputs)
    monkeypatch.setattr("vlmconv.verification.references.loading.RESIDENT_BYTES", 0)
    assert np.array_equal(lean.embed(inputs), expected)
    assert all(parameter.is_meta for block in lean.blocks() for parameter in block.parameters())


def test_a_config_cannot_choose_kernels_or_precision(tmp_path):
    changes = {"vision_config._attn_implementation": "flash_attention_2", "vision_config.dtype": "bfloat16"}
    model = find_references(open_checkpoint(SMOLVLM.but(changes)(tmp_path)))["vision"].model
    assert {parameter.dtype for parameter in model.vision_model.parameters()} == {torch.float32}
    assert model.vision_model.config._attn_implementation == "sdpa"
