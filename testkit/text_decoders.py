"""Tiny text models, each as transformers runs it and as a GGUF."""

import string

import gguf
import torch
import transformers

from testkit.harness.checkpoints import seeded

SPECIAL = ["<unk>", "<bos>", "<eos>", "<img>", "</img>"]
TOKENS = [*SPECIAL, "<0x0A>", "▁", *string.ascii_letters]
LAYERS, HEADS, INNER, EPS = 2, 4, 96, 1e-3
#: By llama.cpp's name. The first Qwen computes what Qwen2 does with as many key heads as query heads.
MODEL_TYPES = {"llama": "llama", "qwen": "qwen2", "gemma": "gemma", "gemma2": "gemma2"}


def token_ids(*pieces):
    """Each piece is a special token, or text of one token a character."""
    spelled = ([piece] if piece in SPECIAL else piece.replace(" ", "▁") for piece in pieces)
    return [TOKENS.index("<0x0A>" if token == "\n" else token) for piece in spelled for token in piece]


def text_config(architecture, width):
    return transformers.AutoConfig.for_model(
        MODEL_TYPES[architecture], vocab_size=len(TOKENS), hidden_size=width, intermediate_size=INNER,
        num_hidden_layers=LAYERS, num_attention_heads=HEADS, num_key_value_heads=HEADS, head_dim=width // HEADS,
        query_pre_attn_scalar=width // HEADS, rms_norm_eps=EPS,
    )  # fmt: skip


def randomized(model):
    """Special tokens get small embeddings, so that none is ever the likeliest."""
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        parameter.copy_(torch.tensor(seeded(name, parameter.shape)))
        if len(parameter) == len(TOKENS):
            parameter[: len(SPECIAL)] *= 0.1
    return model


def write_text_model(path, architecture, decoder, head):
    writer, config = gguf.GGUFWriter(path, architecture), decoder.config
    writer.add_context_length(512)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(INNER * (2 if architecture == "qwen" else 1))
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(EPS)
    if architecture == "gemma2":
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        writer.add_final_logit_softcapping(config.final_logit_softcapping)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    kinds = [gguf.TokenType.CONTROL] * len(SPECIAL) + [gguf.TokenType.BYTE]
    writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * (len(TOKENS) - len(kinds)))
    writer.add_add_space_prefix(False)
    for name, values in _tensors(architecture, decoder, head).items():
        writer.add_tensor(name, values.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _tensors(architecture, decoder, head):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[MODEL_TYPES[architecture].upper()], LAYERS)
    tensors = {names.get_name(f"model.{name}", (".weight", ".bias")): v for name, v in decoder.state_dict().items()}
    if architecture.startswith("gemma"):
        return {name: values + 1 if "norm" in name else values for name, values in tensors.items()}
    for block in (f"blk.{index}.attn" for index in range(LAYERS)):
        if architecture == "qwen":
            for kind in ("weight", "bias"):
                tensors[f"{block}_qkv.{kind}"] = torch.cat([tensors.pop(f"{block}_{part}.{kind}") for part in "qkv"])
        else:  # llama.cpp's Llama rotates neighbours, where transformers rotates halves.
            for name in (f"{block}_q.weight", f"{block}_k.weight"):
                tensors[name] = tensors[name].unflatten(0, (HEADS, 2, -1)).transpose(1, 2).flatten(0, 2)
    return tensors | {"output.weight": head.weight}
