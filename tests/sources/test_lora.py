"""Merging, against peft's own merge."""

import json
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.numpy import load_file, save_file

from tests.sources.kit import FC, adapter, assert_tower, in_pieces, review, review_text, save, weights, write_json
from tests.sources.models import LLAVA_ROOTS, assert_weights, llava, randomize, tuned
from vlmconv.core.errors import SourceError
from vlmconv.sources import open_checkpoint
from vlmconv.sources.lora.merge import on_grid

pytestmark = pytest.mark.usefixtures("bitsandbytes")

#: A few float32 roundings of values near 1, in peft's arithmetic.
TOLERANCE = 1e-6
EVERY_KIND = ["q_proj", "fc1", "linear_2", "patch_embedding", "position_embedding", "embed_tokens"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    llava().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True},
        {"use_dora": True},
        {"rank_pattern": {"layers.1.mlp.fc1": 2, "fc1": 3}, "alpha_pattern": {r"^model.vision_tower.*0\..*q_proj": 9}},
        {"target_modules": ["q_proj"], "modules_to_save": ["multi_modal_projector", "post_layernorm"]},
        {"target_modules": ["fc1"], "bias": "all"},
        {"target_modules": ["fc1"], "bias": "lora_only"},
        {"target_modules": ["fc1"], "lora_bias": True},
    ],
    ids=lambda options: "-".join(options) or "plain",
)
def test_equals_pefts_merge(base, tmp_path, options):
    model = tuned(llava(), **{"target_modules": EVERY_KIND} | options)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    checkpoint = open_checkpoint(base, lora=[tmp_path])
    in_memory = open_checkpoint(model)
    for name, tensor in checkpoint.tensors.items():
        np.testing.assert_array_equal(in_memory.tensors[name].numpy(), tensor.numpy())
        np.testing.assert_array_equal(in_pieces(tensor, 37), tensor.numpy().ravel())
    assert_weights(checkpoint, model.merge_and_unload(), TOLERANCE)
    findings = review(checkpoint, LLAVA_ROOTS)
    assert not findings.problems
    assert len(findings.warnings) == (options.get("target_modules") != ["fc1"])
    assert all("also changes the text model" in warning for warning in findings.warnings)


@pytest.mark.parametrize("use_dora", [False, True])
def test_fused_qkv_and_convolutions_of_each_rank(tmp_path, use_dora):
    layers = {"qkv": torch.nn.Linear(8, 24), "one": torch.nn.Conv1d(4, 6, 3), "three": torch.nn.Conv3d(3, 6, (2, 4, 4))}
    model = torch.nn.ModuleDict({"visual": torch.nn.ModuleDict(layers)})
    save(tmp_path / "base", {name: values.numpy() for name, values in model.state_dict().items()})
    model = tuned(model, target_modules=list(layers), use_dora=use_dora)
    model.save_pretrained(tmp_path / "lora")
    checkpoint = open_checkpoint(tmp_path / "base", lora=[tmp_path / "lora"])
    merged = model.merge_and_unload()
    assert_weights(checkpoint, merged, TOLERANCE)
    value = checkpoint.tensors["visual.qkv.weight"].split(3)[2]
    np.testing.assert_allclose(value.numpy(), merged.visual.qkv.weight[16:].detach(), atol=TOLERANCE)


def test_several_adapters_merge_in_order(base, tmp_path):
    model = llava()
    for seed in (1, 2):
        model = tuned(model, seed, target_modules=["fc1"], use_dora=seed == 2)
        model.save_pretrained(tmp_path / str(seed), safe_serialization=seed == 1)
        model = model.merge_and_unload()
    checkpoint = open_checkpoint(base, lora=[tmp_path / "1", tmp_path / "2"])
    assert_weights(checkpoint, model, TOLERANCE)
    assert review(checkpoint, LLAVA_ROOTS).notes == [f"merged {tmp_path}/{seed}: 2 tensors changed" for seed in (1, 2)]


def test_a_whole_peft_state_dict_saved_by_a_trainer(base, tmp_path):
    model = tuned(llava(), target_modules=["fc1"], modules_to_save=["multi_modal_projector"])
    save(tmp_path, {name: values.numpy() for name, values in model.state_dict().items()})
    assert "no adapter_config.json" in review(open_checkpoint(tmp_path), LLAVA_ROOTS).problems[0]
    model.save_pretrained(tmp_path)
    assert not review(open_checkpoint(tmp_path), LLAVA_ROOTS).problems
    assert_weights(open_checkpoint(tmp_path), model.merge_and_unload(), TOLERANCE)


