"""On trained weights: the converter's tensors and vocabulary, and a Q4_K_M as small and as good as llama-quantize's."""

import ctypes
import subprocess
import sys
from pathlib import Path

import llama_cpp
import numpy as np
import pytest
import tokenizers
from huggingface_hub import snapshot_download

from testkit.thorough import thorough
from tests.text_models.checkpoints import planned
from vlmconv.mmproj.reader import read_gguf

CHUNKS, LENGTH = 12, 128


def log_probabilities(path, chunks):
    model = llama_cpp.Llama(str(path), n_ctx=LENGTH, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
    for chunk in chunks:
        model.reset()
        model.eval(chunk)
        logits = model.scores[: len(chunk)] - model.scores[: len(chunk)].max(axis=1, keepdims=True)
        yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


@thorough
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolVLM-256M-Instruct", "ibm-granite/granite-docling-258M"])
def test_against_llama_cpps_tools(tmp_path, llama_cpp_clone, model):
    folder = Path(snapshot_download(model, allow_patterns=["*.json", "*.jinja", "merges.txt", "model.safetensors"]))
    ours, theirs = ({type_: tmp_path / f"{who}-{type_}.gguf" for type_ in ("f16", "q4_k_m")} for who in "ab")
    for type_, path in ours.items():
        planned(folder, type_).write(path, threads=1)
    script = llama_cpp_clone / "convert_hf_to_gguf.py"
    subprocess.run([sys.executable, script, folder, "--outfile", theirs["f16"], "--outtype", "f16"], check=True)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M, 1
    assert llama_cpp.llama_model_quantize(bytes(theirs["f16"]), bytes(theirs["q4_k_m"]), ctypes.byref(settings)) == 0

    one, other = read_gguf(ours["f16"]), read_gguf(theirs["f16"])
    assert one.tensors.keys() == other.tensors.keys()
    for name, tensor in one.tensors.items():
        assert np.array_equal(tensor.raw(0, tensor.size), other.tensors[name].raw(0, tensor.size)), name
    keys = [key for key in other.metadata if key.startswith(("llama.", "tokenizer.ggml."))]
    # The converter adds that key for SentencePiece's sake.
    assert [key for key in keys if one.metadata.get(key) != other.metadata[key]] == ["tokenizer.ggml.add_space_prefix"]

    text = (llama_cpp_clone / "CONTRIBUTING.md").read_text()
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text, add_special_tokens=False).ids
    assert llama_cpp.Llama(str(ours["f16"]), vocab_only=True, verbose=False).tokenize(text.encode(), False, True) == ids
    chunks = np.reshape(ids[: CHUNKS * LENGTH], (CHUNKS, LENGTH)).tolist()
    runs = (log_probabilities(path, chunks) for path in (theirs["f16"], ours["q4_k_m"], theirs["q4_k_m"]))
    kl = np.array([[(np.exp(a) * (a - b)).sum(axis=1).mean() for b in rest] for a, *rest in zip(*runs, strict=True)])
    noise = np.std(kl[:, 0] - kl[:, 1], ddof=1) / CHUNKS**0.5
    sizes = [each["q4_k_m"].stat().st_size for each in (ours, theirs)]
    print(f"{model}: KL {kl.mean(axis=0)}, standard error of the difference {noise:.4f}, bytes {sizes}")
    assert sizes[0] <= sizes[1] and kl[:, 0].mean() <= kl[:, 1].mean() + 2 * noise
