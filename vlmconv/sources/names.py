"""Canonical tensor names: what is left of a name without the wrappers that differ from one save to the next."""

import re

#: Parts that compilers, sharded training and PEFT put at any depth.
_ANYWHERE = re.compile(
    r"(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|original_module|base_model\.model"
    # PEFT nests the LoRAs on two parameters of one module, which only `base_layer` then tells apart.
    r"|(?:token_adapter\.)?base_layer(?!(?:\.base_layer)*\.lora_))\."
)
_LEADING = re.compile(
    r"(?:(?:model|language_model|thinker|module|_forward_module|base_model|pretrained_model|vlm|transformer"
    r"|text_encoders\.[^.]+)\.)*"
    r"([^.]*\.)?(?:\1)?(?:vision_model\.)?"
)
_ENCODER = re.compile(
    r"vision|visual|image|audio|video|projector|connector|resampler|merger|vpm|mlp1|tower|siglip"
    r"|(?<![a-z])(?:vit|aligner)(?![a-z])"
)
#: The first parts of the names of text models, and of the heads that are trained on them.
TEXT_ROOTS = frozenset(
    {"layers", "embed_tokens", "norm", "lm_head", "text_model", "llm", "tok_embeddings", "output", "h", "wte", "ln_f"}
    | {"embedding_norm", "embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"}
    | {"altup_projections", "altup_unembed_projections"}
    | {"mtp", "v_head", "score", "custom_text_proj", "embedding_proj_layer"}
)

#: Buffers that a model derives from its config, and that only some versions of transformers save.
BUFFERS = frozenset({"position_ids", "inv_freq", "num_batches_tracked"})


def canonical(name: str) -> str:
    if "_orig_mod" in name or "_module." in name or "base_" in name:
        name = _ANYWHERE.sub("", name)
    match = _LEADING.match(name)
    assert match  # Every part of the pattern is optional.
    return (match[1] or "") + name[match.end() :]


def root(name: str) -> str:
    return name.partition(".")[0]


def module_of(name: str) -> str:
    """The first two parts, such as `visual.blocks` or `visual.merger`."""
    return ".".join(name.removesuffix(".weight").removesuffix(".bias").split(".", 2)[:2])


def sounds_like_encoder(name: str) -> bool:
    """Whether a name that no family has claimed probably belongs to a tower or a projector. Only raises alarms."""
    return root(name) not in TEXT_ROOTS and bool(_ENCODER.search(name))