def test_a_peft_model_in_memory_takes_its_active_adapter_once():
    model = get_peft_model(llava(), LoraConfig(target_modules=["q_proj"]))
    model.add_adapter("other", LoraConfig(target_modules=["fc2"], modules_to_save=["multi_modal_projector"]))
    randomize(model.parameters(), 3)
    model.set_adapter("other")
    before = {name: tensor.numpy() for name, tensor in open_checkpoint(model).tensors.items()}
    model.merge_adapter()
    after = open_checkpoint(model)
    for name, values in before.items():
        np.testing.assert_allclose(after.tensors[name].numpy(), values, rtol=0, atol=TOLERANCE)
    with pytest.warns(UserWarning, match="already merged"):
        assert_weights(after, model.merge_and_unload())


def test_an_adapter_as_the_source_finds_its_base(tmp_path):
    model = save(tmp_path / "model")
    lora = adapter(tmp_path / "lora", base_model_name_or_path="model")
    write_json(lora / "preprocessor_config.json", {"size": 3})
    expected = {name: tensor.numpy() for name, tensor in open_checkpoint(model, lora=[lora]).tensors.items()}
    for source in (lora, lora / "adapter_config.json", lora / "adapter_model.safetensors"):
        checkpoint = open_checkpoint(source)
        assert_tower(checkpoint, expected)
        assert checkpoint.processor("image").data == {"size": 3}
        assert checkpoint.config().data["architectures"] == ["Toy"]
    moved = model.rename(tmp_path / "moved")
    with pytest.raises(SourceError, match=r"base_model_name_or_path is 'model'.*--base"):
        open_checkpoint(lora)
    assert_tower(open_checkpoint(lora, base=moved), expected)


def test_the_projector_that_llava_saves_beside_its_adapter(tmp_path):
    tower = {name: values for name, values in weights().items() if name != "projector.weight"}
    lora = adapter(tmp_path / "lora", {"layers.0.fc.lora_A.weight": (2, 5), "layers.0.fc.lora_B.weight": (5, 2)})
    projector = {"base_model.model.model.projector.weight": torch.from_numpy(weights()["projector.weight"])}
    torch.save(projector, lora / "non_lora_trainables.bin")
    assert_tower(open_checkpoint(lora, base=save(tmp_path / "base", tower)))


def test_the_text_modules_of_an_adapter_are_counted(tmp_path):
    shapes = {f"{FC}.lora_A.weight": (2, 8), f"{FC}.lora_B.weight": (6, 2), "lm_head.weight": (11, 5)}
    shapes |= {"layers.0.fc.lora_A.weight": (2, 5), "layers.0.fc.lora_B.weight": (5, 2)}
    [warning] = review(open_checkpoint(save(tmp_path / "model"), lora=[adapter(tmp_path / "lora", shapes)])).warnings
    assert "also changes the text model, in 2 of its 3 modules" in warning


def test_an_adapter_on_a_module_that_wraps_the_layer(tmp_path):
    lora = adapter(tmp_path / "lora")
    expected = open_checkpoint(save(tmp_path / "plain"), lora=[lora]).tensors["visual.blocks.0.fc.weight"]
    wrapped = save(tmp_path / "wrapped", {name.replace("fc.", "fc.linear."): v for name, v in weights().items()})
    checkpoint = open_checkpoint(wrapped, lora=[lora])
    np.testing.assert_array_equal(checkpoint.tensors["visual.blocks.0.fc.linear.weight"].numpy(), expected.numpy())
    assert not review(checkpoint).problems


def test_a_tower_that_opengvlabs_code_wrapped_in_peft(tmp_path):
    model = torch.nn.ModuleDict({"visual": torch.nn.ModuleDict({"fc": torch.nn.Linear(8, 6)})})
    model.visual = tuned(model.visual, target_modules=["fc"], lora_alpha=8)
    save(tmp_path, {name: values.numpy() for name, values in model.state_dict().items()}, {"use_backbone_lora": 4})
    model.visual = model.visual.merge_and_unload()
    assert_weights(open_checkpoint(tmp_path), model, TOLERANCE)


def test_an_adapter_that_changes_nothing_is_warned_of(tmp_path):
    model = save(tmp_path / "model")
    text = adapter(tmp_path / "text", {"llm.fc.lora_A.weight": (2, 5), "llm.fc.lora_B.weight": (5, 2)})
    findings = review(open_checkpoint(model, lora=[text]))
    assert "changes no tensor of the tower" in findings.warnings[0]
    assert not findings.problems
    file = adapter(tmp_path / "untrained") / "adapter_model.safetensors"
    save_file(load_file(file) | {f"{FC}.lora_B.weight": np.zeros((6, 2), np.float32)}, file)
    assert "all zeros" in review(open_checkpoint(model, lora=[file.parent])).warnings[0]


@pytest.mark.parametrize("module", ["visual.blocks.7.fc", "vision_tower.blocks.0.fc", "blocks.0.fc"])
def test_a_tower_tensor_that_matches_nothing_is_a_problem(tmp_path, module):
    lora = adapter(tmp_path / "lora", {f"{module}.lora_A.weight": (2, 8), f"{module}.lora_B.weight": (6, 2)})
    [problem] = review(open_checkpoint(save(tmp_path / "model"), lora=[lora])).problems
    assert f"{module}.lora_A.weight" in problem
    assert "Did you mean 'visual.blocks.0.fc.weight'" in problem


