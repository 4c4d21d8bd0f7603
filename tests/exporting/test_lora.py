"""With our LoRA GGUF, libllama gives the logits of PEFT."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from torch import nn

from tests.exporting.text_models import KINDS, InternLM2, Model, runtime_logits, torch_logits, with_lora, write_gguf
from vlmconv.core.findings import Findings
from vlmconv.exporting.lora import lora_contents
from vlmconv.exporting.text_model import read_text_model
from vlmconv.sources.files import Folder
from vlmconv.sources.lora import open_adapter
from vlmconv.text_models.choosing import converters
from vlmconv.writing.sinks import emit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")
#: Of float32 sums in another order. Gemma's GELU is a 16-bit table in ggml, which the base model's logits show too.
EXACT, GELU = 2e-5, 3e-3
PATTERNS = {"r": 3, "lora_alpha": 5, "rank_pattern": {"k_proj|wo|in_proj_z": 7}, "alpha_pattern": {r"0\..*": 2}}


def error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def write_lora(base, *folders):
    """The file, or else the problems."""
    findings, adapters = Findings(), [open_adapter(Folder(folder)) for folder in folders]
    changes = [(adapter, target) for adapter in adapters for target in adapter.changes]
    if contents := lora_contents(changes, read_text_model(base), {}, findings):
        emit(contents, base.with_name("lora.gguf"), digest=False, threads=1, progress=None)
        return base.with_name("lora.gguf")
    return "\n".join(findings.problems)


def prepared(tmp_path, name, **options):
    model = Model(KINDS[name])
    base = write_gguf(tmp_path / "base.gguf", KINDS[name], model, **options)
    return InternLM2(model) if name == "InternLM2" else model, base


def all_modules(model):
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Embedding) and not name.endswith(("_per_layer", "_model_projection"))
    ]


@pytest.mark.parametrize("name", KINDS)
def test_logits_match_peft(tmp_path, name):
    model, base = prepared(tmp_path, name)
    limit, plain = GELU if name.startswith("Gemma") else EXACT, torch_logits(model)
    assert error(runtime_logits(base), plain) < limit
    tuned = torch_logits(with_lora(model, tmp_path / "adapter", target_modules=all_modules(model), **PATTERNS))
    assert error(plain, tuned) > 0.1
    lora = write_lora(base, tmp_path / "adapter")
    assert error(runtime_logits(base, lora), tuned) < limit


def test_every_listed_module_is_tested():
    untested = {(each.architecture, module) for each in converters() for module in each.lora_targets}
    for name, kind in KINDS.items():
        model = InternLM2(Model(kind)) if name == "InternLM2" else Model(kind)
        sources = [re.sub(r".*(?=layers\.)", "", module) + ".weight" for module in all_modules(model)]
        tables = [each.names for each in converters() if each.architecture == kind.architecture]
        targets = [
            target for names in tables for match in map(names.match, sources) if match for target in match.targets
        ]
        untested -= {(kind.architecture, re.sub(r"blk\.\d+\.|\.weight", "", target)) for target in targets}
    assert not untested


@pytest.mark.parametrize("targets", [["k_proj"], ["q_proj", "v_proj"]])
def test_rslora_on_parts_of_a_fused_matrix(tmp_path, targets):
    model, base = prepared(tmp_path, "Llama with fused QKV")
    tuned = with_lora(model, tmp_path / "adapter", target_modules=targets, use_rslora=True, **PATTERNS)
    assert error(runtime_logits(base, write_lora(base, tmp_path / "adapter")), torch_logits(tuned)) < EXACT


def test_two_adapters_add_up(tmp_path):
    model, base = prepared(tmp_path, "Llama")
    model = with_lora(model, tmp_path / "one", target_modules=["q_proj", "up_proj"], r=2).merge_and_unload()
    tuned = with_lora(model, tmp_path / "two", target_modules=["q_proj", "embed_tokens"], r=5, lora_alpha=3)
    lora = write_lora(base, tmp_path / "one", tmp_path / "two")
    assert error(runtime_logits(base, lora), torch_logits(tuned)) < EXACT


@pytest.mark.parametrize(
    ("name", "tied", "settings", "cause"),
    [
        ("Llama", False, {"target_modules": ["q_proj"], "use_dora": True}, "DoRA"),
        ("Llama", False, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, "saved whole"),
        ("Qwen2", False, {"target_modules": ["q_proj"], "lora_bias": True}, "a bias"),
        ("Qwen2", False, {"target_modules": ["q_proj"], "bias": "lora_only"}, "a bias"),
        ("Llama", True, {"target_modules": ["lm_head"]}, "one table"),
        ("Llama", True, {"target_modules": ["embed_tokens"]}, "one table"),
        ("Gemma 4", False, {"target_modules": ["per_layer_model_projection"]}, "not known to apply"),
        ("Qwen3 MoE", False, {"target_modules": [], "target_parameters": ["down_proj", "gate_up_proj"]}, "cannot hold"),
        (
            "Llama",
            False,
            {"target_modules": ["q_proj"], "trainable_token_indices": {"embed_tokens": [3]}},
            "cannot hold",
        ),
    ],
)
def test_what_the_file_cannot_hold_is_refused(tmp_path, name, tied, settings, cause):
    model, base = prepared(tmp_path, name, tied=tied)
    with_lora(model, tmp_path / "adapter", **settings)
    problems = write_lora(base, tmp_path / "adapter")
    assert cause in problems and "without --text-model" in problems


@pytest.mark.parametrize(
    ("other", "cause"), [("Mistral", "shape [48, 48] is not"), ("Qwen3 MoE", "without --text-model")]
)
def test_another_model_is_refused(tmp_path, other, cause):
    with_lora(Model(KINDS["Llama"]), tmp_path / "adapter", target_modules=["q_proj", "up_proj"])
    assert cause in write_lora(prepared(tmp_path, other)[1], tmp_path / "adapter")


def test_a_table_that_peft_saved_beside_its_lora_must_be_the_bases(tmp_path):
    model, base = prepared(tmp_path, "Llama")
    table, file = model.lm_head.weight.numpy().copy(), tmp_path / "adapter/adapter_model.safetensors"
    tuned = with_lora(model, tmp_path / "adapter", target_modules=["lm_head"])
    save_file({**load_file(file), "base_model.model.lm_head.base_layer.weight": table}, file)
    assert error(runtime_logits(base, write_lora(base, file.parent)), torch_logits(tuned)) < EXACT
    table[-1] = table[0]
    save_file({**load_file(file), "base_model.model.lm_head.base_layer.weight": table}, file)
    assert "weights that differ" in write_lora(base, file.parent)
