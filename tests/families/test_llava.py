import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import vlmconv
from testkit.families.llava import ACCEPTED, ANYRES, CASES, LLAVA, NEXT, SIGLIP, SMALLER, original
from testkit.harness import Case, FamilyChecks, Published, Refused, Tiny, Workbench, image, renamed
from testkit.harness.checkpoints import write_files
from testkit.harness.checks import EXACT
from testkit.harness.editing import edited
from testkit.harness.published import write_weightless
from vlmconv.cli import main
from vlmconv.families.llava import convert as llava
from vlmconv.mmproj.metadata import strings
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.projectors.requirements import requirements
from vlmconv.runtime.libmtmd import Mtmd
from vlmconv.runtime.libmtmd.build import find_build
from vlmconv.verification.metrics import relative_error

CLASS_TOKEN_FIRST = """
#include <dlfcn.h>
#include <string.h>
void *ggml_concat(void *context, void *a, void *b, int axis) {
    void *ggml = dlopen(GGML, RTLD_LAZY);
    void *(*concat)(void *, void *, void *, int) = dlsym(ggml, "ggml_concat");
    const char *(*name)(void *) = dlsym(ggml, "ggml_get_name");
    return strcmp(name(b), "v.class_embd") ? concat(context, a, b, axis) : concat(context, b, a, axis);
}
"""


class TestLlava(FamilyChecks):
    cases = CASES
    published = [
        Published("llava-1.5-7b-hf"),
        Published("llava-1.5-7b-hf", options=SMALLER),
        Published("LLaVA-NeXT-Video-7B-hf", options=ACCEPTED),
        Published("LLaVA-NeXT-Video-7B-32K-bnb-4bit", options=ACCEPTED),
        Published("Video-LLaVA-7B-hf"),
    ]
    refusals = [
        Refused(LLAVA.but({"vision_feature_select_strategy": "full"}), message="select_strategy"),
        Refused(SIGLIP.but({"vision_feature_select_strategy": None}), message="select_strategy"),
        Refused(LLAVA.but({"projector_hidden_act": "silu"}), message="projector_hidden_act"),
        Refused(LLAVA.but({"vision_feature_layer": 4}), message="vision_feature_layer"),
        Refused(LLAVA.but({"vision_feature_layer": 0}), message="vision_feature_layer"),
        Refused(LLAVA, {"vision_feature_layer": [2, 1]}, "2 feature layers"),
        Refused(LLAVA, {"multimodal_projector_bias": False}, "rules it out"),
        Refused(LLAVA, {"vision_config.model_type": "dinov2"}, "no encoder of a kind"),
        Refused(LLAVA.but({"vision_config.num_attention_heads": 16}), message="heads of 8 channels.*--no-exact-clip"),
        Refused(LLAVA.but({"vision_config.num_attention_heads": 1}), message="two attention heads.*--no-exact-clip"),
        Refused(NEXT, message="--accept tile-order"),
        Refused(NEXT, {"image_grid_pinpoints": [[42, 50]]}, "whole number of tiles"),
        Refused(NEXT, {"image_grid_pinpoints": [42, 84]}, "list of pairs"),
        Refused(original(LLAVA, {"mm_projector_type": "linear"}), message="mm_projector_type"),
        Refused(original(LLAVA, {"mm_vision_select_feature": "cls_patch"}), message="mm_vision_select_feature"),
        Refused(original(NEXT, ANYRES | {"image_aspect_ratio": "anyres_max_9"}), message="image_aspect_ratio"),
    ]
    defaults = [("LlavaNextConfig", llava.DEFAULTS | {"image_grid_pinpoints": llava.PINPOINTS})]

    def test_the_default_file_is_exact_and_needs_nothing_of_the_build(self, benches):
        bench = benches(CASES[0])
        assert error(bench, bench.file("f16"), image(42, 42)) < EXACT
        assert not requirements(read_mmproj(bench.file("f16")).metadata)
        assert not any("class token" in warning for warning in vlmconv.plan(bench.source).warnings)

    def test_the_added_blocks_are_not_quantized(self, benches, tmp_path):
        bench = benches(CASES[0])
        requantized = vlmconv.quantize(bench.file("f16"), tmp_path / "q8_0.gguf", outtype="q8_0").path
        for file in (bench.file("q8_0"), requantized):
            types = {name: tensor.type.name for name, tensor in read_mmproj(file).tensors.items()}
            assert {types[name] for name in types if name.startswith(("v.blk.0.", "v.blk.1."))} == {"f16", "f32"}
            assert types["v.blk.2.attn_q.weight"] == "q8_0"

    def test_the_shift_block_of_an_earlier_release_is_not_quantized(self, benches, tmp_path):
        def rename(metadata, _):
            metadata["vlmconv.workarounds"] = strings(["llava-shift-block"])

        old = edited(benches(CASES[1]).file("f16"), tmp_path / "old.gguf", rename)
        tensors = read_mmproj(vlmconv.quantize(old, tmp_path / "q8_0.gguf", outtype="q8_0").path).tensors
        assert [tensors[f"v.blk.{block}.attn_q.weight"].type.name for block in (0, 1)] == ["f16", "q8_0"]
        assert "with the bug" in requirements(read_mmproj(old).metadata)[0]

    def test_the_flags_choose_the_file(self, benches, tmp_path):
        for flag, case in (("--exact-clip", CASES[0]), ("--no-exact-clip", CASES[1])):
            bench, file = benches(case), tmp_path / f"{case.name}.gguf"
            assert main(["convert", str(bench.source), "-o", str(file), "--outtype", "f16", flag]) == 0
            assert file.read_bytes() == bench.file("f16").read_bytes()

    def test_a_plain_file_keeps_the_position_table(self, benches):
        bench = benches(next(case for case in CASES if case.name == "plain"))
        file = read_mmproj(bench.file("f32"))
        stored = bench.references["vision"].model.vision_tower.embeddings.position_embedding.weight
        assert np.array_equal(file.tensors["v.position_embd.weight"].numpy(), stored)
        assert "vlmconv.workarounds" not in file.metadata

    def test_whole_tiles_are_counted(self, benches):
        bench = benches(next(case for case in CASES if case.name == "next-flat"))
        (cost,) = vlmconv.tokens(bench.file("f32"), image=(101, 53)).inputs
        assert cost.training_tokens == bench.references["vision"].count(image(101, 53))


