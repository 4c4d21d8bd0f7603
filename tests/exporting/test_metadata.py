"""What a file says of its origin, and the keys that a user adds."""

import hashlib
import shutil

import pytest

import vlmconv
from vlmconv.mmproj.reader import read_gguf
from vlmconv.pipeline.opening import open_recorded

CARD = """---
license: other
license_name: tiny-licence
base_model:
- maker/tower
- /home/me/models/text
datasets: [maker/pictures]
language:
- no
pipeline_tag: image-text-to-text
tags: [small, "base_model:adapter:/home/me/models/text"]
model-index:
- name: nested
---
# A model
"""


@pytest.fixture(autouse=True)
def cached(hub, tmp_path):
    """The hub's cache knows the model and the dataset that `CARD` names."""
    for name in ("models--maker--tower", "datasets--maker--pictures"):
        (tmp_path / "cache" / name / "snapshots" / ("a" * 40)).mkdir(parents=True)


def general(source, **options):
    metadata = vlmconv.plan(source, **options).metadata
    fixed = ("architecture", "type", "file_type", "quantization_version")
    found = {key[8:]: value.plain() for key, value in metadata.items() if key.startswith("general.")}
    return {key: value for key, value in found.items() if key not in fixed}


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_the_card_is_recorded_on_request(tuned, encoding, newline):
    (tuned.base / "README.md").write_text(CARD, encoding, newline=newline)
    source = tuned.base.rename(tuned.base.with_name("Tiny-1B-Instruct"))
    assert general(source) == {}
    assert general(source, provenance=True) == {
        "name": "Tiny-1B-Instruct", "basename": "Tiny", "size_label": "1B", "finetune": "Instruct",
        "license": "other", "license.name": "tiny-licence", "languages": ["no"],
        "tags": ["small", "image-text-to-text"],
        "base_model.count": 1, "base_model.0.name": "tower", "base_model.0.organization": "maker",
        "base_model.0.repo_url": "https://huggingface.co/maker/tower",
        "dataset.count": 1, "dataset.0.name": "pictures", "dataset.0.organization": "maker",
        "dataset.0.repo_url": "https://huggingface.co/datasets/maker/pictures",
    }  # fmt: skip


def test_flags_win_over_the_adapters_card_and_that_over_the_bases(tuned):
    (tuned.base / "README.md").write_text(CARD.replace("---\n", "---\nmodel_name: The base\n", 1))
    (tuned.adapter / "README.md").write_text("---\nlicense: mit\n---\n")
    found = general(tuned.adapter, provenance=True, metadata={"general.base_models": [{"name": "mine"}]})
    assert (found["name"], found["license"]) == ("tuned", "mit") and "dataset.count" not in found
    assert {key for key in found if key.startswith(("base_model", "license."))} == {
        "base_model.count",
        "base_model.0.name",
    }


@pytest.mark.parametrize(
    "line",
    [
        "base_model: clients/acme", "base_model: acme", "base_model: file:///srv/acme", "datasets: [acme.jsonl]",
        "datasets: [clients/acme]", "tags: ['base_model:adapter:acme']", "tags: ['dataset:clients/acme']",
        "tags: [runs/acme]", "model_name: outputs/acme", "description: From C:/acme",
        "license_link: https://acme:password@example.org/terms", "license_name: API_KEY=acme",
        "tags: ['HF_TOKEN=acme', 'Bearer acme0123456789abcdef']", "tags: ['%2Fhome%2Facme', 'C:acme']",
    ],
)  # fmt: skip
def test_a_card_gives_no_name_that_may_be_private(tuned, line):
    (tuned.base / "README.md").write_text(f"---\nlicense: mit\n{line}\n---\n")
    found = general(tuned.base, provenance=True)
    assert found["license"] == "mit" and "acme" not in str(found)


def test_a_folder_on_the_hub_is_recorded(tuned, hub, tmp_path):
    shutil.copytree(tuned.base, tmp_path / "run/final")
    hub.publish("maker/run", tmp_path / "run")
    metadata = vlmconv.plan("hf.co/maker/run/tree/main/final", provenance=True).metadata
    assert metadata["vlmconv.source.model"].value == "maker/run/final"


@pytest.mark.parametrize("line", ["license: [mit", 'license: "\\U00110000"'])
def test_a_broken_card_is_a_warning(tuned, line):
    (tuned.base / "README.md").write_text(f"---\n{line}\n---\n")
    assert "README.md is not valid YAML" in vlmconv.plan(tuned.base, provenance=True).warnings[-1]


