"""Hub addresses, subfolders, and files that lie beside a model's folder."""

import pytest

from tests.sources.kit import adapter, assert_tower, review, save, write_json
from vlmconv.core.errors import SourceError
from vlmconv.sources import is_hub_id, open_checkpoint
from vlmconv.sources.address import parse_address


@pytest.mark.parametrize(
    ("text", "revision", "path"),
    [
        ("some/m-1.5", None, ""),
        (" some/m-1.5/\n", None, ""),
        ("some/m-1.5@refs/pr/3", "refs/pr/3", ""),
        ("some/m-1.5/a/b@v2", "v2", "a/b"),
        ("hf.co/some/m-1.5", None, ""),
        ("http://www.huggingface.co/some/m-1.5?library=transformers#usage", None, ""),
        ("https://huggingface.co/some/m-1.5@release/2", "release/2", ""),
        ("https://huggingface.co/some/m-1.5.git", None, ""),
        ("git@hf.co:some/m-1.5", None, ""),
        ("huggingface.co/some/m-1.5/tree/main/", "main", ""),
        ("https://huggingface.co/some/m-1.5/tree/refs%2Fpr%2F3/text%20encoder", "refs/pr/3", "text encoder"),
        ("https://huggingface.co/some/m-1.5/tree/refs/pr/3/a", "refs/pr/3", "a"),
        ("https://huggingface.co/some/m-1.5/blob/v2/config.json", "v2", "config.json"),
        ("https://huggingface.co/some/m-1.5/resolve/v2/a/b.safetensors?download=true", "v2", "a/b.safetensors"),
        ("hf://some/m-1.5", None, ""),
        ("hf://models/some/m-1.5@v2/a", "v2", "a"),
    ],
)
def test_addresses(text, revision, path):
    assert parse_address(text, (".json",)) == ("some/m-1.5", revision, path)


def test_what_is_no_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    for text in ("out/run/typo", "./a/b", "/a/b", "~/a/b", "a/b/../c", "a/b.json", "https://example.org/a/b"):
        assert not is_hub_id(text), text


def write_processor(folder, size):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "preprocessor_config.json", {"size": size})


@pytest.mark.parametrize("remote", [False, True])
def test_a_diffusers_pipeline(tmp_path, hub, remote):
    root = save(tmp_path / "pipeline" / "text_encoder").parent
    write_processor(root / "processor", 3)
    write_json(save(root / "tokenizer", {}, None) / "vocab.json", {"<image>": 7})
    write_json(root / "model_index.json", {})
    commit = hub.publish("someone/pipeline", root)
    start = "someone/pipeline" if remote else root
    for source in (start, f"{start}/text_encoder", f"{start}/text_encoder/config.json"):
        checkpoint = open_checkpoint(source)
        checkpoint.expect(checkpoint.tensors.values())
        assert_tower(checkpoint)
        assert (checkpoint.processor("image").data, checkpoint.token_id("<image>")) == ({"size": 3}, 7)
        assert checkpoint.commits == ({"someone/pipeline": commit} if remote else {})
        assert remote or root / "processor" / "preprocessor_config.json" in checkpoint.local_inputs()
        assert not review(checkpoint).problems
    with pytest.raises(SourceError, match=r"no folder or file 'encoder'.*text_encoder"):
        open_checkpoint("someone/pipeline/encoder")


def test_an_adapter_in_a_subfolder_on_the_hub(tmp_path, hub):
    adapter(save(tmp_path / "model") / "lora")
    hub.publish("someone/model", tmp_path / "model")
    assert "add --lora someone/model/lora" in review(open_checkpoint("someone/model")).problems[0]
    findings = review(open_checkpoint("someone/model", lora=["someone/model/lora"]))
    assert (findings.problems, findings.notes) == ([], ["merged someone/model/lora: 1 tensor changed"])


def test_only_a_training_step_takes_the_processor_of_its_parent(tmp_path):
    write_processor(tmp_path, 3)
    assert not open_checkpoint(save(tmp_path / "other")).processor("image").found
    step = save(tmp_path / "checkpoint-50")
    checkpoint = open_checkpoint(step)
    assert checkpoint.processor("image").data == {"size": 3}
    assert review(checkpoint).notes == [f"took preprocessor_config.json from {tmp_path}"]
    write_processor(step, 4)
    assert open_checkpoint(step).processor("image").data == {"size": 4}


def test_an_adapter_may_name_its_base_from_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save(tmp_path / "base")
    assert (
        "projector.weight" in open_checkpoint(adapter(tmp_path / "a" / "b", base_model_name_or_path="~/base")).tensors
    )
