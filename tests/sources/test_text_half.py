"""The text model of a fine-tune: its tensors against peft's, its config, and its files."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from tests.sources.kit import (
    CONFIG,
    ROOTS,
    adapter,
    in_pieces,
    review,
    review_text,
    save,
    save_sharded,
    tower_names,
    weights,
    write_json,
)
from tests.sources.models import assert_weights, llava, randomize, tuned
from vlmconv.core.errors import SourceError
from vlmconv.core.findings import Findings
from vlmconv.sources import is_adapted, is_tied, open_checkpoint
from vlmconv.sources.names import canonical

pytestmark = [pytest.mark.usefixtures("bitsandbytes"), pytest.mark.filterwarnings("ignore::UserWarning")]

TABLE, HEAD = "embed_tokens.weight", "lm_head.weight"
TEXT_LORA = {"layers.0.fc.lora_A.weight": (2, 5), "layers.0.fc.lora_B.weight": (5, 2)}
#: How the tables were trained, and whether they are then still one.
TRAININGS = {
    "neither": ({}, True),
    "lora on the table": ({"target_modules": ["embed_tokens"]}, False),
    "dora on the table": ({"target_modules": ["embed_tokens"], "use_dora": True}, False),
    "lora on the head": ({"target_modules": ["lm_head"]}, False),
    "lora on both": ({"target_modules": ["embed_tokens", "lm_head"]}, False),
    "tied lora": ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "saved table": ({"modules_to_save": ["embed_tokens"]}, False),
    "saved head": ({"modules_to_save": ["lm_head"]}, False),
    "both saved": ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
    "saved tied": ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "tokens": ({"trainable_token_indices": [17, 3]}, True),
    "other tokens": ({"trainable_token_indices": {"embed_tokens": [3], "lm_head": [5, 4]}}, False),
}


def assert_tables(checkpoint, model):
    """Compared with what the unmerged model computes, since peft's merge adds both changes to a tied table."""
    table = model.get_input_embeddings()(torch.arange(checkpoint.tensors[TABLE].shape[0]))
    head = model.get_output_embeddings()(torch.eye(16)).T
    for name, expected in ((TABLE, table), (TABLE if is_tied(checkpoint) else HEAD, head)):
        np.testing.assert_allclose(in_pieces(checkpoint.tensors[name], 37), expected.detach().ravel(), atol=1e-6)
    assert checkpoint.config().data["text_config"]["vocab_size"] == len(head)
    assert not review_text(checkpoint).problems


@pytest.mark.parametrize("resized", [False, True])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("training", TRAININGS)
def test_the_tables_are_those_of_training(tmp_path, training, tied, resized):
    options, stays_tied = TRAININGS[training]
    (model := llava(tied)).save_pretrained(tmp_path / "base")
    if resized:
        model.resize_token_embeddings(23, mean_resizing=False)
    model = tuned(model, **{"target_modules": ["o_proj"]} | options).eval()
    model.save_pretrained(tmp_path / "lora", save_embedding_layers=resized)
    checkpoint = open_checkpoint(tmp_path / "lora", base=tmp_path / "base")
    if not resized or tied or not review_text(checkpoint).problems:
        assert_tables(checkpoint, model)
        assert is_tied(checkpoint) == (tied and stays_tied)
        assert checkpoint.config().data["tie_word_embeddings"] == (tied and stays_tied)
    else:
        assert "only one was saved resized" in review_text(checkpoint).problems[0]
        saved = load_file(tmp_path / "lora/adapter_model.safetensors")
        assert sum(values.shape == (23, 16) for name, values in saved.items() if "original" not in name) == 1
    assert_tables(open_checkpoint(model), model)


def test_trained_tokens_lengthen_a_table_that_was_not_saved(tmp_path):
    for indices in ([21, 20], [21]):
        (model := llava(tied=True)).save_pretrained(tmp_path / "base")
        model.resize_token_embeddings(22, mean_resizing=False)
        model = tuned(model, target_modules=["o_proj"], trainable_token_indices=indices)
        model.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
        checkpoint = open_checkpoint(tmp_path / "lora", base=tmp_path / "base")
        if len(indices) == 2:
            assert_tables(checkpoint, model)
        else:
            assert "save_embedding_layers=True" in review_text(checkpoint).problems[0]


