"""The generators in llama.cpp's converter, and the real layouts behind the names that it makes up."""

import json

import pytest
import torch
from safetensors.torch import save

import vlmconv
from testkit.dynamic import named
from testkit.families.pixtral import MISTRAL3
from testkit.families.qwen import QWEN2, QWEN35
from testkit.harness import Case, Tiny, Workbench, image, prefixed, renamed
from testkit.harness.checkpoints import write_files
from vlmconv.projectors import upstream

WHOLE = QWEN35.laid_out(prefixed("model."))
BARE = named(QWEN35, "Qwen3_5Model", "qwen3_5")
READOUT = {"readout.safetensors": save({"weight": torch.ones(4, 160)})}
D3 = READOUT | {"decision_config.json": {"format_id": "d3-code-readout-v1"}}
#: Each model, its files beside the usual ones, and the plain model whose file it must give.
LAYOUTS = {
    "ClefModel": (
        WHOLE,
        {"joint_head_config.json": {"hidden_size": 8}, "joint_head.safetensors": save({"norm.bias": torch.ones(8)})},
        QWEN35,
    ),
    "OpenJevModel": (WHOLE, {"helper/shim.py": ""}, QWEN35),
    "H2OLightningModel": (WHOLE, {"h2o_lightning_shim.py": "", "serve_config.json": {}}, QWEN35),
    "PplxDeciderModel": (BARE, READOUT | {"decision_config.json": {"temperature": 1}}, QWEN35),
    "MiniCPMOCRForSequenceClassification": (
        named(WHOLE, "MiniCPMOCRForSequenceClassification", "minicpm_ocr"),
        {},
        QWEN35,
    ),
    "Qwen2VLModel": (named(QWEN2, "Qwen2VLModel", "qwen2_vl"), {}, QWEN2),
    "Mistral3Model": (
        MISTRAL3.but({"architectures": ["Mistral3Model"], "text_config.is_causal": False}).laid_out(
            renamed({r"^model\.": "", r"language_model\.model": "language_model"})
        ),
        {},
        MISTRAL3,
    ),
}


def bench(folder, tiny, files=(), **options):
    return Workbench(Case("", lambda source: write_files(tiny(source), dict(files)), options=options), folder)


@pytest.mark.parametrize("key", ["architectures", "model_type"])
def test_generators_are_refused_as_such(tmp_path, key):
    source = Tiny({"config.json": {}}, {"embed_tokens.weight": (2, 2)})(tmp_path)
    for name in upstream.GENERATORS:
        (source / "config.json").write_text(json.dumps({key: [name] if key == "architectures" else name}))
        with pytest.raises(vlmconv.PlanError, match=f"{name}. makes speech or music.*convert_hf_to_gguf"):
            vlmconv.plan(source)


@pytest.mark.parametrize("name", LAYOUTS)
def test_another_head_leaves_the_file_as_it_is(tmp_path, name):
    tiny, files, plain = LAYOUTS[name]
    other, usual = bench(tmp_path / "other", tiny, files), bench(tmp_path / "usual", plain)
    assert other.file("f16").read_bytes() == usual.file("f16").read_bytes()
    assert vlmconv.plan(other.source).warnings == vlmconv.plan(usual.source).warnings
    assert all(check.passed for check in other.checks(other.file("f16")))


@pytest.mark.parametrize(("settings", "most"), [({}, 1_638_400), ({"max_pixels": 90_000}, 90_000)])
def test_decision_3_has_the_pixel_limits_of_its_own_code(tmp_path, settings, most):
    d3 = bench(tmp_path, BARE, D3, set=settings)
    metadata = vlmconv.plan(d3.source, set=settings).metadata
    assert [metadata[f"clip.vision.image_{end}_pixels"].value for end in ("min", "max")] == [65_536, most]
    assert all(check.passed for check in d3.checks(d3.file("f16"), [image(64, 64), image(384, 320)]))
