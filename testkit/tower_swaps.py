"""Trained towers under the projectors of families whose own weights are too large to fetch.

Trained weights have outliers and sharp attention, which amplify rounding far more than random ones do.
"""

import re
from dataclasses import dataclass

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from testkit.harness import Tiny

TEXT = {"hidden_size": 512, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}


@dataclass(frozen=True)
class Trained:
    """A layout that takes a tower's tensors from a repository. `rules` lead from the model's names to those there."""

    repository: str
    tower: str
    rules: dict

    def __call__(self, tensors):
        with safe_open(hf_hub_download(self.repository, "model.safetensors"), "pt") as file:
            return {name: self.fitted(file, name, tensor) for name, tensor in tensors.items()}

    def fitted(self, file, name, tensor):
        if not name.startswith(self.tower):
            return tensor
        for pattern, replacement in self.rules.items():
            name = re.sub(pattern, replacement, name)
        if name.endswith(("lambda_1", "lambda_2")):  # ViT has no layer scales.
            return torch.ones_like(tensor)
        trained = file.get_tensor(name).float()
        if name.endswith("position_embeddings") and trained.shape != tensor.shape:  # DINOv2's is for a larger image.
            grid = trained[:, 1:].unflatten(1, (37, 37)).permute(0, 3, 1, 2)
            grid = torch.nn.functional.interpolate(grid, 16, mode="bicubic").flatten(2).mT
            trained = torch.cat([trained[:, :1], grid], 1)
        return trained.reshape(tensor.shape)


def swapped(config, processor, trained):
    return Tiny({"config.json": config, "preprocessor_config.json": processor}, dtype=torch.float32).laid_out(trained)


def siglip_in(name, model_type, text_type, **settings):
    tower = {"model_type": "siglip_vision_model", "hidden_size": 768, "intermediate_size": 3072, "patch_size": 16,
             "num_hidden_layers": 12, "num_attention_heads": 12, "vision_use_head": False}  # fmt: skip
    config = {"architectures": [f"{name}ForConditionalGeneration"], "model_type": model_type, "vision_config": tower}
    pixels = {"image_processor_type": "SiglipImageProcessor", "image_mean": [0.5] * 3, "image_std": [0.5] * 3,
              "size": {"height": 224, "width": 224}, "resample": 2 if name == "Gemma3" else 3}  # fmt: skip
    trained = Trained("google/siglip-base-patch16-224", "vision_tower.", {"^vision_tower": "vision_model"})
    return swapped(config | {"text_config": TEXT | {"model_type": text_type}} | settings, pixels, trained)


def whisper_in_qwen2_audio(size, width, blocks):
    tower = {"model_type": "qwen2_audio_encoder", "d_model": width, "encoder_ffn_dim": 4 * width, "num_mel_bins": 80,
             "encoder_layers": blocks, "encoder_attention_heads": width // 64}  # fmt: skip
    config = {"architectures": ["Qwen2AudioForConditionalGeneration"], "model_type": "qwen2_audio",
              "audio_config": tower, "text_config": TEXT | {"model_type": "qwen2"}}  # fmt: skip
    trained = Trained(f"openai/whisper-{size}", "audio_tower.", {"^audio_tower": "model.encoder"})
    return swapped(config, {"feature_size": 80, "sampling_rate": 16000}, trained)


def in_internvl(width, patch, mean, std, repository, rules):
    tower = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64,
             "num_hidden_layers": 12, "layer_norm_eps": 1e-6, "hidden_act": "gelu", "norm_type": "layer_norm",
             "attention_bias": True, "image_size": [224, 224], "patch_size": [patch, patch]}  # fmt: skip
    config = {"architectures": ["InternVLForConditionalGeneration"], "model_type": "internvl", "downsample_ratio": 0.5,
              "text_config": TEXT | {"model_type": "qwen2"}, "vision_config": tower}  # fmt: skip
    pixels = {"image_mean": mean, "image_std": std, "resample": 3, "size": {"height": 224, "width": 224},
              "min_patches": 1, "max_patches": 4}  # fmt: skip
    attention = {"q_proj": "attention.query", "k_proj": "attention.key", "v_proj": "attention.value",
                 "projection_layer": "output.dense"}  # fmt: skip
    return swapped(config, pixels, Trained(repository, "vision_tower.", attention | rules))


DINOV2_IN_INTERNVL = in_internvl(384, 14, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225], "facebook/dinov2-small", {
    r"^vision_tower\.": "", "layernorm_before": "norm1", "layernorm_after": "norm2",
    r"lambda_(\d)": r"layer_scale\1.lambda1",
})  # fmt: skip
VIT_IN_INTERNVL = in_internvl(768, 16, [0.5] * 3, [0.5] * 3, "google/vit-base-patch16-224", {
    "^vision_tower": "vit", r"mlp\.fc1": "intermediate.dense", r"mlp\.fc2": "output.dense",
})  # fmt: skip

TOWER_SWAPS = {
    "dinov2-in-internvl": DINOV2_IN_INTERNVL,
    "siglip-in-gemma3": siglip_in("Gemma3", "gemma3", "gemma3_text", mm_tokens_per_image=49),
    "siglip-in-llava": siglip_in("Llava", "llava", "llama", vision_feature_select_strategy="full"),
    "siglip-in-paligemma": siglip_in("PaliGemma", "paligemma", "gemma2", projection_dim=512),
    "whisper-tiny-in-qwen2-audio": whisper_in_qwen2_audio("tiny", 384, 4),
    "whisper-small-in-qwen2-audio": whisper_in_qwen2_audio("small", 768, 12),
    "vit-in-internvl": VIT_IN_INTERNVL,
    "whisper-base-in-qwen2-audio": whisper_in_qwen2_audio("base", 512, 6),
}