def error(bench, file, picture, **runner):
    """Against the unaltered model, over all tokens in their order."""
    reference = bench.references["vision"]
    with Mtmd(file, threads=1, **runner) as runtime:
        return relative_error(runtime.encode(picture).rows, reference.embed(reference.preprocess(picture)))


@pytest.fixture(scope="module")
def class_token_first(tmp_path_factory):
    """A library that, preloaded, makes llama.cpp prepend the class token, as the fix of its fault does."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    folder = tmp_path_factory.mktemp("preload")
    (folder / "first.c").write_text(CLASS_TOKEN_FIRST)
    ggml = next(path for path in find_build(None).libraries if "ggml-base" in path.name)
    command = ["cc", "-shared", "-fPIC", f'-DGGML="{ggml}"', "-o", "first.so", "first.c", "-ldl"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "first.so"


#: At CLIP's epsilon: faint and strong embeddings, odd and even numbers of tokens, and the fewest and narrowest heads.
TOWERS = [
    (1e-3, {"intermediate_size": 64}),
    (1, {"patch_size": 6, "num_attention_heads": 8}),
    (1e3, {"patch_size": 2, "hidden_size": 32, "num_attention_heads": 2}),
]


@pytest.fixture(scope="module", params=TOWERS, ids=["faint", "even", "strong"])
def scaled(request, tmp_path_factory):
    scale, tower = request.param
    tiny = LLAVA.but({f"vision_config.{key}": value for key, value in (tower | {"layer_norm_eps": 1e-5}).items()})
    tiny = Tiny(tiny.files, values={r"\.embeddings\.": lambda values: values * scale})
    return Workbench(Case("scaled", tiny), tmp_path_factory.mktemp("scaled"))


@pytest.mark.parametrize("flash_attention", [False, True])
def test_the_class_token_is_put_first(scaled, flash_attention):
    assert error(scaled, scaled.file("f16"), image(42, 42), flash_attention=flash_attention) < EXACT


def test_the_default_file_is_right_without_the_fault(scaled, class_token_first, monkeypatch, tmp_path):
    plain = vlmconv.convert(scaled.source, tmp_path / "plain.gguf", outtype="f16", runtime="plain").path
    assert error(scaled, plain, image(42, 42)) > 0.1
    monkeypatch.setenv("LD_PRELOAD", str(class_token_first))
    assert error(scaled, plain, image(42, 42)) < EXACT
    assert error(scaled, scaled.file("f16"), image(42, 42)) < EXACT


def test_the_default_file_is_right_in_build_9222(scaled, b9222):
    assert error(scaled, scaled.file("f16"), image(42, 42), llama_cpp=b9222) < EXACT


@pytest.mark.skipif(not os.environ.get("VLMCONV_DEVICE"), reason="set VLMCONV_DEVICE and VLMCONV_LLAMA_CPP")
def test_the_class_token_is_put_first_with_sums_in_f16(scaled, b9222):
    """Without flash attention, a GPU also multiplies queries and keys in F16. A misplaced token costs over 0.1."""
    gpu = {"llama_cpp": b9222, "device": os.environ["VLMCONV_DEVICE"]}
    assert error(scaled, scaled.file("f16"), image(42, 42), **gpu) < 2e-2


def test_base_supplies_a_tower_that_cannot_be_found(tmp_path):
    source = original(LLAVA, {"mm_vision_tower": "/gone/clip"})(tmp_path)
    with pytest.raises(vlmconv.VlmconvError, match="--base"):
        vlmconv.plan(source)
    file = tmp_path / "out.gguf"
    vlmconv.convert(source, outfile=file, base=source / "tower")
    assert vlmconv.verify(file, source, base=source / "tower").passed


def test_published_original_plans(published, tmp_path):
    folders = {name: published / name for name in ("llava-v1.5-7b", "llava-1.5-7b-hf")}
    tower, source = tmp_path / "tower", tmp_path / "source"
    Published("llava-1.5-7b-hf").write(published, tower)
    config = json.loads((folders["llava-v1.5-7b"] / "config.json").read_text())
    names = json.loads((folders["llava-v1.5-7b"] / "pytorch_model.bin.index.json").read_text())["weight_map"]
    write_files(source, {"config.json": config | {"mm_vision_tower": "tower"}})
    own = renamed({"multi_modal_projector": "mm_projector", "linear_1": "0", "linear_2": "2"})
    vlmconv.plan(write_weightless(source, [own], names=names))
    for folder in (tower, source):
        (folder / "model.safetensors").unlink()
