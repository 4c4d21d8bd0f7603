"""A generated checkpoint of each text architecture, with every weight random, saved by transformers."""

import json
from dataclasses import dataclass, field

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from testkit.harness.checkpoints import seeded
from tests.text_models.tokenizers import SIZE, save_tokenizer
from vlmconv.core.findings import Findings
from vlmconv.pipeline.opening import open_source
from vlmconv.text_models import plan_text_model

#: Longer than the sliding windows and the original contexts below.
PROMPT = [(37 * at * at + 11) % 490 + 5 for at in range(24)]
COMMON = {
    "vocab_size": SIZE, "hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 6,
    "num_key_value_heads": 2, "rms_norm_eps": 3e-3, "max_position_embeddings": 640, "pad_token_id": None,
    "bos_token_id": None, "eos_token_id": None, "tie_word_embeddings": False,
}  # fmt: skip


def rope(kind="default", **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 300.0, **more}}


@dataclass
class Kind:
    architecture: str
    model_type: str
    #: The class by which llama.cpp's converter knows it, and the whole model's type if the text config is a section.
    class_name: str
    settings: dict = field(default_factory=dict)
    outer: str | None = None
    tokenizer: str = "qwen2"


_YARN = {"factor": 40.0, "original_max_position_embeddings": 16}
_LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.5, high_freq_factor=4.0, original_max_position_embeddings=64)
_WIDE = {"head_dim": 32}
_MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
#: llama.cpp's qwen2vl does not read the epsilon of its norms, and takes 0.
_QWEN2_VL = rope(mrope_section=[4, 2, 2]) | {"rms_norm_eps": 1e-12}
_QWEN3_VL = rope(mrope_section=[6, 5, 5], mrope_interleaved=True) | _WIDE
#: llama.cpp takes the epsilon of the norms for that of linear attention, which transformers fixes at 1e-6.
_HYBRID = rope(mrope_section=[3, 3, 2], partial_rotary_factor=0.5) | _WIDE | {
    "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 3, "rms_norm_eps": 1e-6,
}  # fmt: skip
_LOCAL = {"rope_type": "default", "rope_theta": 70.0}
_GEMMA3 = _WIDE | {
    "num_hidden_layers": 6, "sliding_window": 5, "query_pre_attn_scalar": 32, "tie_word_embeddings": True,
    "rope_parameters": {"sliding_attention": _LOCAL, "full_attention": rope("linear", factor=8.0)["rope_parameters"]},
}  # fmt: skip
_PROPORTIONAL = rope("proportional", partial_rotary_factor=0.25)["rope_parameters"]
_GEMMA4 = {
    "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 5,
    "head_dim": 16, "global_head_dim": 32, "vocab_size_per_layer_input": SIZE, "tie_word_embeddings": True,
    "rope_parameters": {"sliding_attention": _LOCAL, "full_attention": _PROPORTIONAL},
}  # fmt: skip
_INKLING2 = {
    "unpadded_vocab_size": SIZE - 5, "num_hidden_layers": 3,
    "layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"],
    "head_dim": 16, "swa_head_dim": 32, "swa_num_attention_heads": 3, "swa_num_key_value_heads": 1, "d_rel": 8,
    "sliding_window_size": 5, "rel_extent": 11, "log_scaling_n_floor": 7, "log_scaling_alpha": 0.3, "route_scale": 1.7,
    "conv_kernel_size": 3, "moe_intermediate_size": 32, "intermediate_size": 32, "n_routed_experts": 3,
    "num_experts_per_tok": 2, "n_layers_per_attn_res_block": 2, "qk_l2_clip_threshold": 3.0, "mlp_up_softcap": 1.9,
    "rel_l2_clip_threshold": 2.2, "mlp_gate_softcap": 1.3, "final_logit_softcapping": 6.0, "eos_token_id": 501,
}  # fmt: skip
_GENERATES = "ForConditionalGeneration"

