"""What a trainer left is merged, shown not to matter, or refused."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import vlmconv
from tests.sources.kit import adapter, assert_tower, review, review_text, save, weights, write_json
from vlmconv.sources import open_checkpoint

FC = "visual.blocks.0.fc.weight"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("alpha", [3, 0.03])
def test_an_adapter_beside_full_weights_is_merged_exactly_once(tmp_path, dtype, alpha):
    base = save(tmp_path / "base")
    folder = adapter(save(tmp_path / "out"), base_model_name_or_path="base", lora_alpha=alpha)
    merged = {name: tensor.numpy() for name, tensor in open_checkpoint(base, lora=[folder]).tensors.items()}

    def opened(tensors):
        stored = {name: torch.tensor(values).to(dtype) for name, values in tensors.items()}
        save_file(stored, folder / "model.safetensors")
        return open_checkpoint(folder), stored[FC].float().numpy()

    checkpoint, stored = opened(weights())
    np.testing.assert_allclose(checkpoint.tensors[FC].numpy(), stored + merged[FC] - weights()[FC], atol=1e-6)
    assert (review(checkpoint).problems, review(checkpoint).warnings) == ([], [])
    checkpoint, stored = opened(merged)
    np.testing.assert_array_equal(checkpoint.tensors[FC].numpy(), stored)
    assert (review(checkpoint).problems, review(checkpoint).warnings) == ([], [])
    [problem] = review(opened(weights() | {FC: weights()[FC] * 1.02})[0]).problems
    assert "equal neither" in problem and f"add --lora {folder}" in problem


def test_an_adapter_whose_base_is_gone_stops_only_what_it_would_change(tmp_path):
    folder = adapter(save(tmp_path / "out"), base_model_name_or_path="/gone")
    assert "cannot be compared" in review(open_checkpoint(folder)).problems[0]
    assert not review_text(open_checkpoint(folder)).problems
    assert len(open_checkpoint(folder, base=save(tmp_path / "base")).adapters) == 1
    named = open_checkpoint(folder, lora=[folder])
    assert len(named.adapters) == 1 and not review(named).problems
    assert_tower(chosen := open_checkpoint(folder / "model.safetensors"))
    assert not review(chosen).problems


@pytest.mark.parametrize(
    ("name", "is_refused"),
    [
        ("vision_adapter.weight", True),
        ("post_projector.0.weight", True),
        ("gate.weight", True),
        ("audio_tower.fc.weight", False),
        ("gen_vision_model.fc.weight", False),
        ("reward_head.weight", False),
    ],
)
def test_a_module_that_may_be_the_encoders_is_refused(tiny, name, is_refused):
    width = tiny.tensors["mlp1.3.weight"].shape[0]
    tiny.tensors[name] = np.ones((width, width), np.float32)
    folder = tiny.save()
    if is_refused:
        with pytest.raises(vlmconv.PlanError, match=f"{name}.*--set ignore_modules={name.partition('.')[0]}"):
            vlmconv.plan(folder)
    assert vlmconv.plan(folder, set={"ignore_modules": name.partition(".")[0]} if is_refused else {}).tensors


def test_swifts_limit_on_pixels(tmp_path):
    step = save(tmp_path / "run" / "checkpoint-6")
    write_json(step / "preprocessor_config.json", {"size": {"shortest_edge": 100, "longest_edge": 900}})

    def limit(args, **options):
        write_json(step.parent / "args.json", args)
        return open_checkpoint(step, **options).processor("image").data["size"]["longest_edge"]

    swift = {"swift_version": "4.0.0"}
    assert [limit(swift | {"max_pixels": pixels}) for pixels in (None, 5000, 50, 400)] == [900, 900, 100, 400]
    assert "took max_pixels 400" in review(open_checkpoint(step)).notes[0]
    assert limit(swift | {"max_pixels": 400}, settings={"size.longest_edge": 700}) == 700
    assert limit({"max_pixels": 400}) == limit(["of another tool"]) == 900
