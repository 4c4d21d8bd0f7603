"""`verify --text-model` on a fine-tune, as `export` writes it."""

import json
import re
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import torch
from safetensors.torch import save_file

import vlmconv
from testkit.harness import image
from testkit.harness.checkpoints import seeded
from tests.exporting.text_models import WIDTH
from vlmconv.cli.verify import result_lines
from vlmconv.mmproj.contents import Contents, Entry
from vlmconv.mmproj.metadata import u32
from vlmconv.mmproj.reader import read_gguf
from vlmconv.mmproj.types import F32, Q4_0, Q8_0
from vlmconv.writing.sinks import emit

QUESTION = ("--prompt", "What is this")


@pytest.fixture(scope="module")
def tuned(pairs, tmp_path_factory):
    """The arguments that name a fine-tune, its mmproj and its base's text model; and its text LoRA."""
    pair, folder = pairs("tiles"), tmp_path_factory.mktemp("tuned")
    shapes = {
        "text_model.layers.0.self_attn.o_proj": (WIDTH, WIDTH),
        "connector.modality_projection.proj": (WIDTH, 256),
    }
    tensors = {
        f"base_model.model.model.{module}.lora_{side}.weight": torch.tensor(seeded(module + side, shape)).float()
        for module, (outputs, inputs) in shapes.items()
        for side, shape in (("A", (4, inputs)), ("B", (outputs, 4)))
    }
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 2, "base_model_name_or_path": str(pair.source)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    result = vlmconv.export(folder, tmp_path_factory.mktemp("exported") / "out", text_model=pair.text_model)
    return ("verify", result.mmprojs[0].path, "--source", folder, "--text-model", pair.text_model), result.text_lora


def test_a_fine_tune_passes_with_its_lora(tuned, cli, tmp_path):
    command, lora = tuned
    for seed in (1, 2):
        PIL.Image.fromarray(image(144, 48, seed).pixels).save(tmp_path / f"{seed}.png")
    outcome = cli(*command, "--text-lora", lora, *QUESTION, "--image", tmp_path, "--json")
    assert (outcome.status, [answer["path"][-5:] for answer in outcome.json["answers"]]) == (0, ["1.png", "2.png"])
    assert all(answer["mean_kl"] < 1e-3 and answer["top1_agreement"] > 0.95 for answer in outcome.json["answers"])


def test_an_exported_folder_is_checked_whole(tuned, cli, tmp_path):
    adapter, folder = tuned[0][3], tuned[0][1].parent
    PIL.Image.fromarray(image(144, 48).pixels).save("photo.png")
    outcome = cli("verify", folder, "--source", adapter, "--image", "photo.png", *QUESTION, "--json")
    assert (outcome.status, outcome.json["status"], len(outcome.json["answers"])) == (0, "pass", 1)
    assert outcome.json["text_weights"]["compared_tensors"] > 10
    inspected = cli("inspect", folder)
    assert inspected.status == 0 and inspected.out.splitlines()[-1] == "No errors found in 3 files"


def test_answers_that_nobody_asked_for_may_be_left_out(tuned, monkeypatch):
    monkeypatch.setattr("vlmconv.verification.generation.original.available_memory", lambda: 1000)
    result = vlmconv.verify(tuned[0][1].parent, tuned[0][3])
    assert result.passed and not result.answers and "will not fit in memory" in " ".join(result.not_checked)


def test_preprocess_applies_to_the_answers_too(pairs, tmp_path):
    pair, noise = pairs("rows that see each other"), np.random.default_rng(0).integers(256, size=(60, 200, 3))
    PIL.Image.fromarray(noise.astype(np.uint8)).save(tmp_path / "wide.png")
    asked = {"image": tmp_path / "wide.png", "text_model": pair.text_model, "prompt": QUESTION[1]}
    plain, cured = (vlmconv.verify(pair.mmproj, pair.source, preprocess=on, **asked).answers[0] for on in (False, True))
    assert [cause.where for cause in plain.causes] == ["rows"]
    assert cured.passed and cured.mean_kl < 1e-3


def test_equal_words_are_told_from_equal_probabilities(tuned):
    result = vlmconv.verify(tuned[0][1], tuned[0][3], text_model=tuned[0][5], prompt=QUESTION[1])
    same = replace(result, answers=(replace(result.answers[0], answer=result.answers[0].reference_answer),))
    assert "The words agree, but their probabilities do not" in "\n".join(result_lines(same))


def test_its_base_fails_although_the_mmproj_is_right(tuned, cli, tmp_path):
    outcome = cli(*tuned[0], *QUESTION, "--report", "page.html")
    assert outcome.status == 1
    assert "Is the file right? Yes" in outcome.out
    assert outcome.out.splitlines()[-1].startswith("Failed: the weights in")
    page = (tmp_path / "page.html").read_text()
    assert "At fault: the text weights" in page
    assert "&lt;unused" in page and "<unused" not in page


@pytest.mark.parametrize("type_", [Q8_0, Q4_0], ids=str)
def test_a_forgotten_lora_fails_in_every_type(tuned, cli, tmp_path, type_):
    *command, text_model = tuned[0]
    outcome = cli(*command, coarse(text_model, tmp_path / "q.gguf", type_), *QUESTION, "--json")
    (answer,) = outcome.json["answers"]
    assert (outcome.status, outcome.json["status"], answer["text_type"]) == (1, "wrong_file", type_.name)
    assert "0% of the adapter's update" in outcome.json["text_weights"]["deviations"][-1]


def coarse(source, target, type_):
    """A copy whose FFNs are padded to whole blocks, and end in this type."""
    file = read_gguf(source)
    padded = {name: tensor.pad_first(64) for name, tensor in file.tensors.items() if re.search("ffn_(up|gate)", name)}
    padded |= {name: tensor.pad_last(64) for name, tensor in file.tensors.items() if "ffn_down" in name}
    entries = [
        Entry(name, type_ if "ffn_down" in name else F32, "", tensor)
        for name, tensor in (file.tensors | padded).items()
    ]
    keys = {**file.metadata, "llama.feed_forward_length": u32(64)}
    emit(Contents.of(keys, entries), target, digest=False, threads=1, progress=None)
    return target


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "needs a question"),
        (("--prompt", "<__media__> Well?"), "the question alone"),
        ((*QUESTION, "--video", "."), "leave out --video"),
        ((*QUESTION, "--text-lora", "absent.gguf"), "absent.gguf"),
        ((*QUESTION, "--text-lora", "TEXT"), "could not apply"),
    ],
)
def test_wrong_flags_are_refused(tuned, cli, flags, message):
    command = tuned[0]
    outcome = cli(*command, *(command[-1] if flag == "TEXT" else flag for flag in flags))
    assert outcome.status == 2 and message in outcome.err


def test_a_prompt_needs_a_text_model(tuned, cli):
    assert "go with --text-model" in cli(*tuned[0][:-2], *QUESTION).err
