"""Dequantizing, against the libraries that write each scheme."""

import importlib.util
import json
import os
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.sources.kit import CONFIG, assert_tower, in_pieces, review, weights, write_json
from vlmconv.core.errors import SourceError
from vlmconv.sources import open_checkpoint, source_grid
from vlmconv.sources.header import SafetensorsTensor
from vlmconv.sources.quantized.scaled import fp8_values

E4M3 = torch.float8_e4m3fn


def original(rows=96, columns=64):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))


def store(folder, parts, settings=None, module="visual.fc", others=None):
    tensors = {f"model.{module}.{part}": values.contiguous() for part, values in parts.items()}
    save_file(tensors | (others or {}), folder / "model.safetensors")
    write_json(folder / "config.json", CONFIG | {"text_config": {"quantization_config": settings}})
    return open_checkpoint(folder)


def check(checkpoint, expected, scheme, tolerance=0.0):
    assert [name for name in checkpoint.tensors if name != "visual.fc.bias"] == ["visual.fc.weight"]
    tensor = checkpoint.tensors["visual.fc.weight"]
    np.testing.assert_allclose(tensor.numpy(), expected.detach().float().numpy(), rtol=tolerance, strict=True)
    np.testing.assert_array_equal(in_pieces(tensor, 211), tensor.numpy().ravel())
    [warning] = review(checkpoint).warnings
    assert "dequantized 1 tensor" in warning
    assert scheme in warning and scheme in source_grid(tensor.slice(0, 1)).scheme


@pytest.mark.parametrize(("name", "dtype"), [("F8_E4M3", E4M3), ("F8_E5M2", torch.float8_e5m2)])
def test_every_fp8_code(name, dtype):
    np.testing.assert_array_equal(fp8_values(name), torch.arange(256).to(torch.uint8).view(dtype).float().numpy())


@pytest.mark.parametrize("shape", [(), (1,), (96,), (96, 1)])
def test_fp8_per_tensor_and_per_channel(tmp_path, shape):
    codes, scale = original().to(E4M3), torch.rand(shape) + 0.5
    parts = {"weight": codes, "weight_scale": scale, "input_scale": torch.ones(())}
    check(store(tmp_path, parts, {"quant_method": "fp8"}), codes.float() * scale.reshape(-1, 1), "FP8")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu])
def test_fp8_blocks_of_which_the_last_are_short(tmp_path, dtype):
    codes, scale = original(40, 72).to(E4M3), (torch.rand(3, 3) * 9 + 0.5).to(dtype)
    expected = codes.float() * torch.kron(scale.float(), torch.ones(16, 32))[:40, :72]
    settings = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    check(store(tmp_path, {"weight": codes, "weight_scale_inv": scale}, settings), expected, "FP8")


def described(**settings):
    return torch.frombuffer(bytearray(json.dumps(settings).encode()), dtype=torch.uint8)


@pytest.mark.parametrize("form", ["old", "new", "bytes"])
def test_comfyuis_fp8(tmp_path, form):
    codes, scale = original().to(E4M3), torch.tensor(0.3)
    parts = {"weight": codes.view(torch.uint8) if form == "bytes" else codes}
    if form == "old":
        parts |= {"scale_weight": scale, "scale_input": torch.ones(())}
    else:
        parts |= {"weight_scale": scale, "comfy_quant": described(format="float8_e4m3fn")}
    check(store(tmp_path, parts), codes.float() * scale, "FP8")
    with pytest.raises(SourceError, match=r"ComfyUI's format.*mxfp8"):
        review(store(tmp_path, parts | {"comfy_quant": described(format="mxfp8")}))


