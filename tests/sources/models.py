"""A tiny LLaVA in transformers, for the tests that compare with peft, torch and transformers."""

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlavaConfig, LlavaForConditionalGeneration

from vlmconv.sources.names import canonical

LLAVA_ROOTS = ("vision_tower", "multi_modal_projector")


def randomize(parameters, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / 4)


def llava(tied=False):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    vision = {"model_type": "clip_vision_model", "num_hidden_layers": 2, "image_size": 8, "patch_size": 4, **sizes}
    text = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 20, **sizes}
    text["tie_word_embeddings"] = tied
    config = LlavaConfig(vision_config=vision, text_config=text, tie_word_embeddings=tied)
    model = LlavaForConditionalGeneration(config)
    randomize(model.parameters(), 0)
    return model


def tuned(model, seed=1, **options):
    """`model` with an adapter whose every trainable value is random."""
    adapted = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
    randomize([parameter for parameter in adapted.parameters() if parameter.requires_grad], seed)
    return adapted


def assert_weights(checkpoint, model, tolerance=0.0):
    expected = {canonical(name): values for name, values in model.state_dict().items()}
    assert set(checkpoint.tensors) == set(expected)
    for name, values in expected.items():
        actual = checkpoint.tensors[name].numpy()
        np.testing.assert_allclose(actual, values.float().numpy(), rtol=0, atol=tolerance, err_msg=name, strict=True)
