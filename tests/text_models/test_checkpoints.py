"""Every layout of one model gives the same tensors, and what cannot be written right is refused."""

import json
import re

import numpy as np
import pytest
import torch

from tests.exporting.text_models import runtime_logits
from tests.text_models.checkpoints import PROMPT, edit_config, edit_weights, generate, planned, written
from tests.text_models.tokenizers import SIZE, save_tokenizer
from vlmconv.core.errors import PlanError
from vlmconv.core.findings import Findings
from vlmconv.mmproj.reader import read_gguf
from vlmconv.sources import open_checkpoint
from vlmconv.text_models import plan_text_model
from vlmconv.writing import pieces


def renamed(pattern, replacement):
    return lambda tensors: {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}


def nest(folder, key, **outer):
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: text, **outer}))


def older_rope(config):
    parameters = config.pop("rope_parameters")
    config["rope_theta"] = parameters.pop("rope_theta")
    config["rope_scaling"] = {"type": parameters.pop("rope_type"), **parameters}


def transposed(tensors):
    return {name: tensor.mT if ".experts." in name else tensor for name, tensor in tensors.items()}


def one_by_one(tensors):
    for name in [name for name in tensors if ".experts." in name]:
        module, _, kind = name.rpartition(".")
        for expert, matrix in enumerate(tensors.pop(name)):
            parts = zip(("gate", "up"), matrix.chunk(2), strict=True) if "gate" in kind else [("down", matrix)]
            tensors |= {f"{module}.{expert}.{part}_proj.weight": values for part, values in parts}
    return tensors


def internvl(folder):
    edit_weights(folder, lambda tensors: renamed("^", "language_model.")(tensors) | {"mlp1.0.weight": torch.ones(3)})
    nest(folder, "llm_config", model_type="internvl_chat")


def smolvlm(folder):
    edit_weights(folder, renamed(r"^model\.", "model.text_model."))
    nest(folder, "text_config", model_type="idefics3")


def minicpm(folder):
    edit_weights(folder, renamed("^", "llm."))
    edit_config(folder, lambda config: config.update(model_type="minicpmv", version=4.5))


def llava(folder, name="LlavaLlamaForCausalLM"):
    edit_weights(folder, lambda tensors: tensors | {"model.image_newline": torch.ones(3)})
    edit_config(folder, lambda config: config.update(model_type="llava", architectures=[name]))


def omni(folder):
    edit_weights(folder, lambda all: renamed("^", "thinker.")(all) | {"talker.model.norm.weight": torch.ones(3)})
    nest(folder, "thinker_config", model_type="qwen2_5_omni")


def mistral(folder):
    """The names, row order and params.json of Mistral's own files."""
    config = json.loads((folder / "config.json").read_text())["text_config"]
    (folder / "config.json").unlink()
    rope = config["rope_parameters"]
    original = {"original_max_position_embeddings": rope["original_max_position_embeddings"]}
    params = {
        "dim": 96, "n_layers": 2, "head_dim": 32, "hidden_dim": 160, "n_heads": 6, "n_kv_heads": 2, "rope_theta": 300.0,
        "norm_eps": 3e-3, "max_position_embeddings": 640, "llama_4_scaling": {"beta": 0.3, **original},
        "yarn": {"factor": 40.0, "beta": 4.0, "alpha": 0.5, "apply_scale": False, **original},
    }  # fmt: skip
    (folder / "params.json").write_text(json.dumps(params))
    names = {
        "model.language_model.": "", "embed_tokens": "tok_embeddings", "lm_head": "output", "mlp.gate_proj": "mlp.w1",
        "input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm", "mlp.down_proj": "mlp.w2",
        "mlp.up_proj": "mlp.w3", "mlp": "feed_forward", r"self_attn.(.)_proj": r"attention.w\1",
    }  # fmt: skip

    def change(tensors):
        for name in [name for name in tensors if re.search("[qk]_proj", name)]:
            tensors[name] = tensors[name].unflatten(0, (-1, 2, 16)).transpose(1, 2).flatten(0, 2)
        for old, new in names.items():
            tensors = renamed(old, new)(tensors)
        return tensors

    edit_weights(folder, change)
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")


def older_gemma4(config):
    del config["per_layer_config"]
    config.update(global_head_dim=32, num_global_key_value_heads=1)