@pytest.mark.parametrize(("dtype", "largest"), [(E4M3, 448), (torch.int8, 127), (torch.int8, 7)])
def test_scales_beside_floats_are_applied_to_codes_and_not_to_weights(tmp_path, dtype, largest):
    scale = 2 ** torch.log2(original().abs().amax(1, keepdim=True) / largest).ceil()
    codes, settings = (original() / scale).to(dtype).bfloat16(), {"quant_method": "compressed-tensors"}
    check(store(tmp_path, {"weight": codes, "weight_scale": scale}, settings), codes * scale, "scales")
    for weight in (original(), codes * scale):  # As calibrating and as decompressing leave it.
        checkpoint = store(tmp_path, {"weight": weight, "weight_scale": scale}, settings)
        np.testing.assert_array_equal(checkpoint.tensors["visual.fc.weight"].numpy(), weight)
        assert "did not apply the scales" in review(checkpoint).warnings[0]
    with pytest.raises(SourceError, match="may or may not include it"):
        review(store(tmp_path, {"weight": original() / 1e-2, "weight_scale": torch.tensor(1e-2)}, settings))


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(
    ("nested", "storage", "shape"),
    [(False, torch.uint8, (33, 37)), (True, torch.uint8, (160, 128)), (True, torch.bfloat16, (96, 64))],
)
@torch.compiler.set_stance("force_eager")  # Compiling its CPU kernels takes many seconds.
def test_bitsandbytes_4bit(tmp_path, kind, nested, storage, shape, bitsandbytes):
    bnb = bitsandbytes.functional
    codes, state = bnb.quantize_4bit(
        original(*shape), quant_type=kind, compress_statistics=nested, quant_storage=storage
    )
    parts = {"weight": codes} | {f"weight.{key}": values for key, values in state.as_dict(packed=True).items()}
    check(store(tmp_path, parts), bnb.dequantize_4bit(codes, state), kind.upper(), 3e-7)


