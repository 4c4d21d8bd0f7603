"""Run under another transformers: each model in memory must give the bytes of its own save in the folder given."""

import json
import sys
from pathlib import Path

import torch
import transformers

import vlmconv

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
TEXT = SIZES | {"vocab_size": 40, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
VIT = SIZES | {"image_size": 56, "patch_size": 14}
QWEN = {"depth": 2, "num_heads": 2, "hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 32, "patch_size": 14}
MROPE = {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
PROCESSOR = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}

#: The tower's settings, and the model's others.
MODELS = {
    "Llava": (VIT | {"model_type": "clip_vision_model"}, {}),
    "Gemma3": (VIT, {"mm_tokens_per_image": 4}),
    "Mistral3": (VIT | {"model_type": "pixtral", "head_dim": 16, "image_break_token_id": 12}, {}),
    "Idefics3": (VIT, {"pad_token_id": 0}),
    "InternVL": (VIT, {}),
    "Qwen2VL": ({"depth": 2, "num_heads": 2, "embed_dim": 32, "hidden_size": 32}, {"text_config": TEXT | MROPE}),
    "Qwen2_5_VL": (QWEN | {"fullatt_block_indexes": [1]}, {"text_config": TEXT | MROPE}),
    "Qwen3VL": (QWEN | {"deepstack_visual_indexes": [0]}, {"text_config": TEXT | MROPE}),
}


def compare(name, tower, others, folder):
    config = getattr(transformers, f"{name}Config")(
        **{"vision_config": dict(tower), "text_config": dict(TEXT)} | others
    )
    model = getattr(transformers, f"{name}ForConditionalGeneration")(config)
    for parameter in model.parameters():
        parameter.data.normal_()
    held = vlmconv.convert(model, folder / "held.gguf", processor=PROCESSOR).path
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    assert held.read_bytes() == vlmconv.convert(folder, folder / "saved.gguf").path.read_bytes(), name


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, (tower, others) in MODELS.items():
        compare(name, tower, others, Path(sys.argv[1], name))
