"""The plugin of docs/adding-a-family.md, and the slips of a new author. Each runs in a process of its own."""

import json
import os
import re

import pytest
import torch
import transformers
from safetensors.torch import save_file

from testkit.harness.checkpoints import seeded, write_files
from testkit.support import ROOT, process

DOCUMENTED = dict(
    re.findall(r"```python\n# (\S+)\n(.*?)```", (ROOT / "docs/adding-a-family.md").read_text(), re.DOTALL)
)
INSTALLED = {
    "owl-1.dist-info/METADATA": "Name: owl\nVersion: 1\n",
    "owl-1.dist-info/entry_points.txt": "[vlmconv.families]\nowl = owl_vlmconv\n",
}
TOWER = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 48,
    "patch_size": 8, "hidden_act": "silu",
}  # fmt: skip
PIXELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.25, 0.3], "size": {"height": 48, "width": 48}}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    config = {"architectures": ["OwlForConditionalGeneration"], "hidden_size": 32, "vision_config": TOWER}
    folder = write_files(tmp_path_factory.mktemp("owl"), {"config.json": config, "preprocessor_config.json": PIXELS})
    eye = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**TOWER, vision_use_head=False))
    shapes = {f"eye.{name}": tuple(value.shape) for name, value in eye.state_dict().items()}
    shapes |= {"beak.0.weight": (32, 64), "beak.0.bias": (32,), "beak.2.weight": (32, 32), "beak.2.bias": (32,)}
    tensors = {name: torch.tensor(seeded(name, shape)).float() for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture
def with_plugin(tmp_path):
    """Installs the documented files, less those that are None and with each `old` text replaced by its `new`."""

    def install(files=(), replace=()):
        texts = {name: text for name, text in (DOCUMENTED | INSTALLED | dict(files)).items() if text is not None}
        for old, new in replace:
            assert any(old in text for text in texts.values())
            texts = {name: text.replace(old, new) for name, text in texts.items()}
        path = os.pathsep.join(map(str, (ROOT, write_files(tmp_path / "site", texts))))
        return lambda *arguments: process("-m", "vlmconv", *arguments, cwd=tmp_path, PYTHONPATH=path)

    return install


def test_the_documented_plugin_verifies(with_plugin, source):
    run = with_plugin()
    result = run("convert", source, "--outtype", "f16", "--verify", "--json")
    assert result.status == 0, result.err
    assert result.json["verification"][0]["passed"]
    assert [line.split(".")[0] for line in result.json["warnings"]] == ["llama"]
    (owl,) = run("models", "owl", "--json").json["families"]
    assert "unchecked" not in owl["reference"] and owl["differences"][0].startswith("letterboxing")


def test_without_a_reference_it_is_unchecked(with_plugin, source):
    run = with_plugin({"owl_vlmconv/reference.py": None})
    assert "has no reference" in run("convert", source, "--dry-run").err
    assert re.search(r"^Owl .* unchecked$", run("models").out, re.MULTILINE)


def test_a_key_that_the_runtime_ignores_is_named(with_plugin, source):
    run = with_plugin(replace=[('activation="silu"', 'keys={"spatial_merge_size": 2}')])
    assert "does not read clip.vision.spatial_merge_size" in run("convert", source, "--dry-run").err


def test_an_unknown_activation_is_one_plain_error(with_plugin, source):
    outcome = with_plugin(replace=[('activation="silu"', 'activation="mish"')])("convert", source)
    assert outcome.status == 2 and "activation 'mish' must be one of" in outcome.err


def test_without_a_graph_misspelt_names_get_a_warning(with_plugin, source):
    slips = [('"janus_pro"', '"ldp"'), ('"ln2"', '"ln_2"'), ('activation="silu"', "output_width=32")]
    run = with_plugin({"owl_vlmconv/graph.py": None}, slips)
    outcome = run("convert", source, "--dry-run")
    assert outcome.status == 0 and "has no graph" in outcome.err and "has no v.blk.0.ln_2.bias" in outcome.err


def test_its_own_graph_checks_the_file(with_plugin, source):
    run = with_plugin(replace=[('"janus_pro"', '"ldp"')])
    outcome = run("convert", source, "--dry-run")
    assert outcome.status == 2 and "clip.vision.projector.scale_factor is missing" in outcome.err


def test_its_own_option_is_a_flag_a_manifest_key_and_a_lock_entry(with_plugin, source, tmp_path):
    run = with_plugin(
        replace=[
            ("import Affects,", "import Option, Affects,"),
            ("differences=[BARS]", 'options={"owl_eps": Option("another epsilon", "NUMBER")}'),
            ('activation="silu"', 'eps=float(self.job.options.get("owl_eps", 1e-6))'),
        ]
    )
    key = "clip.vision.attention.layer_norm_epsilon"
    assert run("convert", source, "--dry-run", "--json", "--owl-eps", "0.5").json["metadata"][key]["value"] == 0.5
    (tmp_path / "vlmconv.toml").write_text(f'[targets.owl]\nsource = {json.dumps(str(source))}\nowl-eps = "0.5"\n')
    assert run("lock").status == 0
    assert re.search(rf'owl_eps = "0.5".*{key}" = "FLOAT32 0.5"', (tmp_path / "vlmconv.lock").read_text(), re.DOTALL)