def test_bitsandbytes_int8(tmp_path, bitsandbytes):
    layer = bitsandbytes.nn.Linear8bitLt(64, 96, has_fp16_weights=False).to("cpu")
    parts = layer.state_dict()
    check(
        store(tmp_path, parts), bitsandbytes.functional.int8_vectorwise_dequant(parts["weight"], parts["SCB"]), "int8"
    )


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 16}),
        ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 16, "symmetric": False}),
        ("pack-quantized", {"num_bits": 3, "strategy": "group", "group_size": 32, "symmetric": False}),
        ("pack-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        ("pack-quantized", {"num_bits": 2, "strategy": "tensor", "symmetric": False}),
        ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("int-quantized", {"num_bits": 8, "strategy": "tensor", "symmetric": False}),
        ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "channel"}),
        ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [32, 16]}),
    ],
)
def test_compressed_tensors(tmp_path, form, options):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**options))
    grids = {"tensor": (1,), "channel": (96, 1), "group": (96, 64 // options.get("group_size", 1)), "block": (3, 4)}
    grid = grids[options["strategy"]]
    plain = {"weight": original(), "weight_scale": (torch.rand(grid) + 1) * 2 / 2 ** options["num_bits"]}
    if not scheme.weights.symmetric:
        plain["weight_zero_point"] = torch.randint(-2, 0, grid, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry(form)
    parts = compressor.compress(plain, scheme)
    settings = {"quant_method": "compressed-tensors", "config_groups": {"group_0": scheme.model_dump(mode="json")}}
    expected = compressor.decompress(parts, scheme)["weight"]
    check(store(tmp_path, parts, settings), expected, "FP8" if "type" in options else f"int{options['num_bits']}")


class Grouped:
    """A 96 by 64 weight that groups of 16 inputs hold exactly."""

    def __init__(self, bits, shuffled=False):
        generator = torch.Generator().manual_seed(bits)
        self.group = (torch.randperm(64, generator=generator) if shuffled else torch.arange(64)).int() // 16
        self.codes = torch.randint(0, 1 << bits, (64, 96), generator=generator)
        self.zeros = torch.randint(1, 1 << bits, (4, 96), generator=generator)
        self.scales = torch.randint(1, 8, (4, 96), generator=generator) / 64
        self.weight = ((self.codes - self.zeros[self.group]) * self.scales[self.group]).T.contiguous()
        self.linear = torch.nn.Linear(64, 96, bias=False)
        self.linear.weight.data = self.weight.clone()


def pack(rows, bits):
    """Each row as one long number, cut into words."""
    numbers = [sum(field << (bits * place) for place, field in enumerate(row)) for row in rows.tolist()]
    octets = b"".join(number.to_bytes(rows.shape[1] * bits // 8, "little") for number in numbers)
    return torch.frombuffer(bytearray(octets), dtype=torch.int32).reshape(len(rows), -1)


def awq_parts(layer):
    order = torch.arange(96).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    codes, zeros = pack(layer.codes[:, order], 4), pack(layer.zeros[:, order], 4)
    return {"qweight": codes, "qzeros": zeros, "scales": layer.scales.half()}


def gptq_parts(layer, bits, less=1):
    codes, zeros = pack(layer.codes.T, bits).T, pack(layer.zeros - less, bits)
    return {"qweight": codes, "qzeros": zeros, "scales": layer.scales.half(), "g_idx": layer.group}


def test_awq(tmp_path):
    layer = Grouped(4)
    check(store(tmp_path, awq_parts(layer), {"quant_method": "awq", "version": "GEMM"}), layer.weight, "AWQ")


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
def test_gptq(tmp_path, bits, layout):
    layer = Grouped(bits, shuffled=layout == "gptq")
    parts = gptq_parts(layer, bits, less=int(layout == "gptq"))
    if layout != "gptq":
        del parts["g_idx"]
    settings = {"quant_method": "gptq", "checkpoint_format": layout, "bits": 4, "group_size": 16}
    check(store(tmp_path, parts, settings), layer.weight, f"GPTQ {bits}-bit")


@pytest.fixture
def makers(monkeypatch):
    """Loads one module of AutoAWQ or AutoGPTQ, whose packages no longer import beside today's transformers."""
    if not (folder := os.environ.get("VLMCONV_QUANTIZERS")):
        pytest.skip("set VLMCONV_QUANTIZERS to the folder of `pip install --no-deps --target` autoawq and auto-gptq")
    package = types.ModuleType("awq")
    package.__path__ = [str(Path(folder, "awq"))]
    monkeypatch.setitem(sys.modules, "awq", package)

    def load(file):
        spec = importlib.util.spec_from_file_location("maker", Path(folder, file))
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return load


def test_the_packers_above_write_what_autoawq_and_autogptq_write(makers):
    layer = Grouped(4)
    linear = makers("awq/modules/linear/gemm.py").WQLinear_GEMM
    theirs = linear.from_linear(layer.linear, 4, 16, scales=layer.scales, zeros=layer.zeros)
    torch.testing.assert_close(dict(theirs.state_dict()), awq_parts(layer), rtol=0, atol=0)
    for bits in (2, 3, 4, 8):
        layer = Grouped(bits, shuffled=True)
        theirs = makers("auto_gptq/nn_modules/qlinear/qlinear_cuda.py").QuantLinear(bits, 16, 64, 96, bias=False)
        theirs.pack(layer.linear, layer.scales.T, layer.zeros.T.float(), layer.group)
        torch.testing.assert_close(
            dict(theirs.state_dict()), gptq_parts(layer, bits), rtol=0, atol=0, check_dtype=False
        )


def ones(*shape, dtype=torch.int32):
    return torch.ones(shape).to(dtype)


FP8_PARTS = {"weight": ones(8, 8, dtype=E4M3), "weight_scale": torch.ones(2, 2)}
REFUSED = [
    ({"W_q": ones(4, 8, dtype=torch.uint8)}, "hqq", "HQQ"),
    ({"weight._data": ones(8, 8, dtype=torch.int8)}, "quanto", "Quanto"),
    ({"weight_packed": ones(8, 4, dtype=torch.uint8)}, "compressed-tensors", "NVFP4"),
    ({"weight": ones(8, 4, dtype=torch.uint8), "weight_scale": torch.ones(8)}, "modelopt", "weight as U8"),
    ({"weight": ones(8, 8, dtype=torch.int8)}, "eetq", "I8 by eetq"),
    ({"weight": ones(8, 8, dtype=E4M3)}, "fp8", "has no scale"),
    (FP8_PARTS, "fp8", "fits no block or group size"),
    ({"weight": torch.ones(8, 8), "scales": torch.ones(8)}, "", "has scales"),
    (FP8_PARTS | {"pre_quant_scale": torch.ones(8)}, "modelopt", "pre_quant_scale"),
    ({"qweight": ones(8, 8)}, "higgs", "higgs"),
    ({"qweight": ones(8, 8)}, "", "no quantization_config"),
    ({"qweight": ones(8, 8)}, "awq", "its scales is missing"),
    ({"qweight": ones(8, 8), "scales": torch.ones(1, 9)}, "gptq", r"scales of shape \[1, 9\]"),
    ({"qweight": ones(8, 8)}, {"quant_method": "awq", "version": "gemv"}, "layout 'gemv'"),
    ({"qweight": ones(8, 8)}, {"quant_method": "gptq", "checkpoint_format": "marlin"}, "layout 'marlin'"),
    (FP8_PARTS, {"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "rotation"),
]


@pytest.mark.parametrize(("parts", "settings", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_other_schemes_are_refused_from_headers_and_only_in_the_tower(tmp_path, monkeypatch, parts, settings, message):
    settings = {"quant_method": settings} if isinstance(settings, str) else settings
    tower = {name: torch.from_numpy(values) for name, values in weights().items()}
    text_only = store(tmp_path, parts, settings, "layers.1.fc", tower)
    assert_tower(text_only)
    assert not review(text_only).warnings
    monkeypatch.setattr(SafetensorsTensor, "read", None)
    with pytest.raises(SourceError, match=f"visual.fc.*{message}"):
        review(store(tmp_path, parts, settings))


@pytest.mark.parametrize(
    ("parts", "method", "named"),
    [
        ({"_weight_qdata": ones(8, 8, dtype=E4M3), "_weight_scale": torch.ones(8, 1)}, "torchao", "torchao"),
        ({"W_q": ones(4, 8), "scale": torch.ones(8), "nbits": ones(1)}, "hqq", "HQQ"),
        (
            {"weight": ones(8, 4, dtype=torch.uint8), "weight_scale": torch.ones(8), "weight_scale_2": torch.ones(1)},
            "modelopt",
            "NVFP4",
        ),
        ({"indices": ones(8, 4), "centroids": torch.ones(9, 2)}, "vptq", "vptq"),
    ],
)
def test_an_unknown_scheme_is_one_problem_that_names_it(tmp_path, parts, method, named):
    others = {f"visual.other.{part}": values.clone() for part, values in parts.items()}
    tensors = store(tmp_path, parts, {"quant_method": method}, others=others).tensors
    assert sorted(tensors) == ["visual.fc.weight", "visual.other.weight"]
    for name in sorted(tensors):
        with pytest.raises(SourceError, match=f"visual.fc.*{named}"):
            tensors[name]


def test_an_integer_buffer_is_no_quantization(tmp_path):
    tensor = store(tmp_path, {"indices": torch.tensor([0, 70000])}).tensors["visual.fc.indices"]
    assert (tensor.numpy().tolist(), source_grid(tensor)) == ([0, 70000], None)


def test_group_numbers_out_of_range(tmp_path):
    layer = Grouped(4)
    checkpoint = store(tmp_path, gptq_parts(layer, 4) | {"g_idx": layer.group - 1}, {"quant_method": "gptq"})
    with pytest.raises(SourceError, match="group numbers outside 0 to 3"):
        checkpoint.tensors["visual.fc.weight"].numpy()


def test_an_adapter_merges_into_a_dequantized_weight(tmp_path):
    layer, down, up = Grouped(4), original(8, 64).round(), original(96, 8).round()
    store(tmp_path, awq_parts(layer), {"quant_method": "awq"})
    save_file({"visual.fc.lora_A.weight": down, "visual.fc.lora_B.weight": up}, tmp_path / "adapter_model.safetensors")
    write_json(tmp_path / "adapter_config.json", {"r": 8, "lora_alpha": 8})
    check(open_checkpoint(tmp_path, lora=[tmp_path]), layer.weight + up @ down, "AWQ")