LAYOUTS = {
    "InternVL": ("Qwen2", internvl),
    "SmolVLM": ("Llama", smolvlm),
    "MiniCPM-V": ("Qwen3", minicpm),
    "LLaVA": ("Vicuna", llava),
    "LLaVA on Qwen": ("Qwen2", lambda folder: llava(folder, "LlavaQwenForCausalLM")),
    "Omni": ("Qwen2.5-VL", omni),
    "Mistral": ("Ministral 3", mistral),
    "rope_scaling": ("Llama 3", lambda folder: edit_config(folder, older_rope)),
    "mrope in rope_scaling": ("Qwen2-VL", lambda folder: edit_config(folder, older_rope)),
    "global_head_dim": ("Gemma 4 MoE", lambda folder: edit_config(folder, older_gemma4)),
    "transposed experts": ("Qwen3-VL MoE", lambda folder: edit_weights(folder, transposed)),
    "single experts": ("Qwen3-VL MoE", lambda folder: edit_weights(folder, one_by_one)),
    "single experts, joined": ("Gemma 4 MoE", lambda folder: edit_weights(folder, one_by_one)),
    "KV cache scales": ("Qwen3", lambda folder: edit_weights(folder, with_tensor("model.layers.0.self_attn.k_scale"))),
    "tied head stored": (
        "Llama 3",
        lambda folder: edit_weights(folder, lambda all: all | {"lm_head.weight": all["model.embed_tokens.weight"]}),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_same_bytes(tmp_path, layout):
    name, change = LAYOUTS[layout]
    generate(folder := tmp_path / "model", name, torch.bfloat16)
    usual = written(folder, "q8_0").read_bytes()
    change(folder)
    assert written(folder, "q8_0").read_bytes() == usual


@pytest.mark.parametrize("inner", [48, 96])
def test_the_orientation_of_experts_is_told_even_if_one_stack_is_square(tmp_path, inner):
    generate(folder := tmp_path / "model", "Qwen3-VL MoE", moe_intermediate_size=inner)
    usual = written(folder).read_bytes()
    edit_weights(folder, transposed)
    assert written(folder).read_bytes() == usual


@pytest.mark.parametrize("name", ["Llama", "Qwen3.5 MoE", "Inkling 2"])
def test_bytes_do_not_depend_on_pieces_or_threads(tmp_path, monkeypatch, name):
    generate(folder := tmp_path / "model", name, torch.bfloat16)
    usual = written(folder, "q4_k_m").read_bytes()
    monkeypatch.setattr(pieces, "_VALUES_IN_WORK", 3 * 96 * 13)
    assert written(folder, "q4_k_m", threads=3).read_bytes() == usual


def test_a_model_in_memory_gives_the_bytes_of_its_folder(tmp_path):
    model, tokenizer = generate(folder := tmp_path / "model", "Llama 3"), save_tokenizer(folder, "llama-bpe")
    processor = type("Processor", (), {"tokenizer": tokenizer, "to_dict": lambda self: {}})()
    plan = plan_text_model(open_checkpoint(model, processor=processor), text_type="f32", findings=Findings())
    plan.write(tmp_path / "held.gguf", threads=1)
    assert (tmp_path / "held.gguf").read_bytes() == written(folder).read_bytes()


def test_the_mtp_block_counts_only_if_its_tensors_are_there(tmp_path):
    generate(folder := tmp_path / "model", "Qwen3.5", mtp_num_hidden_layers=1)
    assert read_gguf(written(folder)).metadata["qwen35.block_count"].value == 3
    without = runtime_logits(written(folder), prompt=PROMPT)

    def add(tensors):
        block = {name.replace("model.language_model.layers.1", "mtp.layers.0"): each for name, each in tensors.items()}
        norms = {
            f"mtp.{name}.weight": torch.ones(96) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        }
        return tensors | block | norms | {"mtp.fc.weight": torch.ones(96, 192)}

    edit_weights(folder, add)
    file = read_gguf(written(folder))
    assert [file.metadata[f"qwen35.{key}"].value for key in ("block_count", "nextn_predict_layers")] == [4, 1]
    assert file.tensors["blk.3.nextn.hnorm.weight"].numpy()[0] == 2
    assert np.array_equal(runtime_logits(file.path, prompt=PROMPT), without)


def test_the_context_ends_with_a_window_that_llama_cpp_lacks(tmp_path):
    generate(tmp_path, "Mistral", sliding_window=77)
    assert planned(tmp_path).contents.metadata["llama.context_length"].value == 77


def without(ending):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if not name.endswith(ending)}


def with_tensor(name):
    return lambda tensors: tensors | {name: torch.ones(96)}


@pytest.mark.parametrize(
    ("name", "settings", "change", "cause"),
    [
        ("Llama", {"model_type": "cohere2"}, None, "'cohere2'.*--llama-cpp"),
        ("Llama", {"model_type": "internlm2"}, None, "'internlm2'.*--llama-cpp"),
        ("Llama", {"hidden_act": "gelu"}, None, "hidden_act is 'gelu'"),
        ("Llama", {"num_hidden_layers": 1}, None, "no place for model.layers.1"),
        ("Llama", {"num_hidden_layers": 3}, None, "missing: layers.2"),
        ("Llama", {"num_key_value_heads": 3}, None, r"k_proj.* shape \[32"),
        ("Llama", {"num_attention_heads": 7}, None, "heads"),
        ("Llama", {"hidden_size": "wide"}, None, "hidden_size is 'wide'"),
        ("Llama", {"rope_scaling": {"rope_type": "longrope"}}, None, "longrope.*--llama-cpp"),
        ("Llama", {}, with_tensor("model.layers.0.self_attn.q_norm.weight"), "no place for layers.0.self_attn.q_norm"),
        ("Llama", {}, without("lm_head.weight"), "lm_head.weight is missing"),
        ("Qwen3-VL", {}, with_tensor("model.language_model.gate.weight"), "no place for gate.weight"),
        ("Qwen3-VL", {}, with_tensor("model.language_model.layers.0.self_attn.o_proj.bias"), "no place for .*bias"),
        ("Qwen3-VL", {}, without("embed_tokens.weight"), "no text model.*--base"),
        ("Qwen3 MoE", {"norm_topk_prob": False}, None, "norm_topk_prob"),
        ("Qwen3 MoE", {}, without("1.mlp.experts.2.up_proj.weight"), "up_proj of layer 1's expert 2"),
        ("Qwen3-VL MoE", {"moe_intermediate_size": 64}, None, "both transposed"),
        ("Gemma 3", {"attn_logit_softcapping": 50.0}, None, "attn_logit_softcapping"),
        ("Gemma 4", {"num_kv_shared_layers": 1}, None, "num_kv_shared_layers"),
    ],
)
def test_what_cannot_be_right_is_refused(tmp_path, name, settings, change, cause):
    generate(tmp_path, name)
    edit_config(tmp_path, lambda config: config.update(settings))
    if change:
        edit_weights(tmp_path, change)
    with pytest.raises(PlanError, match=cause):
        planned(tmp_path)


def test_an_added_token_without_a_row_is_named(tmp_path):
    tokenizer = save_tokenizer(tmp_path, "qwen2")
    generate(tmp_path, "Qwen2", vocab_size=len(tokenizer) - 1)
    planned(tmp_path, findings=(findings := Findings()))
    assert any("left out '<defect>'" in note for note in findings.notes) and not findings.warnings
    generate(tmp_path, "Qwen2", vocab_size=SIZE - 100)
    with pytest.raises(PlanError, match="412 rows"):
        planned(tmp_path)


def test_stacked_fp8_experts_equal_their_floats(tmp_path):
    """As Qwen3-VL was published: transposed, with a scale for each block of an expert. The last blocks are short."""
    block, plain, codes = [64, 24], {}, {}
    generate(folder := tmp_path / "fp8", "Qwen3-VL MoE")

    def quantize(tensors):
        for name, tensor in transposed(tensors).items():
            plain[name] = codes[name] = tensor
            if ".experts." in name:
                count, rows, columns = tensor.shape
                shape = (count, -(-rows // block[0]), -(-columns // block[1]))
                scale = torch.rand(shape, generator=torch.Generator().manual_seed(0)) / 50
                codes[name], codes[f"{name}_scale_inv"] = (tensor * 50).to(torch.float8_e4m3fn), scale
                spread = scale.repeat_interleave(block[0], 1).repeat_interleave(block[1], 2)[:, :rows, :columns]
                plain[name] = codes[name].float() * spread
        return codes

    edit_weights(folder, quantize)
    settings = {"quant_method": "fp8", "weight_block_size": block}
    edit_config(folder, lambda config: config.update(quantization_config=settings))
    dequantized = written(folder).read_bytes()
    edit_weights(folder, lambda tensors: {name: each for name, each in tensors.items() if "scale_inv" not in name})
    with pytest.raises(PlanError, match="is FP8, but has no scale"):
        planned(folder)
    edit_weights(folder, lambda _: plain)
    assert dequantized == written(folder).read_bytes()
