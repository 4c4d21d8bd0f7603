"""What the source layer solves once must hold for every family."""

import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import vlmconv
from testkit.harness import Tiny, all_cases, as_saved, prefixed
from tests.sources.kit import write_json

CASES = {
    f"{family}-{case.name}": case
    for family, cases in all_cases().items()
    for case in cases
    if isinstance(case.write, Tiny) and not case.variant and family != "sensenova"  # It has only convolutions.
}
#: transformers has no class of their own, so a real adapter has the names of the stored tensors.
STORED_NAMES = [case for family in ("dots_ocr", "moonvit") for case in all_cases()[family]]
WRAPPERS = prefixed("module._orig_mod.model.language_model.")


def convert(case, tiny, folder, **options):
    folder.mkdir()
    result = vlmconv.convert(tiny(folder), folder / "mmproj.gguf", outtype="f32", **case.options, **options)
    return result.path.read_bytes()


def published(tensors):
    return as_saved(tensors) if hasattr(tensors.model, "save_pretrained") else tensors


def linear_layers(tensors, as_stored):
    if tensors.model is None or as_stored:
        return [name.removesuffix(".weight") for name, tensor in tensors.items() if tensor.ndim == 2]
    return [name for name, module in tensors.model.named_modules() if isinstance(module, torch.nn.Linear)]


def trainer(folder, is_target, as_stored=False):
    """A layout that adds an update to linear layers, and saves it as an adapter under the names in memory.

    The factors are small multiples of a power of two, so the sum is the same however it is computed.
    """

    def train(tensors):
        generator, factors, trained = torch.Generator().manual_seed(0), {}, dict(tensors)
        for name in linear_layers(tensors, as_stored):
            if f"{name}.weight" in tensors and is_target(name):
                outputs, inputs = tensors[f"{name}.weight"].shape
                shapes = (2, inputs), (outputs, 2)
                down, up = (torch.randint(-4, 5, shape, generator=generator) / 32 for shape in shapes)
                factors[f"base_model.model.{name}.lora_A.weight"] = down
                factors[f"base_model.model.{name}.lora_B.weight"] = up
                trained[f"{name}.weight"] = tensors[f"{name}.weight"] + 2 * up @ down
        assert factors
        save_file(factors, folder / "adapter_model.safetensors")
        write_json(folder / "adapter_config.json", {"peft_type": "LORA", "r": 2, "lora_alpha": 4})
        return trained

    return train


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_an_adapter_under_the_names_in_memory_merges_into_a_wrapped_save(case, tmp_path):
    tiny = replace(case.write, dtype=torch.float32, layouts=case.write.layouts or (published,))
    is_fused = any(re.search("qkv|in_proj_weight", name) for name in tiny.tensors())
    as_stored = case in STORED_NAMES
    # Nemotron Nano VL stores no projection for video.
    unstored = r"video_patch_projection|\.[qkv]_proj$" if is_fused else "video_patch_projection"
    train = trainer(tmp_path, lambda name: not re.search(unstored, name), as_stored)
    layouts = (*tiny.layouts, train) if as_stored else (train, *tiny.layouts)
    expected = convert(case, replace(tiny, layouts=layouts), tmp_path / "merged")
    assert convert(case, tiny.laid_out(WRAPPERS), tmp_path / "base", lora=tmp_path) == expected


def test_an_adapter_for_a_query_that_the_file_holds_fused_and_reordered_is_refused(tmp_path):
    case = CASES["kimi-kimi-k2.5"]
    replace(case.write, layouts=(trainer(tmp_path, lambda name: name.endswith("q_proj")),)).tensors()
    with pytest.raises(vlmconv.PlanError, match=r"match nothing.*q_proj.*merge it with peft first"):
        convert(case, case.write, tmp_path / "base", lora=tmp_path)