KINDS = {
    "Llama": Kind("llama", "llama", "LlamaForCausalLM", rope() | {"attention_bias": True, "mlp_bias": True}),
    "Llama 3": Kind("llama", "llama", "LlamaForCausalLM", _LLAMA3 | {"tie_word_embeddings": True}, None, "llama-bpe"),
    "Vicuna": Kind("llama", "llama", "LlamaForCausalLM", rope("linear", factor=2.5), None, "llama 2"),
    "Mistral": Kind("llama", "mistral", "MistralForCausalLM", rope() | _WIDE, None, "tekken"),
    "Ministral 3": Kind(
        "mistral3", "ministral3", f"Mistral3{_GENERATES}",
        rope("yarn", **_YARN, beta_fast=4.0, beta_slow=0.5, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3)
        | _WIDE, "mistral3", "tekken",
    ),
    "Qwen2": Kind("qwen2", "qwen2", "Qwen2ForCausalLM", rope("dynamic", factor=2.0)),
    "Qwen2 with YaRN": Kind("qwen2", "qwen2", "Qwen2ForCausalLM", rope("yarn", **_YARN, attention_factor=1.2)),
    "Qwen2-VL": Kind("qwen2vl", "qwen2_vl_text", f"Qwen2VL{_GENERATES}", _QWEN2_VL, "qwen2_vl"),
    "Qwen2.5-VL": Kind("qwen2vl", "qwen2_5_vl_text", f"Qwen2_5_VL{_GENERATES}", _QWEN2_VL, "qwen2_5_vl"),
    "Qwen3": Kind("qwen3", "qwen3", "Qwen3ForCausalLM", rope() | _WIDE),
    "Qwen3 MoE": Kind("qwen3moe", "qwen3_moe", "Qwen3MoeForCausalLM", rope() | _WIDE | _MOE | {"norm_topk_prob": True}),
    "Qwen3-VL": Kind("qwen3vl", "qwen3_vl_text", f"Qwen3VL{_GENERATES}", _QWEN3_VL, "qwen3_vl"),
    "Qwen3-VL MoE": Kind(
        "qwen3vlmoe", "qwen3_vl_moe_text", f"Qwen3VLMoe{_GENERATES}", _QWEN3_VL | _MOE, "qwen3_vl_moe"
    ),
    "Qwen3.5": Kind("qwen35", "qwen3_5_text", f"Qwen3_5{_GENERATES}", _HYBRID, "qwen3_5", "qwen35"),
    "Qwen3.5 MoE": Kind(
        "qwen35moe", "qwen3_5_moe_text", f"Qwen3_5Moe{_GENERATES}",
        _HYBRID | _MOE | {"shared_expert_intermediate_size": 64}, "qwen3_5_moe", "qwen35",
    ),
    "Gemma 3": Kind("gemma3", "gemma3_text", f"Gemma3{_GENERATES}", _GEMMA3, "gemma3", "gemma"),
    "Gemma 3 with other layers": Kind(
        "gemma3", "gemma3_text", "Gemma3ForCausalLM",
        _GEMMA3 | {"num_hidden_layers": 3, "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
                   "query_pre_attn_scalar": 11, "final_logit_softcapping": 3.0}, None, "gemma",
    ),
    "Gemma 4": Kind(
        "gemma4", "gemma4_text", f"Gemma4{_GENERATES}",
        _GEMMA4 | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True,
                   "final_logit_softcapping": 3.0}, "gemma4", "gemma",
    ),
    "Gemma 4 MoE": Kind(
        "gemma4", "gemma4_text", f"Gemma4{_GENERATES}",
        _GEMMA4 | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 3, "top_k_experts": 2,
                   "moe_intermediate_size": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
        "gemma4", "gemma",
    ),
    "GLM-4": Kind("glm4", "glm4", "Glm4ForCausalLM", rope(partial_rotary_factor=0.5) | _WIDE, None, "llama-bpe"),
    "GLM-4.1V": Kind(
        "glm4", "glm4v_text", f"Glm4v{_GENERATES}", rope(mrope_section=[2, 1, 1], partial_rotary_factor=0.5), "glm4v",
        "llama-bpe",
    ),
    "GLM-OCR": Kind(
        "glm4", "glm_ocr_text", f"GlmOcr{_GENERATES}", rope(mrope_section=[4, 6, 6], partial_rotary_factor=1.0) | _WIDE,
        "glm_ocr", "llama-bpe",
    ),
    "Inkling 2": Kind("inkling2", "inkling2_text", "Inkling2ForCausalLM", _INKLING2, None, "inkling2"),
    "LFM2": Kind(
        "lfm2", "lfm2", "Lfm2ForCausalLM",
        rope() | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32, "block_ffn_dim_multiplier": 1.5,
                  "norm_eps": 3e-3, "conv_L_cache": 4, "tie_word_embeddings": True}, None, "llama-bpe",
    ),
}  # fmt: skip

