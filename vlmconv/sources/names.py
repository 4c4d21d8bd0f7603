"""Canonical tensor names: what is left of a name without the wrappers that differ from one save to the next."""

import re

#: Parts that compilers, sharded training and PEFT put at any depth.
_ANYWHERE = re.compile(
    r"(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer|original_module)\."
)
_LEADING = re.compile(
    r"(?:(?:model|language_model|thinker|module|_forward_module|base_model|pretrained_model|vlm|transformer)\.)*"
    r"([^.]*\.)?(?:\1)?(?:vision_model\.)?"
)

#: Buffers that a model derives from its config, and that only some versions of transformers save.
BUFFERS = frozenset({"position_ids", "inv_freq", "num_batches_tracked"})


def canonical(name: str) -> str:
    if "_orig_mod" in name or "_module." in name or "base_layer" in name:
        name = _ANYWHERE.sub("", name)
    match = _LEADING.match(name)
    assert match  # Every part of the pattern is optional.
    return (match[1] or "") + name[match.end() :]


def root(name: str) -> str:
    return name.partition(".")[0]


def sounds_like_encoder(name: str) -> bool:
    """Whether a name that no family has claimed probably belongs to a tower or a projector. Only raises alarms."""
    return bool(re.search(r"vision|visual|image|audio|video|projector|connector|resampler|merger|vpm|mlp1", root(name)))
