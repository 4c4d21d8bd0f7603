"""A generated text model of each architecture: as transformers runs it, as a GGUF, and as libllama runs that."""

import ctypes
import re
from dataclasses import dataclass, field

import gguf
import llama_cpp
import numpy as np
import peft
import torch
import transformers
from torch import nn

from testkit.harness.checkpoints import seeded

VOCABULARY, WIDTH, HEADS, KEY_HEADS, HEAD, INNER, EPS, THETA = 80, 48, 6, 2, 8, 56, 1e-5, 300.0
EXPERTS, EXPERT_INNER, SHARED_INNER = 3, 20, 28
#: Of linear attention.
GROUPS, VALUE_HEADS, STATE = 2, 6, 16
PROMPT = [5, 71, 13, 44, 2, 60, 33, 9, 18]

_ROPE = {"rope_type": "default", "rope_theta": THETA}
_MROPE = {"rope_parameters": {**_ROPE, "mrope_section": [2, 1, 1]}}
#: llama.cpp's qwen2vl does not read the epsilon of its norms, and takes 0.
_QWEN2_VL = {**_MROPE, "rms_norm_eps": 1e-12}
_SECTIONS = {"rope.dimension_sections": [2, 1, 1, 0]}
_MOE = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": EXPERT_INNER, "norm_topk_prob": True}
_MOE_KEYS = {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": EXPERT_INNER}
_HYBRID = {
    "rope_parameters": {**_MROPE["rope_parameters"], "partial_rotary_factor": 1.0},
    "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": GROUPS,
    "linear_num_value_heads": VALUE_HEADS, "linear_key_head_dim": STATE, "linear_value_head_dim": STATE,
}  # fmt: skip
_HYBRID_KEYS = {
    **_SECTIONS, "full_attention_interval": 2, "ssm.conv_kernel": 4, "ssm.state_size": STATE, "ssm.group_count": GROUPS,
    "ssm.time_step_rank": VALUE_HEADS, "ssm.inner_size": VALUE_HEADS * STATE,
}  # fmt: skip
_GEMMA4 = {
    "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 4,
    "global_head_dim": 2 * HEAD, "rope_parameters": {"sliding_attention": _ROPE, "full_attention": _ROPE},
    "vocab_size_per_layer_input": VOCABULARY,
}  # fmt: skip
_GEMMA4_KEYS = {
    "attention.sliding_window_pattern": [True, False] * 2, "attention.sliding_window": 4, "rope.freq_base_swa": THETA,
    "attention.key_length": 2 * HEAD, "attention.value_length": 2 * HEAD, "rope.dimension_count": 2 * HEAD,
    "attention.key_length_swa": HEAD, "attention.value_length_swa": HEAD, "rope.dimension_count_swa": HEAD,
    "final_logit_softcapping": 0.0,
}  # fmt: skip


@dataclass
class Kind:
    architecture: str
    model_type: str
    settings: dict = field(default_factory=dict)
    #: Under the architecture's prefix.
    keys: dict = field(default_factory=dict)
    #: GGUF matrices that are stored as one, and their parts.
    stacked: dict = field(default_factory=dict)


KINDS = {
    "Llama": Kind("llama", "llama"),
    "Llama with fused QKV": Kind("llama", "llama", stacked={"attn_qkv": ("attn_q", "attn_k", "attn_v")}),
    "Mistral": Kind("llama", "mistral", {"head_dim": 2 * HEAD}),
    "Mistral 3": Kind("mistral3", "mistral", {"head_dim": 2 * HEAD}),
    "InternLM2": Kind("internlm2", "llama"),
    "Phi-3": Kind("phi3", "phi3"),
    "Qwen2": Kind("qwen2", "qwen2"),
    "Qwen2-VL": Kind("qwen2vl", "qwen2_vl_text", _QWEN2_VL, _SECTIONS),
    "Qwen2.5-VL": Kind("qwen2vl", "qwen2_5_vl_text", _QWEN2_VL, _SECTIONS),
    "Qwen3": Kind("qwen3", "qwen3"),
    "Qwen3 MoE": Kind("qwen3moe", "qwen3_moe", _MOE, _MOE_KEYS),
    "Qwen3-VL": Kind("qwen3vl", "qwen3_vl_text", _MROPE, _SECTIONS),
    "Qwen3-VL MoE": Kind("qwen3vlmoe", "qwen3_vl_moe_text", _MROPE | _MOE, _SECTIONS | _MOE_KEYS),
    "Qwen3.5": Kind("qwen35", "qwen3_5_text", _HYBRID, _HYBRID_KEYS),
    "Qwen3.5 with stacked inputs": Kind(
        "qwen35", "qwen3_5_text", _HYBRID, _HYBRID_KEYS,
        {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")},
    ),
    "Qwen3.5 MoE": Kind(
        "qwen35moe", "qwen3_5_moe_text", _HYBRID | _MOE | {"shared_expert_intermediate_size": SHARED_INNER},
        _HYBRID_KEYS | _MOE_KEYS | {"expert_shared_feed_forward_length": SHARED_INNER},
    ),
    "GLM-4.1V": Kind(
        "glm4", "glm4v_text", {"rope_parameters": {**_ROPE, "mrope_section": [1, 1, 0], "partial_rotary_factor": 0.5}},
        {"rope.dimension_sections": [1, 1, 0, 0], "rope.dimension_count": HEAD // 2},
    ),
    "LFM2": Kind(
        "lfm2", "lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False, "norm_eps": EPS},
        {"attention.head_count_kv": [0, KEY_HEADS], "shortconv.l_cache": 3},
    ),
    "Gemma 3": Kind(
        "gemma3", "gemma3_text",
        {"layer_types": ["full_attention"] * 2, "query_pre_attn_scalar": HEAD,
         "rope_parameters": {"sliding_attention": _ROPE, "full_attention": _ROPE}},
    ),
    "Gemma 4": Kind(
        "gemma4", "gemma4_text", _GEMMA4 | {"hidden_size_per_layer_input": 12, "num_kv_shared_layers": 2},
        _GEMMA4_KEYS | {"embedding_length_per_layer_input": 12, "attention.shared_kv_layers": 2},
    ),
    "Gemma 4 MoE": Kind(
        "gemma4", "gemma4_text",
        _GEMMA4 | _MOE | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 2,
                          "attention_k_eq_v": True, "num_global_key_value_heads": KEY_HEADS},
        _GEMMA4_KEYS | _MOE_KEYS | {"embedding_length_per_layer_input": 0},
    ),
}  # fmt: skip


class Model(nn.Module):
    """The text half of a vision-language model, under the names that transformers gives it there."""

    def __init__(self, kind):
        super().__init__()
        common = {
            "vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 2,
            "num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS, "head_dim": HEAD, "rms_norm_eps": EPS,
            "rope_parameters": _ROPE, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None,
        }  # fmt: skip
        self.settings = transformers.AutoConfig.for_model(kind.model_type, **(common | kind.settings))
        self.head_width = (common | kind.settings)["head_dim"]
        self.language_model = transformers.AutoModel.from_config(self.settings)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        for name, parameter in self.eval().requires_grad_(False).named_parameters():
            values = seeded(name, parameter.shape)
            parameter.copy_(torch.tensor(values * parameter.shape[1] ** 0.5 if parameter.ndim == 3 else values))

    def forward(self, tokens):
        return self.lm_head(self.language_model(tokens, use_cache=False).last_hidden_state)


class InternLM2(nn.Module):
    """transformers has no InternLM2. It computes what Llama does, with Q, K and V grouped by key head in one matrix."""

    def __init__(self, llama):
        super().__init__()
        decoder = llama.language_model
        self.tok_embeddings, self.norm, self.output = decoder.embed_tokens, decoder.norm, llama.lm_head
        self.rotary, self.layers = decoder.rotary_emb, nn.ModuleList()
        for layer in decoder.layers:
            attention, mlp, wqkv = layer.self_attn, layer.mlp, nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * HEAD, False)
            parts = [getattr(attention, f"{part}_proj").weight.view(KEY_HEADS, -1, WIDTH) for part in "qkv"]
            wqkv.weight.data = torch.cat(parts, 1).flatten(0, 1)
            modules = {
                "attention": nn.ModuleDict({"wqkv": wqkv, "wo": attention.o_proj}),
                "feed_forward": nn.ModuleDict({"w1": mlp.gate_proj, "w2": mlp.down_proj, "w3": mlp.up_proj}),
                "norms": nn.ModuleList([layer.input_layernorm, layer.post_attention_layernorm]),
            }
            self.layers.append(nn.ModuleDict(modules))

    def forward(self, tokens):
        state = self.tok_embeddings(tokens)
        angles = self.rotary(state, torch.arange(tokens.shape[1])[None])
        for layer in self.layers:
            grouped = layer.attention.wqkv(layer.norms[0](state)).unflatten(-1, (KEY_HEADS, -1, HEAD))
            parts = grouped[..., :-2, :].flatten(2, 3), grouped[..., -2, :], grouped[..., -1, :]
            query, key, value = (part.transpose(1, 2) for part in parts)
            query, key = transformers.models.llama.modeling_llama.apply_rotary_pos_emb(query, key, *angles)
            mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
            state = state + layer.attention.wo(mixed.transpose(1, 2).flatten(2))
            mlp, normed = layer.feed_forward, layer.norms[1](state)
            state = state + mlp.w2(nn.functional.silu(mlp.w1(normed)) * mlp.w3(normed))
        return self.output(self.norm(state))


def with_lora(model, folder, **settings):
    """The model under a seeded PEFT adapter, which is saved in `folder`."""
    tuned = peft.get_peft_model(model, peft.LoraConfig(**settings), adapter_name="default").eval().requires_grad_(False)
    for name, parameter in tuned.named_parameters():
        if "lora_" in name or "modules_to_save" in name:
            parameter.copy_(torch.tensor(0.3 * seeded(folder.name + name, parameter.shape)))
    tuned.save_pretrained(folder)
    return tuned


def write_gguf(path, kind, model, *, tied=False):
    settings, head = model.settings, model.head_width
    writer = gguf.GGUFWriter(path, kind.architecture)
    keys = {
        "vocab_size": VOCABULARY, "context_length": 512, "embedding_length": WIDTH, "feed_forward_length": INNER,
        "block_count": settings.num_hidden_layers, "attention.head_count": HEADS, "attention.head_count_kv": KEY_HEADS,
        "attention.key_length": head, "attention.value_length": head, "attention.layer_norm_rms_epsilon": EPS,
        "rope.dimension_count": head, "rope.freq_base": THETA, **kind.keys,
    }  # fmt: skip
    for key, value in keys.items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{kind.architecture}.{key}", value)
    writer.add_tokenizer_model("none")
    for name, values in _tensors(kind, model).items():
        if not (tied and name == "output.weight"):
            writer.add_tensor(name, values.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _tensors(kind, model):
    architecture = kind.architecture
    (known,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, model.settings.num_hidden_layers)
    tensors = {"output.weight": model.lm_head.weight}
    for name, values in model.language_model.state_dict().items():
        name = re.sub(r"(experts\.\w+_proj|layer_scalar)$", r"\1.weight", name).replace("dt_bias", "dt_proj.bias")
        if scale := re.fullmatch(r"(layers\.\d+)\.router\.(per_expert_)?scale", name):
            name = f"{scale[1]}.experts.down_proj.scale" if scale[2] else f"{scale[1]}.router.proj.scale"
        if architecture.startswith(("gemma3", "qwen35")) and re.search(r"(?<!linear_attn\.)norm\.weight", name):
            values = values + 1
        if "gate_up_proj" in name and "experts" in name:
            for part, half in zip(("gate", "up"), values.chunk(2, 1), strict=True):
                tensors[f"blk.{name.split('.')[1]}.ffn_{part}_exps.weight"] = half
        else:
            tensors[names.get_name(f"model.{name}", (".weight", ".bias", ".scale")) or name] = values
    for name, values in tensors.items():
        tensors[name] = _reordered(architecture, name, values)
    if architecture == "gemma4":
        tensors["rope_freqs.weight"] = torch.ones(HEAD)
    for index in range(model.settings.num_hidden_layers):
        for whole, parts in kind.stacked.items():
            if f"blk.{index}.{parts[0]}.weight" in tensors:
                tensors[f"blk.{index}.{whole}.weight"] = torch.cat(
                    [tensors.pop(f"blk.{index}.{p}.weight") for p in parts]
                )
    return tensors


def _reordered(architecture, name, values):
    """A tensor in the runtime's order. That this is right shows in the logits without any adapter."""

    def dealt(values):
        return values.unflatten(0, (GROUPS, VALUE_HEADS // GROUPS, -1)).transpose(0, 1).flatten(0, 2)

    part = name.split(".")[2] if name.startswith("blk.") else ""
    if architecture in ("llama", "mistral3", "internlm2") and part in ("attn_q", "attn_k"):
        return values.unflatten(0, (HEADS if part == "attn_q" else KEY_HEADS, 2, -1)).transpose(1, 2).flatten(0, 2)
    if architecture == "glm4" and part in ("attn_q", "attn_k"):
        return values.unflatten(0, (-1, HEAD))[:, [0, 2, 1, 3, 4, 5, 6, 7]].flatten(0, 1)
    if not architecture.startswith("qwen35"):
        return values.squeeze(1) if name.endswith("shortconv.conv.weight") else values
    if part in ("attn_qkv", "ssm_conv1d"):
        return torch.cat([values[: 2 * GROUPS * STATE], dealt(values[2 * GROUPS * STATE :])]).squeeze(1)
    if part in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt", "ssm_a"):
        return dealt(-values.exp() if part == "ssm_a" else values)
    return dealt(values.T).T if part == "ssm_out" else values.squeeze(0)


def runtime_logits(path, lora=None, prompt=PROMPT):
    """libllama's logits for the prompt, with no 16-bit step on the way."""
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    assert model, "libllama does not load the model"
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = 64, 1, 1
    settings.type_k = settings.type_v = llama_cpp.GGML_TYPE_F32
    settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context = llama_cpp.llama_init_from_model(model, settings)
    if lora:
        adapter = llama_cpp.llama_adapter_lora_init(model, bytes(lora))
        assert adapter, "libllama does not load the LoRA"
        adapters, scales = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(adapter), (ctypes.c_float * 1)(1)
        llama_cpp.llama_set_adapters_lora(context, adapters, 1, scales)
    batch = llama_cpp.llama_batch_init(len(prompt), 0, 1)
    batch.n_tokens = len(prompt)
    for index, token in enumerate(prompt):
        batch.token[index], batch.pos[index], batch.logits[index] = token, index, True
        batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
    assert llama_cpp.llama_decode(context, batch) == 0
    tokens = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(prompt), tokens)).copy()
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return logits


def torch_logits(model):
    with torch.no_grad():
        return model(torch.tensor([PROMPT]))[0].numpy()