#: The smallest that each family's config takes. llama.cpp's converter and ours read only the deepstack layers of it.
_TOWER = {"deepstack_visual_indexes": [0, 1]}


class _Half(nn.Module):
    """A text model that transformers has only inside a vision-language model, under the names that it has there."""

    base_model_prefix = "model"

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.model = nn.ModuleDict({"language_model": transformers.AutoModel.from_config(config)})
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.model.language_model.embed_tokens.weight

    def forward(self, input_ids, **_):
        logits = self.lm_head(self.model.language_model(input_ids, use_cache=False).last_hidden_state)
        cap = getattr(self.config, "final_logit_softcapping", None)
        return transformers.modeling_outputs.CausalLMOutput(logits=cap * torch.tanh(logits / cap) if cap else logits)

    def save_pretrained(self, folder):
        state = dict(self.state_dict())
        if self.config.tie_word_embeddings:
            del state["lm_head.weight"]
        save_file(state, folder / "model.safetensors", {"format": "pt"})
        self.config.save_pretrained(folder)


def generate(folder, name, dtype=torch.float32, **settings):
    """Saves the checkpoint, and returns its model in float32."""
    kind = KINDS[name]
    config = transformers.AutoConfig.for_model(kind.model_type, **(COMMON | kind.settings | settings))
    model = _Half(config) if kind.outer else transformers.AutoModelForCausalLM.from_config(config)
    stored = model.eval().requires_grad_(False).state_dict()
    for key, tensor in stored.items():
        values = seeded(key, tensor.shape) * (tensor.shape[1] ** 0.5 if ".experts." in key else 1)
        tensor.copy_(torch.tensor(values).to(dtype))
    folder.mkdir(parents=True, exist_ok=True)
    buffers = {key: value.clone() for key, value in model.named_buffers()}
    model.to(dtype).save_pretrained(folder)
    for key, value in model.float().named_buffers():
        value.copy_(buffers[key])
    if kind.outer:
        text = json.loads((folder / "config.json").read_text())
        whole = {"architectures": [kind.class_name], "model_type": kind.outer, "text_config": text}
        whole |= {"tie_word_embeddings": config.tie_word_embeddings}
        whole |= {"vision_config": _TOWER} if kind.architecture.startswith("qwen3vl") else {}
        (folder / "config.json").write_text(json.dumps(whole))
    save_tokenizer(folder, kind.tokenizer)
    return model


def logits(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor([PROMPT])).logits[0].numpy()


def planned(folder, text_type="f32", *, imatrix=None, findings=None, **options):
    checkpoint = open_source(folder, options)
    return plan_text_model(checkpoint, text_type=text_type, imatrix=imatrix, findings=findings or Findings())


def written(folder, text_type="f32", *, threads=1, **options):
    path = folder.with_name(f"{folder.name}-{text_type}.gguf")
    planned(folder, text_type, **options).write(path, threads=threads)
    return path


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config.get("text_config", config))
    (folder / "config.json").write_text(json.dumps(config))


def edit_weights(folder, change):
    tensors = change(load_file(folder / "model.safetensors"))
    save_file(
        {name: each.contiguous().clone() for name, each in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