def test_a_saved_module_that_matches_nothing_is_a_problem(tmp_path):
    lora = adapter(tmp_path / "lora", {"visual.blocks.7.fc.weight": (6, 8)})
    assert "match nothing" in review(open_checkpoint(save(tmp_path / "model"), lora=[lora])).problems[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peft_type": "IA3"}, "only LoRA"),
        ({"r": 4}, "the rank is 4 for visual.blocks.0.fc, but its tensors have rank 2"),
        ({"lora_alpha": "16"}, "lora_alpha is '16'"),
        ({"rank_pattern": {"(": 1}}, "not a regular expression"),
        ({"use_dora": True}, "no lora_magnitude_vector"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed base weights"),
        ({"init_lora_weights": "of_a_later_release"}, "changed base weights"),
        ({"use_qalora": True}, "use_qalora is set"),
        ({"velora_config": {"scale": 1}}, "velora_config is set"),
        ({"use_later_variant": True}, "use_later_variant is set"),
        ({"shapes": {f"{FC}.lora_A.weight": (2, 8)}}, "no lora_B for visual.blocks.0.fc.weight"),
        ({"shapes": {f"{FC}.lora_A.weight": (2, 9), f"{FC}.lora_B.weight": (6, 2)}}, r"\[2, 9\] does not fit"),
        ({"shapes": {f"{FC}.lora_A.weight": (2, 8), f"{FC}.lora_B.weight": (7, 2)}}, r"\[7, 2\] does not fit"),
        ({"shapes": {f"{FC}.weight": (8, 6)}}, r"\[8, 6\] does not fit"),
    ],
)
def test_adapters_that_cannot_be_merged(tmp_path, options, message):
    with pytest.raises(SourceError, match=message):
        review(open_checkpoint(save(tmp_path / "model"), lora=[adapter(tmp_path / "lora", **options)]))


def test_only_an_unknown_option_stops_an_mmproj_that_the_adapter_seems_not_to_change(tmp_path):
    model, text = save(tmp_path / "model"), {"layers.0.fc.lora_A.weight": (2, 5), "layers.0.fc.lora_B.weight": (5, 2)}
    checkpoint = open_checkpoint(model, lora=[adapter(tmp_path / "lora", text, use_qalora=True, later_option=None)])
    assert not review(checkpoint).problems
    assert "use_qalora is set" in review_text(checkpoint).problems[0]
    with pytest.raises(SourceError, match="later_option is set"):
        open_checkpoint(model, lora=[adapter(tmp_path / "lora", text, later_option=2)])


def test_published_adapter_configs_are_accepted(published, tmp_path):
    files = sorted(published.glob("*/adapter_config.json"))
    assert files
    for file in files:
        config = json.loads(file.read_text())
        shapes = {f"{FC}.lora_A.weight": (config["r"], 8), f"{FC}.lora_B.weight": (6, config["r"])}
        shutil.copyfile(file, adapter(tmp_path / "lora", shapes) / file.name)
        down, up = weights(5, shapes).values()
        expected = weights()["visual.blocks.0.fc.weight"] + config["lora_alpha"] / config["r"] * up @ down
        merged = open_checkpoint(save(tmp_path / "model"), lora=[tmp_path / "lora"]).tensors
        np.testing.assert_allclose(merged["visual.blocks.0.fc.weight"].numpy(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("rank", [1, 3, 64, 513])
def test_the_product_of_the_factors_is_exact_so_no_blas_can_change_it(rank):
    random = np.random.default_rng(rank)
    left, right = (random.uniform(0.5, 1, shape).astype(np.float32) for shape in ((4, rank), (rank, 4)))
    left[1:] *= np.exp(random.normal(0, 5, (3, rank)))
    left, right = on_grid(left, axis=1), on_grid(right, axis=0)
    exact = np.vectorize(Fraction)
    assert (exact(left @ right) == exact(left) @ exact(right)).all()


def test_merging_streams_from_several_threads(tmp_path):
    names = [f"visual.blocks.{number}.fc" for number in range(8)]
    model = save(tmp_path / "model", weights(shapes={f"{name}.weight": (1024, 1024) for name in names}))
    shapes = {f"{name}.lora_A.weight": (2, 1024) for name in names}
    lora = adapter(tmp_path / "lora", shapes | {f"{name}.lora_B.weight": (1024, 2) for name in names})
    tensors = open_checkpoint(model, lora=[lora]).tensors.values()
    pieces = [(tensor, start) for tensor in tensors for start in range(0, tensor.size, 1 << 15)]

    def digest(piece):
        return hash(piece[0].read(piece[1], piece[1] + (1 << 15)).tobytes())

    tracemalloc.start()
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(digest, pieces))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert together == list(map(digest, pieces))
    assert peak < 4 << 20  # One of the eight tensors.
