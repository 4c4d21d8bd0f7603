"""`auto`, merged matrices, and the imatrix."""

import struct

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.text_models.checkpoints import edit_config, edit_weights, generate, planned, written
from vlmconv.core.errors import FormatError, PlanError, UsageError
from vlmconv.core.findings import Findings
from vlmconv.mmproj.reader import read_gguf

QUERIES, GATES = "blk.0.attn_q.weight", "blk.0.ffn_gate_exps.weight"


def small_adapter(folder, size):
    """An update of layer 0's queries by about `size` of their weights, which is returned."""
    generator = torch.Generator().manual_seed(0)
    down, up = (torch.randn(shape, generator=generator) for shape in ((4, 96), (192, 4)))
    up *= size / 96**0.5 / 2
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    folder.mkdir()
    save_file({f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 4}')
    return (up @ down).numpy()


def values(path, name=QUERIES):
    return read_gguf(path).tensors[name].numpy().astype(np.float64)


@pytest.mark.parametrize(
    ("dtype", "chosen"), [(torch.bfloat16, "bf16"), (torch.float16, "f16"), (torch.float32, "f16")]
)
def test_auto_keeps_the_stored_bits(tmp_path, dtype, chosen):
    generate(tmp_path, "Qwen3", dtype)
    assert planned(tmp_path, "auto").type_name == chosen


@pytest.mark.parametrize("text_type", ["auto", "bf16", "q8_0"])
def test_an_update_below_the_step_of_bf16_survives(tmp_path, text_type):
    generate(base := tmp_path / "base", "Qwen3", torch.bfloat16)
    size = 1e-2 if text_type == "q8_0" else 1e-3
    update, before = small_adapter(tmp_path / "adapter", size), values(written(base))
    after = values(written(base, text_type, lora=[tmp_path / "adapter"]))
    assert np.sum((after - before) * update) / np.sum(update**2) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("text_type", ["q4_0", "q4_k_m", "q5_k_m"])
def test_an_update_of_quantized_weights_survives(tmp_path, text_type):
    generate(base := tmp_path / "base", "Qwen3", torch.bfloat16)
    module = "model.layers.0.self_attn.q_proj"

    def quantize(tensors):
        groups = tensors.pop(f"{module}.weight").float().reshape(192, 3, 32)
        scales = groups.abs().amax(-1, keepdim=True) / 7.5
        codes = ((groups / scales).round().clamp(-8, 7) + 8).long().reshape(192, -1, 8)
        packed = (codes << 4 * torch.arange(8)).sum(-1).to(torch.int32)
        parts = {"weight_packed": packed, "weight_scale": scales[..., 0], "weight_shape": torch.tensor([192, 96])}
        return tensors | {f"{module}.{name}": part for name, part in parts.items()}

    edit_weights(base, quantize)
    scheme = {"weights": {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": scheme}}
    edit_config(base, lambda config: config.update(quantization_config=settings))
    update, before, findings = small_adapter(tmp_path / "adapter", 2e-2), values(written(base)), Findings()
    after = values(written(base, text_type, lora=[tmp_path / "adapter"], findings=findings))
    assert np.sum((after - before) * update) / np.sum(update**2) == pytest.approx(1, abs=0.05)
    assert any("1 merged tensor as q8_0" in warning for warning in findings.warnings)


def test_an_unknown_type_and_values_beyond_a_type_are_named(tmp_path):
    generate(folder := tmp_path / "model", "Qwen3")
    with pytest.raises(UsageError, match="llama-quantize"):
        planned(folder, "iq2_xs")
    edit_weights(folder, lambda tensors: tensors | {"lm_head.weight": tensors["lm_head.weight"] * 1e7})
    with pytest.raises(PlanError, match=r"output\.weight.*--text-type f32"):
        written(folder, "f16")


def save_imatrix(path, sums, legacy=False):
    if legacy:
        parts = [
            struct.pack("<I", len(name)) + name.encode() + struct.pack("<II", 3, each.size) + each.tobytes()
            for name, each in sums.items()
        ]
        path.write_bytes(struct.pack("<I", len(sums)) + b"".join(parts))
        return path
    writer = gguf.GGUFWriter(path, "imatrix")
    for name, each in sums.items():
        writer.add_tensor(f"{name}.in_sum2", each)
        writer.add_tensor(f"{name}.counts", np.ones((len(each), 1), np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path


@pytest.mark.parametrize("legacy", [False, True])
def test_an_imatrix_lowers_the_error_where_it_counts_for_each_expert(tmp_path, legacy):
    generate(folder := tmp_path / "model", "Qwen3 MoE", hidden_size=256)
    sums = np.exp(3 * np.random.default_rng(0).normal(size=(4, 256))).astype(np.float32)
    sums[3] = 0  # An expert that the text never reached.
    imatrix, findings = save_imatrix(tmp_path / "imatrix", {QUERIES: sums[:1], GATES: sums[1:]}, legacy), Findings()
    exact, plain = values(written(folder), GATES), values(written(folder, "q4_k_m"), GATES)
    weighted = values(written(folder, "q4_k_m", imatrix=imatrix, findings=findings), GATES)
    errors = [((each - exact) ** 2 * sums[1:, None]).sum((1, 2)) for each in (weighted, plain)]
    assert (errors[0][:2] < 0.5 * errors[1][:2]).all() and np.array_equal(weighted[2], plain[2])
    assert "lacks" in findings.warnings[0]


def test_an_unusable_imatrix_is_named(tmp_path):
    generate(folder := tmp_path / "model", "Qwen3")
    with pytest.raises(PlanError, match="another model"):
        planned(folder, "q4_0", imatrix=save_imatrix(tmp_path / "other", {QUERIES: np.ones((1, 64), np.float32)}))
    with pytest.raises(FormatError, match="NaN"):
        written(folder, "q4_0", imatrix=save_imatrix(tmp_path / "nan", {QUERIES: np.full((1, 96), np.nan, "f")}))
    for file in ("config.json", "model.safetensors", "absent"):
        with pytest.raises(FormatError, match="imatrix"):
            planned(folder, "q4_0", imatrix=folder / file)