def test_commits_and_digests_are_recorded_but_no_path(tuned, hub, tmp_path):
    commit = hub.publish("maker/tiny", tuned.base)
    result = vlmconv.export("maker/tiny@main", tmp_path / "out", lora=tuned.adapter, text_model=tuned.text)
    digest = hashlib.sha256((tuned.adapter / "adapter_model.safetensors").read_bytes()).hexdigest()
    metadata = vlmconv.inspect(result.mmprojs[0].path).metadata
    assert {key[15:]: value for key, value in metadata.items() if key.startswith("vlmconv.source.")} == {
        "model": "maker/tiny", "commits": [f"maker/tiny@{commit}"], "lora": ["(local)"], "adapter_sha256": [digest],
    }  # fmt: skip
    assert digest.encode() in result.text_lora.read_bytes()
    assert not any(bytes(tmp_path) in path.read_bytes() for path in result.folder.iterdir())


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ({"general.tags": "one"}, {"tags": ["one"]}),
        ({"general.datasets": ["a", "b"]}, {"datasets": ["a", "b"]}),
        ({"general.base_models": ["mine"]}, {"base_model.count": 1, "base_model.0.name": "mine"}),
        ({"general.dataset.1.name": "b"}, {"dataset.count": 2, "dataset.1.name": "b"}),
        ({"general.base_model.count": 0}, {"base_model.count": 0}),
        ({"general.base_model.count": "1"}, {"base_model.count": 1}),
    ],
)
def test_keys_get_the_types_of_the_specification(tuned, given, written):
    assert general(tuned.base, metadata=given) == written


@pytest.mark.parametrize(
    "given",
    [
        {"general.name": ["a", "b"]}, {"general.version": 1.10}, {"general.tags": [1]}, {"general.Author": "a"},
        {"general.my key": "a"}, {"general.": "a"}, {"general.base_model.count": "many"},
        {"general.base_models": [{"Name": "a"}]}, {"general.base_models": [{"name": ["a"]}]},
    ],
)  # fmt: skip
def test_keys_and_types_outside_it_are_refused(tuned, given):
    with pytest.raises(vlmconv.UsageError, match=r"general\."):
        vlmconv.plan(tuned.base, metadata=given)


def test_an_unknown_key_is_kept_with_a_warning(tuned):
    plan = vlmconv.plan(tuned.base, metadata={"general.licence": "mit"})
    assert plan.metadata["general.licence"].value == "mit" and "Did you mean 'general.license'" in plan.warnings[0]


def test_a_file_leads_back_to_its_source(tuned, hub, tmp_path):
    commits = {"maker/tiny": hub.publish("maker/tiny", tuned.base), "me/tuned": hub.publish("me/tuned", tuned.adapter)}
    options = {"provenance": True, "set": "max_dynamic_patch=3"}
    from_hub = read_gguf(vlmconv.convert("maker/tiny", tmp_path / "a.gguf", lora="me/tuned", **options).path)
    with_folder = read_gguf(vlmconv.convert("maker/tiny", tmp_path / "b.gguf", lora=tuned.adapter, **options).path)
    local = read_gguf(vlmconv.convert(tuned.base, tmp_path / "c.gguf", **options).path)
    (tuned.base / "README.md").write_text("The branch moves on.")
    assert hub.publish("maker/tiny", tuned.base) != commits["maker/tiny"]
    checkpoint = open_recorded(from_hub, {})
    assert checkpoint.commits == commits and checkpoint.config().data["max_dynamic_patch"] == 3
    assert len(open_recorded(with_folder, {"lora": tuned.adapter}).adapters) == 1
    for file, trust, advice in (
        (with_folder, False, "--lora"),
        (local, False, "--source"),
        (from_hub, True, "--source"),
    ):
        with pytest.raises(vlmconv.UsageError, match=advice):
            open_recorded(file, {}, trust)


def test_the_datasets_of_an_earlier_stage_are_not_the_fine_tunes(tuned, hub, tmp_path):
    hub.publish("maker/tiny", tuned.base)
    tuned.config["base_model_name_or_path"] = "maker/tiny"
    tuned.save()
    tuned.write("README.md", "---\nlicense: mit\ndatasets: [maker/captions]\n---\n")
    hub.publish("maker/first", tuned.adapter)
    assert "captions" in str(general("maker/first", provenance=True))
    tuned.adapter, tuned.config["base_model_name_or_path"] = tmp_path / "second", "maker/first"
    tuned.save()
    found = general(tuned.adapter, provenance=True)
    assert found["license"] == "mit" and "captions" not in str(found)
