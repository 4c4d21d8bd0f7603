"""Faults in the converter itself, which a fresh conversion shares, so that only the original model can show them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import vlmconv
from testkit.families.gemma4 import GEMMA4
from testkit.families.qwen_audio import CASES as AUDIO_CASES
from testkit.faults import faulty_converter, small_faults
from testkit.harness import Case, Workbench, edited
from testkit.harness.checkpoints import seeded
from vlmconv.core.config import Document
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.pipeline.opening import open_source
from vlmconv.sources.documents import Documents
from vlmconv.verification.references import independent

ATTENTION, KERNEL = "vision_model.encoder.layers.1.self_attn.v_proj", "vision_model.embeddings.patch_embedding"
CONNECTOR = "connector.modality_projection.proj"


def adapter(bench, folder, modules=(ATTENTION, CONNECTOR), **settings):
    tensors = {}
    for module in modules:
        outputs, *inputs = bench.checkpoint.tensors[f"{module}.weight"].shape
        shapes = {"lora_A.weight": (4, *inputs), "lora_B.weight": (outputs, 4, *[1] * (len(inputs) - 1))}
        shapes |= {"lora_B.bias": (outputs,)} if settings.get("lora_bias") else {}
        shapes |= {"lora_magnitude_vector": (outputs,)} if settings.get("use_dora") else {}
        for key, shape in shapes.items():
            tensors[f"base_model.model.model.{module}.{key}"] = torch.tensor(seeded(module + key, shape)).float()
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 2, "base_model_name_or_path": str(bench.source), **settings}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def verified(source, tmp_path, **options):
    return vlmconv.convert(source, tmp_path / "f.gguf", outtype="f16", verify=True, **options).verification[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"use_rslora": True, "alpha_pattern": {"v_proj": 5}},
        {"lora_bias": True, "modules": [ATTENTION]},
        {"modules": [KERNEL]},
    ],
    ids=str,
)
def test_peft_merges_as_the_converter_does(smol, tmp_path, settings):
    result = verified(adapter(smol, tmp_path / "lora", **settings), tmp_path)
    assert (result.status, result.not_checked) == ("pass", ())


def test_a_merge_that_does_nothing_is_found(smol, tmp_path, monkeypatch):
    monkeypatch.setattr("vlmconv.sources.lora.source.merge", lambda base, *_, **__: base)
    (check,) = verified(adapter(smol, tmp_path / "lora"), tmp_path).checks
    assert (check.status, check.diagnosis.block, check.correctness.deviations) == ("wrong_file", 1, ())


def test_a_merge_with_a_wrong_scale_is_found(smol, tmp_path, monkeypatch):
    source = adapter(smol, tmp_path / "lora")
    kind = type(open_source(source, {}).adapters[0])
    monkeypatch.setattr(kind, "scale", lambda *_, **__: 0.55)
    assert verified(source, tmp_path).status == "wrong_file"


def test_a_missing_update_is_found_below_the_rounding(smol, tmp_path):
    source = adapter(smol, tmp_path / "lora", lora_alpha=0.04)
    merged = vlmconv.convert(source, tmp_path / "merged.gguf", outtype="q4_0").path
    right = vlmconv.verify(merged, source)
    assert (right.status, right.not_checked) == ("pass", ())
    (check,) = vlmconv.verify(smol.file("q4_0"), source).checks
    assert not check.correctness.deviations and "of the adapter's update" in check.diagnosis.message


def test_without_peft_the_merge_is_listed_as_not_checked(smol, tmp_path, monkeypatch):
    monkeypatch.setattr(independent, "find_spec", lambda _: None)
    (sentence,) = verified(adapter(smol, tmp_path / "lora"), tmp_path).not_checked
    assert CONNECTOR in sentence and "peft>=" in sentence


def test_a_misread_processor_is_found(smol, tmp_path, monkeypatch):
    read = Documents.processor

    def misread(self, kind):
        return Document("preprocessor_config.json", {**read(self, kind).data, "image_mean": [0.1, 0.2, 0.3]})

    monkeypatch.setattr(Documents, "processor", misread)
    (check,) = verified(smol.source, tmp_path).checks
    assert (check.status, check.diagnosis.where, check.correctness.deviations) == ("wrong_file", "preprocessing", ())


def test_dequantizing_is_listed_as_not_checked(smol, cli, tmp_path):
    source = shutil.copytree(smol.source, tmp_path / "fp8")
    tensors = {each.origin: torch.tensor(each.numpy()) for each in smol.checkpoint.tensors.values()}
    (name,) = (name for name in tensors if name.endswith(f"{ATTENTION}.weight"))
    tensors |= {name: (tensors[name] * 64).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor([1 / 64])}
    save_file(tensors, source / "model.safetensors")
    outcome = cli("convert", source, "-o", "f.gguf", "--verify")
    assert (
        outcome.status == 0
        and f"Not checked: Dequantizing: both sides have vlmconv's values of {ATTENTION}" in outcome.out
    )


@pytest.mark.parametrize("fault", ["a zeroed bias", "swapped norms", "the wrong activation", "a mean off by 0.015"])
def test_a_fault_of_the_converter_is_found_and_placed(smol, tmp_path, fault):
    edit, where, block, _ = small_faults(read_mmproj(smol.file()))[fault]
    with faulty_converter(edit):
        (check,) = verified(smol.source, tmp_path).checks
    assert (check.status, check.correctness.deviations) == ("wrong_file", ())
    assert (check.diagnosis.where, check.diagnosis.block) == (where, block)


def test_an_untested_transformers_blames_no_file(smol, cli, monkeypatch):
    edit = small_faults(read_mmproj(smol.file()))["swapped norms"][0]
    monkeypatch.setattr(vlmconv.Reference, "tested_with", "<5")
    with faulty_converter(edit):
        outcome = cli("convert", smol.source, "-o", "f.gguf", "--verify")
    assert outcome.status == 1 and "Is the file right? Unknown" in outcome.out and "uv run" in outcome.out
    assert "is wrong" not in outcome.out
    result = vlmconv.verify(smol.file(), smol.source)
    assert result.passed and result.transformers in result.not_checked[0]


def test_a_table_that_the_generated_input_does_not_reach(tmp_path):
    def damage(metadata, tensors, foreign):
        tensors["v.position_embd.weight"][:, -1] *= -1
        for key in [key for key in metadata if foreign and key.startswith("vlmconv.")]:
            del metadata[key]

    bench = Workbench(Case("table", GEMMA4, options={"only": "vision"}), tmp_path)
    for foreign in (False, True):
        (check,) = bench.checks(edited(bench.file("f16"), tmp_path / "bad.gguf", lambda *both: damage(*both, foreign)))  # noqa: B023
        assert check.status == "wrong_file" and "others can reach" in check.diagnosis.message


@pytest.mark.parametrize(("foreign", "status"), [(True, "pass"), (False, "wrong_file")])
def test_another_converter_may_compute_a_table_less_precisely(tmp_path, foreign, status):
    def blur(metadata, tensors):
        tensors["a.position_embd.weight"][-1] += 1e-4
        for key in [key for key in metadata if foreign and key.startswith("vlmconv.")]:
            del metadata[key]

    bench = Workbench(next(case for case in AUDIO_CASES if case.name == "qwen3-asr"), tmp_path)
    (check,) = bench.checks(edited(bench.file("f16"), tmp_path / "other.gguf", blur))
    assert check.status == status and check.correctness.deviations
