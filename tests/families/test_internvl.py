import json

import pytest

import vlmconv
from testkit.families.internvl import CASES, CHAT, PIXELS, chat, opengvlab
from testkit.harness import FamilyChecks, Published, Refused, image
from testkit.harness.checkpoints import write_files
from testkit.harness.published import write_weightless
from vlmconv.runtime.libmtmd import Mtmd
from vlmconv.verification.metrics import relative_error


class TestInternVL(FamilyChecks):
    cases = CASES
    published = [
        *(Published(f"InternVL3-{size}-hf") for size in ("1B", "2B", "8B", "38B")),
        Published("InternVL2-1B", [opengvlab]),
        Published("InternVL3-2B-edited", [opengvlab]),
        Published("InternVL2_5-8B", [opengvlab], borrow="InternVL2-1B"),
        Published("InternVideo2_5-Chat-8B-resave", [opengvlab], borrow="InternVL2-1B"),
    ]
    refusals = [
        Refused(chat({"ps_version": "v1"}), message="ps_version"),
        Refused(chat({"vision_config.norm_type": "rms_norm"}), message="norm_type"),
        Refused(chat({"vision_config.qk_normalization": True}), message="qk_normalization"),
    ]

    def test_legacy_gives_the_default_file(self, benches, tmp_path):
        bench = benches(CASES[0])
        legacy = vlmconv.convert(bench.source, outfile=tmp_path / "legacy.gguf", outtype="f32", runtime="legacy")
        assert legacy.path.read_bytes() == bench.file("f32").read_bytes()

    def test_only_the_plain_file_is_wrong_in_build_9222(self, benches, b9222):
        reference, picture, errors = benches(CASES[0]).references["vision"], image(56, 56), []
        for case in (CASES[0], CASES[-1]):
            with Mtmd(benches(case).file("f16"), llama_cpp=b9222) as runtime:
                rows = runtime.encode(picture).rows
            errors.append(relative_error(rows, reference.embed(reference.preprocess(picture))))
        assert errors[0] < 2e-3 and errors[1] > 0.1

    def test_one_tile_is_counted_once(self, benches):
        file = benches(next(case for case in CASES if case.name == "one-tile")).file()
        (cost,) = vlmconv.tokens(file, image=(333, 250)).inputs
        assert (cost.tokens, cost.training_tokens) == (16, 16)


@pytest.mark.parametrize("model", ["dense", "moe"])
def test_intern_s1_plans(published, tmp_path, model):
    entry = json.loads((published / "Intern-S1-and-S1-mini/configs_and_name_templates.json").read_text())[model]
    blocks = range(entry["config"]["vision_config"]["num_hidden_layers"])
    names = {template.replace("#", str(block)) for template in entry["templates"] for block in blocks}
    write_files(tmp_path, {"config.json": entry["config"], "preprocessor_config.json": PIXELS})
    vlmconv.plan(write_weightless(tmp_path, names=names))
    (tmp_path / "model.safetensors").unlink()


def test_a_shortened_6b_tower_is_filled_to_45_blocks(tmp_path):
    """Only planned: the runtime takes RMS norm only at the full width and depth, which makes a file of gigabytes."""
    tower = {"hidden_size": 3200, "num_attention_heads": 25, "norm_type": "rms_norm", "qk_normalization": True}
    write_files(tmp_path, CHAT.but({f"vision_config.{key}": value for key, value in tower.items()}).files)
    plan = vlmconv.plan(write_weightless(tmp_path, [opengvlab]))
    (tmp_path / "model.safetensors").unlink()
    assert sum(tensor.name.endswith("attn_q_norm.weight") for tensor in plan.tensors) == 45