def laid_out(model, layout):
    tensors = {}
    for name, values in model.state_dict().items():
        module, _, stack = name.rpartition(".")
        if not module.endswith("experts") or layout == "stacked":
            tensors[name] = values
        elif layout == "transposed":
            tensors[name] = values.mT
        else:
            matrices = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
            for number, expert in enumerate(values):
                parts = zip(matrices, expert.chunk(len(matrices)), strict=True)
                tensors |= {f"{module}.{number}.{matrix}.weight": part for matrix, part in parts}
    return {name: values.contiguous().numpy().copy() for name, values in tensors.items()}


@pytest.mark.parametrize("layout", ["stacked", "transposed", "one by one"])
@pytest.mark.parametrize("is_early_peft", [False, True])
@pytest.mark.parametrize(
    ("ffn", "stacks"), [(6, ["gate_up_proj", "down_proj"]), (8, ["gate_up_proj", "down_proj"]), (6, ["down_proj"])]
)
def test_stacked_experts_equal_pefts_merge(tmp_path, layout, is_early_peft, ffn, stacks):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    config = Qwen3MoeConfig(**sizes, vocab_size=9, num_experts=3, num_experts_per_tok=1, moe_intermediate_size=ffn)
    randomize((model := Qwen3MoeForCausalLM(config)).parameters(), 0)
    model.model.layers[0].mlp.experts.is_transposed = is_early_peft  # Up to 0.18, peft took the sides so.
    base = save(tmp_path / "base", laid_out(model, layout))
    targets = {"target_modules": ["q_proj"], "target_parameters": [f"experts.{stack}" for stack in stacks]}
    model = tuned(model, **targets, rank_pattern={"down_proj": 2}, alpha_pattern={"experts.gate_up_proj": 5})
    model.save_pretrained(tmp_path / "lora")
    checkpoint = open_checkpoint(base, lora=[tmp_path / "lora"])
    assert not review_text(checkpoint).problems
    for name, values in laid_out(model.merge_and_unload(), layout).items():
        tensor = checkpoint.tensors[canonical(name)]
        np.testing.assert_allclose(in_pieces(tensor, 50).reshape(tensor.shape), values, atol=1e-6, err_msg=name)
        assert is_adapted(tensor) == (
            "q_proj" in name or (".experts." in name and (len(stacks) == 2 or "down" in name))
        )


def test_square_experts_alone_are_refused(tmp_path):
    stacks = {"layers.0.experts.gate_up_proj": (2, 8, 8), "layers.0.experts.down_proj": (2, 8, 4)}
    lora = adapter(
        tmp_path / "lora", {"layers.0.experts.lora_A.weight": (4, 8), "layers.0.experts.lora_B.weight": (8, 4)}
    )
    checkpoint = open_checkpoint(save(tmp_path / "base", weights(0, stacks)), lora=[lora])
    assert "square experts" in review_text(checkpoint).problems[0]


def test_a_text_model_that_opengvlabs_code_wrapped_in_peft(tmp_path):
    layers = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([torch.nn.ModuleDict({"fc": torch.nn.Linear(8, 6)})])})
    model = torch.nn.ModuleDict({"language_model": tuned(layers, target_modules=["fc"], lora_alpha=8)})
    tensors = {name: values.numpy().copy() for name, values in model.state_dict().items()}
    assert "no adapter_config.json" in review_text(open_checkpoint(save(tmp_path, tensors))).problems[0]
    save(tmp_path, tensors, {"use_llm_lora": 4, "use_backbone_lora": 0})
    model.language_model = model.language_model.merge_and_unload()
    assert_weights(open_checkpoint(tmp_path), model, 1e-6)
    (tmp_path / "empty").mkdir()
    assert_weights(open_checkpoint(tmp_path / "empty", base=tmp_path), model, 1e-6)


@pytest.mark.parametrize("module", ["layers.7.fc", "decoder.0.fc"])
def test_a_text_module_without_a_place_stops_only_the_text_model(tmp_path, module):
    lora = adapter(tmp_path / "lora", {f"{module}.lora_A.weight": (2, 9), f"{module}.lora_B.weight": (9, 2)})
    checkpoint = open_checkpoint(save(tmp_path / "base"), lora=[lora])
    assert not review(checkpoint).problems
    assert f"{module}.lora_A.weight" in review_text(checkpoint).problems[0]


