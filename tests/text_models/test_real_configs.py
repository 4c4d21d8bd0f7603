"""Published configs leave much to defaults. We read them as transformers does, at their full sizes."""

import json
import math
import shutil
import struct

import pytest
import torch
import transformers

from testkit.thorough import thorough
from tests.text_models.tokenizers import save_tokenizer
from vlmconv.core.findings import Findings
from vlmconv.sources import open_checkpoint
from vlmconv.sources.text_model import states_untied
from vlmconv.text_models import architecture_of, draft_text_model

#: transformers no longer reads these forms of their configs, and takes its defaults over what they state.
_MISREAD = ("GLM-4.1V-9B-early", "Qwen3-ASR-0.6B")


def write_zeros(path, shapes):
    """A sparse file."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text := json.dumps(header).encode())) + text)
        file.truncate(file.tell() + end)


def text_config(folder):
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] in transformers.CONFIG_MAPPING and "mm_vision_tower" not in config:
        return transformers.AutoConfig.from_pretrained(folder).get_text_config()
    own = config.get("llm_config") or config.get("language_config")
    return transformers.AutoConfig.for_model(**own) if own else None


@thorough
@pytest.mark.parametrize("collection", ["published", "stand_ins"])
def test_keys_and_shapes_are_those_of_transformers(request, tmp_path, collection):
    save_tokenizer(folder := tmp_path / "model", "gemma")
    wrong, count = {}, 0
    for source in sorted(request.getfixturevalue(collection).glob("*/config.json")):
        shutil.copyfile(source, folder / "config.json")
        write_zeros(folder / "model.safetensors", {"model.norm.weight": (4,)})
        if not architecture_of(open_checkpoint(folder)) or (config := text_config(folder)) is None:
            continue
        if type(config) not in transformers.MODEL_MAPPING or source.parent.name in _MISREAD:
            continue
        with torch.device("meta"):
            state = transformers.AutoModel.from_config(config).state_dict()
        shapes = {f"model.language_model.{name}": tensor.shape for name, tensor in state.items()}
        if states_untied(open_checkpoint(folder).config().data):
            shapes["lm_head.weight"] = state["embed_tokens.weight"].shape
        write_zeros(folder / "model.safetensors", shapes)
        ours, count = draft_text_model(open_checkpoint(folder), Findings()).hparams, count + 1
        rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        theirs = {
            "rope.freq_base": rope["rope_theta"],
            "attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", None) or config.norm_eps,
            "attention.head_count": config.num_attention_heads,
            "context_length": config.max_position_embeddings,
        }
        wrong |= {(source.parent.name, key): (ours[key], value) for key, value in theirs.items() if ours[key] != value}
    assert not wrong and count > 20
