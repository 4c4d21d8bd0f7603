"""Canonical tensor names: what is left of a name without the wrappers that differ from one save to the next."""

import re
from collections.abc import Collection, Iterable
from functools import cached_property

#: Parts that compilers, sharded training and PEFT put at any depth.
_ANYWHERE = re.compile(
    r"(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer|original_module"
    r"|base_model\.model)\."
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
_TEXT_ROOTS = frozenset(
    {"layers", "embed_tokens", "norm", "lm_head", "text_model", "llm", "tok_embeddings", "output", "h", "wte", "ln_f"}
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
    return root(name) not in _TEXT_ROOTS and bool(_ENCODER.search(name))


class TowerNames:
    """Holds every name under which a tensor of the tower may have been saved, also with more or fewer first parts.

    `used` and `roots` are those of a conversion, and `model` has the names of the whole model.
    """

    def __init__(self, used: Collection[str], roots: Collection[str], model: Iterable[str]) -> None:
        self._used, self._roots, self._model = frozenset(used), roots, model

    def __contains__(self, name: str) -> bool:
        if name in self._used or root(name) in self._roots:
            return True
        if self.is_elsewhere(name):
            return False
        module = re.sub(r"\.(?:lora_.*|weight|bias)$", "", name)
        is_similar = "." in name and sounds_like_encoder(name)  # A saved input, such as `image`, has no dot.
        return is_similar or module in self._endings or not self._used.isdisjoint(_endings(name))

    def is_elsewhere(self, name: str) -> bool:
        """Whether the name belongs to the text model, or to another part of the model that is not converted."""
        return root(name) in self._other_roots

    @cached_property
    def _other_roots(self) -> frozenset[str]:
        return _TEXT_ROOTS.union(map(root, self._model)).difference(self._roots)

    @cached_property
    def _endings(self) -> set[str]:
        return {
            ending.removesuffix(".weight").removesuffix(".bias") for name in self._used for ending in _endings(name)
        }


def _endings(name: str) -> list[str]:
    return [name[dot.end() :] for dot in re.finditer(r"\.", name)]
