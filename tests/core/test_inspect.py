import gguf
import pytest

import vlmconv
from testkit.support import edited
from tests.core.text_header import text_model
from vlmconv.mmproj.metadata import boolean, f32s, i32, i32s, string, u32
from vlmconv.mmproj.reader import read_gguf
from vlmconv.mmproj.types import BF16, F16


def test_a_right_file(cli, mmproj):
    outcome = cli("inspect", mmproj, "--tensors")
    assert outcome.status == 0 and not outcome.err
    assert all(part in outcome.out for part in ("InternVL", "[0.41, 0.52, 0.63]", "v.blk.1.ls2.weight", "No errors"))
    data = cli("inspect", mmproj, "--json").json
    assert data["ok"] and data["encoders"][0]["row_width"] == 160
    assert data["bytes_by_type"]["f16"] == sum(t.n_bytes for t in gguf.GGUFReader(mmproj).tensors if t.tensor_type == 1)


def test_workarounds_are_shown(tiny, tmp_path):
    path = vlmconv.convert(tiny.save(), tmp_path).path
    assert vlmconv.inspect(path).workarounds == ("internvl-positions-in-bias",)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"metadata": {"clip.vision.patch_size": None}}, "clip.vision.patch_size is missing"),
        ({"metadata": {"clip.vision.block_count": i32(2)}}, "is INT32, but the runtime reads it as UINT32"),
        ({"metadata": {"clip.vision.image_mean": i32s([0, 0, 0])}}, "reads it as FLOAT32[]"),
        ({"metadata": {"clip.use_silu": boolean(True)}}, "both set"),
        ({"metadata": {"clip.has_vision_encoder": None}}, "neither clip.has_vision_encoder"),
        ({"metadata": {"clip.projector_type": string("\x1b[2J")}}, "does not know the vision projector type"),
        ({"metadata": {"clip.vision.preproc_min_tiles": u32(3)}}, "leaves no such grid"),
        ({"metadata": {"clip.vision.image_size": u32(112)}}, "v.patch_embd.bias has shape"),
        ({"names": {"mm.model.mlp.1.weight": None}}, "mm.model.mlp.1.weight is missing"),
        ({"names": {"v.blk.1.ln2.bias": "v.blk.1.ln_2.bias"}}, "v.blk.1.ln2.bias is missing"),
        ({"types": {"v.position_embd.weight": F16}}, "is f16, on which the runtime aborts"),
    ],
)
def test_faults(cli, mmproj, tmp_path, change, fault):
    outcome = cli("inspect", edited(mmproj, tmp_path / "bad.gguf", **change))
    assert outcome.status == 1 and fault in outcome.out and "\x1b" not in outcome.out


def overwrite(path, wanted, data):
    """The start of each wanted tensor's bytes, or with None all of them with zeros."""
    with open(path, "r+b") as file:
        for index, tensor in enumerate(read_gguf(path).tensors.values()):
            if wanted(index, tensor):
                file.seek(tensor.offset)
                file.write(data or bytes(tensor.nbytes))
    return path


@pytest.mark.parametrize(
    ("outtype", "data", "fault"),
    [
        ("f16", b"\x01\xfe", "NaN or infinity in 1 tensor: v.blk.1.attn_q.weight"),
        ("bf16", b"\x80\x7f", "NaN or infinity"),
        ("q8_0", b"\x00\x7e", "NaN or infinity"),
        ("f32", b"\x00\x00\x00\xf0", "values up to 1.6e+29"),
    ],
)
def test_values_are_read(tiny, tmp_path, outtype, data, fault):
    path = vlmconv.convert(tiny.save(), tmp_path / "a.gguf", outtype=outtype).path
    assert vlmconv.inspect(path).ok
    (found,) = vlmconv.inspect(overwrite(path, lambda _, tensor: tensor.origin == "v.blk.1.attn_q.weight", data)).faults
    assert fault in found


def test_several_files_each_get_their_faults(cli, mmproj, tmp_path):
    zeros = overwrite(edited(mmproj, tmp_path / "zeros.gguf"), lambda index, _: index % 2, None)
    mean = edited(mmproj, tmp_path / "mean.gguf", {"clip.vision.image_mean": f32s([123.7, 116.3, 103.5])})
    outcome = cli("inspect", mmproj, zeros, "absent.gguf", mean)
    assert outcome.status == 1 and outcome.out.splitlines()[-1] == "Errors in 3 of 4 files"
    assert all(part in outcome.out for part in ("weights are all zero", "cannot read absent.gguf", "out of range"))


def test_a_bf16_kernel_is_a_warning(mmproj, tmp_path):
    result = vlmconv.inspect(edited(mmproj, tmp_path / "a.gguf", types={"v.patch_embd.weight": BF16}))
    assert result.ok and "not every back end" in result.warnings[0]


def test_a_type_without_a_description_gets_the_common_checks(mmproj, tmp_path):
    result = vlmconv.inspect(edited(mmproj, tmp_path / "a.gguf", {"clip.projector_type": string("ldpv2")}))
    assert result.ok and "only the common keys" in result.warnings[0]


@pytest.mark.hub
def test_early_files_with_up_and_down_reversed_are_right(smolvlm, tmp_path):
    path = vlmconv.convert(smolvlm, tmp_path, outtype="q8_0").path
    pairs = [
        (f"v.blk.{n}.ffn_up.{part}", f"v.blk.{n}.ffn_down.{part}") for n in range(12) for part in ("weight", "bias")
    ]
    names = {**dict(pairs), **{down: up for up, down in pairs}}
    assert vlmconv.inspect(edited(path, tmp_path / "early.gguf", names=names)).faults == ()


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        ({"filler": 150_000}, None),
        ({"width": 40, "deepstack": 3}, None),
        ({"width": 192}, "are 160 wide, but"),
        ({"deepstack": 3}, "3 deepstack layers and so takes 640; if both are of one model, convert the mmproj again"),
        ({"tokens": ["<img>"]}, "lacks the marker token '</img>'"),
    ],
)
def test_the_pair(cli, mmproj, tmp_path, model, fault):
    outcome = cli("inspect", mmproj, "--text-model", text_model(tmp_path / "text.gguf", **model))
    assert outcome.status == (1 if fault else 0) and (fault or "the widths and markers fit") in outcome.out


def test_the_pair_the_wrong_way_round(cli, mmproj, tmp_path):
    assert "not an mmproj" in cli("inspect", text_model(tmp_path / "text.gguf"), "--text-model", mmproj).err
    assert "not a text model" in cli("inspect", mmproj, "--text-model", mmproj).err


@pytest.mark.parametrize("value", [None, string(""), string("future")])
def test_a_file_of_no_known_type_is_not_said_to_run(cli, mmproj, tmp_path, value):
    path = edited(mmproj, tmp_path / "a.gguf", {"clip.projector_type": value})
    outcome = cli("inspect", path)
    assert outcome.status == 1 and "runs in" not in outcome.out
    assert ("'future'" if value and value.value else "clip.projector_type is missing") in outcome.out
    assert not vlmconv.inspect(path).encoders[0].runs_in_llama_cpp


def test_an_absent_setting_is_a_warning(mmproj, tmp_path):
    result = vlmconv.inspect(edited(mmproj, tmp_path / "a.gguf", {"clip.vision.preproc_max_tiles": None}))
    assert result.ok and "lacks clip.vision.preproc_max_tiles, so llama.cpp cuts" in result.warnings[0]
