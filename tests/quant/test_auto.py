"""Which 16-bit type a file gets, and what a lock keeps."""

import numpy as np
import pytest
import safetensors.numpy

import vlmconv
from testkit.families.smolvlm import SMOLVLM
from testkit.harness.checkpoints import write_files
from tests.quant.hard_rows import noise
from tests.quant.helpers import by_name
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.quant.auto import stated_type

BF16, F16, F32 = ({"dtype": name} for name in ("bfloat16", "float16", "float32"))


def train(tiny):
    """Leaves values that are no longer widened BF16."""
    tiny.tensors = {name: values * np.float32(1.0001) for name, values in tiny.tensors.items()}


@pytest.mark.parametrize(("config", "expected"), [
    (BF16, "bf16"), ({"torch_dtype": "torch.float16"}, "f16"), (F32, None), ({"dtype": [1]}, None), ({}, None),
    ({"dtype": None, "torch_dtype": "bfloat16"}, "bf16"), ({"thinker_config": {"audio_config": BF16}}, "bf16"),
    (F16 | {"vision_config": BF16, "text_config": BF16}, "f16"), (F32 | {"vision_config": BF16}, "bf16"),
    ({"text_config": BF16}, "bf16"), (F32 | {"text_config": BF16}, None), ({"vision_config": "name"}, None),
])  # fmt: skip
def test_the_type_that_a_config_states(config, expected):
    assert stated_type(config) == expected


@pytest.mark.parametrize(("save", "config", "expected"), [
    ("widened", {}, "bf16"), ("widened", F32, "bf16"), ("widened", F16, "f16"),
    ("trained", {}, "f16"), ("trained", F32, "f16"), ("trained", BF16, "bf16"),
    ("half", {}, "f16"), ("half", BF16, "bf16"),
])  # fmt: skip
def test_auto(tiny, save, config, expected):
    if save == "trained":
        train(tiny)
    if save == "half":
        tiny.tensors = {name: values.astype(np.float16) for name, values in tiny.tensors.items()}
    tiny.config |= config
    assert vlmconv.plan(tiny.save()).outtype == expected


def test_a_lock_keeps_its_type_until_it_is_upgraded(cli, tiny, tmp_path):
    train(tiny)
    tiny.save()
    manifest, lock = tmp_path / "vlmconv.toml", tmp_path / "vlmconv.lock"
    manifest.write_text('[targets.a]\nsource = "tiny"\n')
    cli("lock")
    before = lock.read_bytes()
    tiny.config |= BF16
    tiny.save()
    assert cli("check").status == cli("build").status == 0 and (tmp_path / "mmproj-a-f16.gguf").exists()
    assert "lock --upgrade" in cli("lock").err and lock.read_bytes() == before
    assert cli("lock", "--upgrade").status == 0 and 'outtype = "bf16"' in lock.read_text()


def test_a_type_that_was_asked_for_is_no_precedent_and_its_spelling_no_drift(cli, tiny, tmp_path):
    tiny.save()
    manifest = tmp_path / "vlmconv.toml"
    manifest.write_text('[targets.a]\nsource = "tiny"\nouttype = "F16"\n')
    cli("lock")
    manifest.write_text(manifest.read_text().replace("F16", "float16"))
    assert cli("check").status == 0
    manifest.write_text('[targets.a]\nsource = "tiny"\n')
    assert vlmconv.lock().targets[0].path.name == "mmproj-a-bf16.gguf"


def test_an_update_that_bf16_would_round_away_is_kept(tmp_path):
    base, folder = SMOLVLM(tmp_path / "base"), tmp_path / "adapter"
    module = "model.vision_model.encoder.layers.0.self_attn.q_proj"
    name, before = "v.blk.0.attn_q.weight", by_name(vlmconv.plan(base))
    weights = before[name].tensor.numpy()
    down, up = noise(4, weights.shape[1]), noise(len(weights), 4)
    up *= 2e-3 * np.linalg.norm(weights) / np.linalg.norm(up @ down)
    write_files(folder, {"adapter_config.json": {"peft_type": "LORA", "r": 4, "lora_alpha": 4}})
    factors = {f"base_model.model.{module}.lora_{part}.weight": each for part, each in (("A", down), ("B", up))}
    safetensors.numpy.save_file(factors, folder / "adapter_model.safetensors")
    result = vlmconv.convert(base, tmp_path, lora=folder)
    stored = read_mmproj(result.path).tensors
    assert np.linalg.norm(stored[name].numpy() - weights - up @ down) < 0.15 * np.linalg.norm(up @ down)
    assert [each for each in stored if stored[each].type != before[each].type] == [name]
    assert by_name(vlmconv.plan(base, lora=folder, outtype="bf16"))[name].type.name == "bf16"