def test_text_weights_beside_an_adapter_are_merged_or_refused(tmp_path):
    base, lora, trained = save(tmp_path / "base"), adapter(tmp_path / "lora", TEXT_LORA), weights(1)
    save_file({f"model.{TABLE}": trained[TABLE]}, lora / "tokens.safetensors")
    checkpoint = open_checkpoint(lora, base=base)
    np.testing.assert_array_equal(checkpoint.tensors[TABLE].numpy(), trained[TABLE])
    assert is_tied(checkpoint) and not review_text(checkpoint).problems
    for name in (TABLE, "layers.0.fc.weight"):
        save_file({name: weights(2)[name]}, lora / "more.safetensors")
        checkpoint = open_checkpoint(lora, base=base)
        assert "more.safetensors" in review_text(checkpoint).problems[0]
        assert not review(checkpoint).problems


def test_an_mmproj_takes_its_token_row_from_the_trained_table(tmp_path):
    lora = adapter(tmp_path / "lora", {f"base_model.model.{TABLE}": (13, 5)})
    checkpoint, findings = open_checkpoint(save(tmp_path / "base"), lora=[lora]), Findings()
    checkpoint.review([*tower_names(checkpoint.tensors), TABLE], ROOTS, findings)
    assert (findings.problems, checkpoint.tensors[TABLE].shape) == ([], (13, 5))


def test_a_text_model_without_its_head_takes_that_of_an_untied_base(tmp_path):
    base = save(tmp_path / "base", weights() | {HEAD: weights(1)[TABLE]}, CONFIG | {"tie_word_embeddings": False})
    assert not is_tied(open_checkpoint(save(tmp_path / "bare", config=None), base=base))
    assert is_tied(open_checkpoint(save(tmp_path / "tied", config={"hidden_size": 5}), base=base))


def test_stale_shards_stop_only_the_output_that_they_differ_in(tmp_path):
    checkpoint = open_checkpoint(save(save_sharded(tmp_path), weights() | {TABLE: weights(1)[TABLE]}))
    assert not review(checkpoint).problems
    assert "two sets of weights" in review_text(checkpoint).problems[0]


@pytest.mark.parametrize("prefix", ["", "text_model."])
def test_a_text_only_fine_tune_keeps_its_config_and_gets_no_text_weights(tmp_path, prefix):
    shapes = {"embed_tokens.weight": (11, 5), "layers.0.fc.weight": (5, 5)}
    whole = {prefix + name: shape for name, shape in (shapes | {"layers.1.fc.weight": (5, 5)}).items()}
    whole |= {HEAD: (11, 5), "visual.fc.weight": (5, 8), "mtp.fc.weight": (5, 5)}
    rope = {"rope_theta": 1e4, "mrope_section": [1, 2]}
    text = {"model_type": "toy_text", "hidden_size": 5, "layer_types": ["a", "b"], "rope_parameters": rope}
    base = save(tmp_path / "base", weights(0, whole), CONFIG | {"text_config": text, "tie_word_embeddings": False})
    own = {"model_type": "toy", "hidden_size": 5, "rope_parameters": {"rope_theta": 1e6}, "tie_word_embeddings": True}
    checkpoint = open_checkpoint(save(tmp_path / "own", weights(1, shapes), own), base=base)
    assert set(checkpoint.tensors) == {*(prefix + name for name in shapes), "visual.fc.weight", "mtp.fc.weight"}
    np.testing.assert_array_equal(checkpoint.tensors[prefix + TABLE].numpy(), weights(1, shapes)[TABLE])
    expected = own | {"model_type": "toy_text", "rope_parameters": rope | {"rope_theta": 1e6}}
    assert checkpoint.config().data == CONFIG | {"text_config": expected, "tie_word_embeddings": True}
    assert not review_text(checkpoint).problems and not review(checkpoint).problems


