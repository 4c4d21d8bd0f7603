"""Our keys and tensors equal those of llama.cpp's converter, and our types those of llama-quantize."""

import ctypes
import json
import subprocess
import sys

import llama_cpp
import numpy as np
import pytest
import torch

from tests.text_models.checkpoints import KINDS, edit_config, edit_weights, generate, planned, written
from tests.text_models.tokenizers import save_tokenizer, trained_pieces
from vlmconv.mmproj.reader import read_gguf
from vlmconv.text_models.mixes import MIXES

#: One process for all, since each start imports torch. The converter knows pre-tokenizers only by real vocabularies.
_DRIVER = """
import json, runpy, sys
clone, jobs = sys.argv[1], json.loads(sys.argv[2])
sys.path[:0] = [clone, clone + "/gguf-py"]
import conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "unknown"
for job in jobs:
    sys.argv = ["convert_hf_to_gguf.py", *job]
    try:
        runpy.run_path(clone + "/convert_hf_to_gguf.py", run_name="__main__")
    except BaseException as error:
        print(job[0], repr(error))
"""
#: For these, the converter writes a file that gives other logits than transformers.
_WRONG = {"Gemma 3 with other layers", "Qwen2 with YaRN"}
_COMPARED = [name for name in KINDS if name not in _WRONG]
_JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def as_published(folder, name):
    """The only forms from which the converter writes these right."""
    tokenizer = save_tokenizer(folder, KINDS[name].tokenizer)
    sizes = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), len(tokenizer))
    generate(folder, name, torch.bfloat16, **(sizes if name.startswith("Gemma 4") else {}))
    if name == "Qwen3-VL MoE":
        edit_weights(
            folder, lambda tensors: {key: each.mT if ".experts." in key else each for key, each in tensors.items()}
        )
    if name.startswith("Qwen3.5"):
        edit_config(folder, lambda config: config.update(full_attention_interval=2))
    if name in ("Gemma 3", "Vicuna"):
        (folder / "tokenizer.model").write_bytes(trained_pieces(name == "Vicuna"))
        added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
        settings = json.loads((file := folder / "tokenizer_config.json").read_text())
        file.write_text(json.dumps(settings | {"added_tokens_decoder": {each["id"]: each for each in added}}))


@pytest.fixture(scope="module")
def converted(tmp_path_factory, llama_cpp_clone):
    root, jobs = tmp_path_factory.mktemp("converted"), []
    for name in _COMPARED:
        as_published(root / name, name)
        flags = ["--no-mtp"] * name.startswith("Qwen3.5")
        jobs += [[str(root / name), "--outfile", str(root / f"{name}.theirs"), "--outtype", "f16", *flags]]
    command = [sys.executable, "-c", _DRIVER, str(llama_cpp_clone), json.dumps(jobs)]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == ""
    return root


@pytest.mark.parametrize("name", _COMPARED)
def test_keys_and_tensors_equal_the_converters(converted, name):
    ours, theirs = read_gguf(written(converted / name, "f16")), read_gguf(converted / f"{name}.theirs")
    wanted = {key: (tensor.type, tensor.numpy()) for key, tensor in theirs.tensors.items()}
    for key in [key for key in wanted if key.split(".")[-2] in _JOINED]:
        parts = [key.replace(key.split(".")[-2], part) for part in _JOINED[key.split(".")[-2]]]
        type_, values = wanted.pop(key)
        wanted |= zip(
            parts, ((type_, each) for each in np.split(values, [ours.tensors[parts[0]].shape[0]])), strict=True
        )
    assert ours.tensors.keys() == wanted.keys()
    for key, (type_, values) in wanted.items():
        assert ours.tensors[key].type == type_, key
        # The converter computes these two in float32.
        tolerance = 1e-6 * key.endswith(("ssm_a", "rope_freqs.weight"))
        np.testing.assert_allclose(ours.tensors[key].numpy().squeeze(), values.squeeze(), tolerance, err_msg=key)
    own = [key for key in theirs.metadata if key.startswith(f"{KINDS[name].architecture}.")]
    own += ["general.architecture", "general.file_type", "general.quantization_version"]
    own += [f"tokenizer.ggml.{key}" for key in ("model", "tokens", "token_type", "merges", "add_bos_token")]
    own += [] if name.startswith("GLM") else ["tokenizer.ggml.eos_token_id"]  # It takes GLM's by name.
    own = [key for key in own if key in theirs.metadata]
    different = {
        key: (ours.metadata.get(key), theirs.metadata[key])
        for key in own
        if ours.metadata.get(key) != theirs.metadata[key]
    }
    assert different == {}


_WIDE = {"hidden_size": 256, "num_attention_heads": 4, "head_dim": 64, "intermediate_size": 256}
_QUANTIZED = {
    "Llama": _WIDE | {"num_hidden_layers": 17, "num_key_value_heads": 1},
    "Llama 3": {"num_hidden_layers": 9},
    "Qwen3.5 MoE": _WIDE | {"num_experts": 8, "shared_expert_intermediate_size": 256},
    "Qwen3-VL MoE": _WIDE | {"moe_intermediate_size": 256},
    "Gemma 4": {"hidden_size": 256, "hidden_size_per_layer_input": 64, "intermediate_size": 40},
    "Inkling 2": {},
    "LFM2": {"hidden_size": 256, "num_attention_heads": 4},
}


@pytest.mark.parametrize("name", _QUANTIZED)
def test_types_are_those_of_llama_quantize(tmp_path, name):
    generate(folder := tmp_path / "model", name, torch.bfloat16, **_QUANTIZED[name])
    source, target = written(folder, "auto"), tmp_path / "theirs.gguf"
    for mix in [each for each in MIXES.values() if each.type.block > 1] if name == "Llama" else [MIXES["q4_k_m"]]:
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype, settings.nthread = mix.file_type, 1
        assert llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)) == 0
        ours = {entry.name: entry.type for entry in planned(folder, mix.name).contents.entries}
        assert ours == {key: tensor.type for key, tensor in read_gguf(target).tensors.items()}, mix.name
