"""What holds for every encoder that runs in PyTorch."""

from contextlib import suppress

import numpy as np
import pytest
import torch

import vlmconv
from testkit import support
from testkit.faults import zero
from testkit.harness import edited
from vlmconv.mmproj.metadata import i32s, string, u32
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import graph_class, graphs_of, roles
from vlmconv.projectors.graphs.base import GRAPHS
from vlmconv.runtime.encoding import Taps
from vlmconv.runtime.media import Image, Sound, Video
from vlmconv.runtime.pytorch.runner import TorchRunner, networks
from vlmconv.verification.metrics import relative_error

INPUTS = {"vision": Image.generate(75, 50), "audio": Sound.generate(1.2), "video": Video.generate(50, 44, 2)}


def run(file, taps=None):
    with TorchRunner(read_mmproj(file)) as loaded:
        return loaded.encode(INPUTS[loaded.modalities[0]], taps)


def test_every_type_without_a_graph_in_llama_cpp_has_an_encoder():
    graph_class("", "")
    assert {projector for (projector, _), graph in GRAPHS.items() if not graph.in_llama_cpp} == networks().keys()


def test_convert_and_inspect_say_what_runs_the_file(cli, each):
    only = [f"--only={value}" for value in each.case.options.values()]
    outcome = cli("convert", each.source, "-o", "file.gguf", "--verify", *only)
    assert outcome.status == 0 and "llama.cpp cannot load this file; `vlmconv encode`" in outcome.err
    assert "`vlmconv encode` only" in cli("inspect", "file.gguf").out


def test_every_matrix_can_be_tapped(each):
    file, widths = read_mmproj(each.file()), {}
    tapped = run(file.path, Taps("into:.*", lambda name, values: widths.update({name: values.shape[-1]})))
    matrices = [name for name, role in roles(file.metadata, file.tensors).items() if role is Role.MATRIX]
    assert {f"into:{name}": file.tensors[name].shape[-1] for name in matrices}.items() <= widths.items()
    assert np.array_equal(tapped.rows, run(file.path).rows)


def test_verify_names_the_faulty_block(each, tmp_path):
    name = next(name for name in read_mmproj(each.file()).tensors if name[1:] == ".blk.1.ffn_up.bias")
    (check,) = each.checks(edited(each.file(), tmp_path / "bad.gguf", zero(name)))
    assert check.diagnosis.block == 1 and "It differs before" not in check.diagnosis.message


@pytest.mark.parametrize("name", ["mllama", "qwen-vl", "video", "audio"])  # Kanana's tower reads values as it runs.
def test_all_work_stays_on_the_chosen_device(models, name):
    """PyTorch refuses to mix devices, and its meta device, which has only shapes, shows that without a GPU."""
    file = read_mmproj(models[name].file())
    (graph,) = graphs_of(file.metadata, file.tensors)
    network = networks()[graph.projector](graph, torch.device("meta"))
    rows = network.embed(INPUTS[network.modality])
    assert rows.is_meta and rows.numel() == run(file.path).rows.size


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_gives_the_same_rows(each):
    with TorchRunner(read_mmproj(each.file()), "cuda") as loaded:
        assert relative_error(loaded.encode(INPUTS[loaded.modalities[0]]).rows, run(each.file()).rows) < 2e-3


def test_damaged_keys_give_our_errors(each, tmp_path):
    file = read_mmproj(each.file())
    wrong = {"UINT32": [u32(0), u32(3), u32(2**31 - 1)], "STRING": [string("x")], "INT32[]": [i32s([]), i32s([99])]}
    for key, value in file.metadata.items():
        if key.startswith(("clip.vision.", "clip.audio.")) and not key.endswith("_pixels"):
            for other in [None, *wrong.get(value.type_name, [])]:
                with suppress(vlmconv.VlmconvError):
                    encoding = run(support.edited(file.path, tmp_path / "bad.gguf", {key: other}))
                    assert len(encoding.rows) == sum(encoding.chunks), (key, other)


def test_a_missing_tensor_is_named(each, tmp_path):
    name = next(name for name in read_mmproj(each.file()).tensors if name.endswith("ffn_down.weight"))
    with pytest.raises(vlmconv.FormatError, match=f"{name} is missing"):
        run(support.edited(each.file(), tmp_path / "bad.gguf", names={name: None}))


def test_quantize_takes_these_files(each, tmp_path):
    smaller = vlmconv.quantize(each.file("f16"), tmp_path / "q8_0.gguf", outtype="q8_0").path
    assert smaller.stat().st_size < each.file("f16").stat().st_size and each.checks(smaller)[0].passed


def test_lock_build_and_check_take_these_files(cli, each, tmp_path):
    only = "".join(f'only = "{value}"\n' for value in each.case.options.values())
    target = f"[targets.model]\nsource = '{each.source}'\nouttype = 'f16'\noutfile = 'built.gguf'\n{only}"
    (tmp_path / "vlmconv.toml").write_text(target)
    assert [cli(command).status for command in ("lock", "build", "check")] == [0, 0, 0]
    assert (tmp_path / "built.gguf").read_bytes() == each.file("f16").read_bytes()
