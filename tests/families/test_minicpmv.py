import json

import pytest

import vlmconv
from testkit.families.minicpmv import CASES, FOUR, OMNI, PROCESSOR, V25, V26, V46, V47
from testkit.harness import FamilyChecks, Published, Refused, Tiny, without
from testkit.harness.published import weightless
from vlmconv.families.minicpmv4_6.convert import MODEL_DEFAULTS, MiniCPMOcr, MiniCPMV46
from vlmconv.families.shared.towers.siglip import SIGLIP_DEFAULTS


class TestMiniCPMV(FamilyChecks):
    cases = CASES
    published = (Published("MiniCPM-V-2_6"), Published("MiniCPM-V-4"))
    refusals = [
        Refused(weightless(V26), {"version": None}, "--set version="),
        Refused(weightless(V26), {"version": 2.0}, "runs only MiniCPM-V 2.5, 2.6, 4.0, 4.5"),
        Refused(weightless(V26), {"scale_emb": 12}, "scale_emb is 12"),
        Refused(weightless(V26), {"query_num": 8}, "resampler.query"),
        Refused(weightless(V26), {"vision_config.layer_norm_eps": 1e-5}, "one epsilon"),
        Refused(weightless(V26), {"vision_config.image_size": 140}, "70 patches a side"),
        Refused(weightless(V26.but({"hidden_size": 160})), message="heads of 128"),
        Refused(weightless(V26.laid_out(without("post_layernorm"))), message="post_layernorm.weight is missing"),
        Refused(weightless(V46), {"merger_times": 2}, "merger_times is 2"),
        Refused(weightless(V46), {"merge_kernel_size": [4, 1]}, "merge_kernel_size"),
        Refused(weightless(V46), {"vision_config.window_kernel_size": [3, 3]}, "window_kernel_size"),
        Refused(weightless(V46), {"insert_layer_id": 3}, "after block 3"),
        Refused(
            weightless(V46.but(FOUR, PROCESSOR).but({"downsample_mode": "16x"})),
            message="choose with --set downsample_mode",
        ),
        Refused(weightless(V47), {"newline_id": None}, "--set newline_id="),
        Refused(weightless(V47), {"slice_end_id": 12}, "rows 12 to 13"),
    ]
    defaults = [
        ("MiniCPMV4_6Config", MODEL_DEFAULTS),
        ("MiniCPMV4_7Config", MODEL_DEFAULTS),
        ("MiniCPMOcrConfig", MiniCPMOcr.model_defaults),
        ("MiniCPMOcrConfig.vision_config", SIGLIP_DEFAULTS),
        ("MiniCPMV4_6Config.vision_config", SIGLIP_DEFAULTS),
        ("MiniCPMV4_7Config.vision_config", SIGLIP_DEFAULTS),
        ("MiniCPMV4_6ImageProcessorPil", MiniCPMV46.processor_defaults),
    ]


def test_published_4_5_plans(published, tmp_path):
    """Its config is published only inside an inventory, and without the processor's file."""
    (entry,) = json.loads((published / "MiniCPM-V-4_5/release_inventory_entry.json").read_text()).values()
    files = {"config.json": entry["config"], PROCESSOR: (published / "MiniCPM-V-4" / PROCESSOR).read_text()}
    plan = vlmconv.plan(weightless(Tiny(files))(tmp_path))
    (tmp_path / "model.safetensors").unlink()
    assert plan.metadata["clip.minicpmv_version"].value == 6


@pytest.mark.parametrize(
    ("model", "version", "number"),
    [(V25, None, 2), (V26, "2.5", 2), (V26, 2.6, 3), (V26, 4.0, 5), (V26, 4, 5), (V26, 4.5, 6), (OMNI, 2.6, 4),
     (OMNI, "4.5", 100045)],
)  # fmt: skip
def test_the_version_comes_from_the_config(tmp_path, model, version, number):
    plan = vlmconv.plan(weightless(model.but({"version": version}))(tmp_path))
    assert plan.metadata["clip.minicpmv_version"].value == number


def test_a_prompt_numbers_its_images(tmp_path):
    V46(tmp_path)
    file = vlmconv.convert(tmp_path, tmp_path / "mmproj.gguf").path
    first, second = vlmconv.tokens(file, image=["40x40", "50x50"], prompt="<image>|<image>").prompt.split("|")
    assert first.startswith("<image_id>0</image_id>") and second.startswith("<image_id>1</image_id>")