def test_files_come_from_the_adapter_its_run_the_source_and_the_base(tmp_path):
    run = tmp_path / "welds"
    folders = [adapter(run / "checkpoint-6"), run, save(tmp_path / "source"), save(tmp_path / "base")]
    for folder in reversed(folders):
        for file in ("generation_config.json", "preprocessor_config.json"):
            write_json(folder / file, {"from": folder.name})
        write_json(folder / "added_tokens.json", {"<new>": folders.index(folder)})
        checkpoint = open_checkpoint(folders[2], lora=[folders[0]], base=folders[3])
        files, name = checkpoint.find_file("absent.json", "generation_config.json")
        assert json.loads(files.content(name, 99)) == checkpoint.document(name).data == {"from": folder.name}
        assert checkpoint.processor("image").data == {"from": folder.name}
        assert checkpoint.token_id("<new>") == folders.index(folder)
    assert open_checkpoint(folders[0], base=folders[3]).name == "welds"


def test_granite_speechs_own_adapter_is_applied_once(tmp_path):
    expected = open_checkpoint(save(tmp_path / "plain"), lora=[adapter(tmp_path / "lora", TEXT_LORA)]).tensors
    model = save(tmp_path / "model", config=CONFIG | {"has_lora_adapter": True})
    assert "has no adapter" in review_text(open_checkpoint(model)).problems[0]
    adapter(model, TEXT_LORA, base_model_name_or_path="/gone")
    tower = adapter(tmp_path / "tower", base_model_name_or_path="model")
    ways = [(model, {}), (model, {"lora": [model]}), (tmp_path / "lora", {"base": model}), (tower, {})]
    for source, options in [*ways, (model, {"lora": [tmp_path / "lora"]})]:
        checkpoint = open_checkpoint(source, **options)
        name = "layers.0.fc.weight"
        np.testing.assert_array_equal(checkpoint.tensors[name].numpy(), expected[name].numpy())
        assert not review_text(checkpoint).problems and not review(checkpoint).problems


def test_an_adapter_may_be_trained_on_another(tmp_path):
    first = adapter(tmp_path / "first", base_model_name_or_path=save(tmp_path / "base").name)
    second = adapter(tmp_path / "second", base_model_name_or_path="first")
    name = "visual.blocks.0.fc.weight"
    expected = open_checkpoint(tmp_path / "base", lora=[first, second]).tensors[name]
    np.testing.assert_array_equal(open_checkpoint(second).tensors[name].numpy(), expected.numpy())
    with pytest.raises(SourceError, match="circle"):
        open_checkpoint(adapter(first, base_model_name_or_path="second"))


def test_every_stage_of_training_is_an_adapter_of_the_checkpoint(tmp_path):
    first = adapter(tmp_path / "first", TEXT_LORA, base_model_name_or_path=save(tmp_path / "base").name)
    second, name = adapter(tmp_path / "second", TEXT_LORA, base_model_name_or_path="first"), "visual.blocks.0.fc.weight"
    save(first, {name: weights(3)[name]}, None, "vit.safetensors")
    for folder in (first, second):
        write_json(folder / "preprocessor_config.json", {"stage": folder.name})
    checkpoint = open_checkpoint(second)
    assert len(checkpoint.adapters) == 2 and checkpoint.processor("image").data["stage"] == "second"
    np.testing.assert_array_equal(checkpoint.tensors[name].numpy(), weights(3)[name])
    np.testing.assert_array_equal(checkpoint.unmerged.tensors[name].numpy(), weights()[name])
    assert not review(checkpoint).problems
    (first / "vit.safetensors").rename(first / "tower.safetensors")
    assert "tower.safetensors" in review(open_checkpoint(second)).problems[0]


def test_an_earlier_stage_is_not_left_out(tmp_path):
    first = adapter(tmp_path / "first", base_model_name_or_path=(base := save(tmp_path / "base")).name)
    second = adapter(tmp_path / "second", base_model_name_or_path="first")
    for source, options in [(base, {"lora": [second]}), (second, {"base": base})]:
        with pytest.raises(SourceError, match="trained on top of the adapter first"):
            open_checkpoint(source, **options)
    assert len(open_checkpoint(first, lora=[second]).adapters) == 2
    assert len(open_checkpoint(second, base=save(tmp_path / "merged", weights(1))).adapters) == 1


@pytest.mark.parametrize(
    ("path", "name"),
    [("checkpoint-5", "model"), ("checkpoints/checkpoint-5", "model"), ("bot/v0-20250101-120000/checkpoint-5", "bot")],
)
def test_a_step_is_named_after_its_run_and_never_after_the_user(tmp_path, monkeypatch, path, name):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "alice"))
    assert open_checkpoint(save(tmp_path / "alice" / path)).name == name
