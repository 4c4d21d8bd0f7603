"""Modules in a checkpoint's own weights that neither its family nor its text model has."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from vlmconv.core.findings import Findings
from vlmconv.core.text import printable, some
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.sources.names import TEXT_ROOTS, root, sounds_like_encoder
from vlmconv.sources.parts import Encoder, shape_of
from vlmconv.sources.text_model import text_settings

#: The setting that lists modules which the user knows to take no part in the embeddings.
IGNORED = "ignore_modules"
#: Parts of published models that make images or speech, and heads on the text model.
_OUTPUT_SIDE = re.compile(
    r"^gen_|^generation_|vqmodel|vae|talker|tts|2wav|vocoder|decoder|depth|codebook|head|classifier"
)
_BRIDGE = re.compile(r"adapt|mm_|perceiver|q_?former|abstractor|patch_embed|prompt|prefix|quer(?:y|ies)")
_WORDS = {
    "vision": re.compile(r"vis(?:ion|ual)|image|img|video|vpm|(?<![a-z])vit(?![a-z])|siglip"),
    "audio": re.compile(r"audio|speech|sound|whisper|apm"),
}
#: A module of more tensors than this is a network of its own, such as a text model under a name that is not known.
_SMALL = 32

#: For each first name part that a converter of the model takes, "vision" or "audio".
EncoderRoots = Callable[[Checkpoint], Mapping[str, str]]


def review_unknown_modules(
    checkpoint: Checkpoint,
    names: Collection[str],
    used: Collection[str],
    roots: Collection[str],
    known: EncoderRoots,
    findings: Findings,
) -> None:
    """A layer that a fine-tune's own code adds to the encoder would be left out of the file. `names` are looked at."""
    tensors, config = checkpoint.tensors, checkpoint.config().data
    ignored = config.get(IGNORED) or []
    passed = {*roots, *map(root, used), *TEXT_ROOTS, *map(str, ignored if isinstance(ignored, list) else [ignored])}
    modules = defaultdict(list)
    for name in names:
        if (first := root(name)) not in passed and not _OUTPUT_SIDE.search(first):
            modules[first].append(name)
    if not modules or not used:
        return
    encoders = known(checkpoint)
    converted = {encoders.get(first) for first in roots}
    encoder, width = (
        Encoder(used, roots, {name: tensors[name] for name in used}),
        text_settings(config).get("hidden_size"),
    )

    def may_be_the_encoders(first: str, members: list[str]) -> bool:
        if kinds := {kind for kind, words in _WORDS.items() if words.search(first)}:
            return not kinds.isdisjoint(converted)
        if sounds_like_encoder(first) or _BRIDGE.search(first) or any(".patch_embed" in name for name in members):
            return True
        for name in members if len(members) <= _SMALL else ():
            shape = shape_of(tensors, name) or ()
            if encoder.resembles(name, tensors) or (len(shape) == 2 and shape[0] == width):
                return True
        return False

    if found := [first for first in modules if first not in encoders and may_be_the_encoders(first, modules[first])]:
        value = found[0] if len(found) == 1 else shlex.quote(json.dumps(found))
        findings.problem(
            f"{printable(checkpoint.label)} has weights that may belong to the encoder, but have no place in its "
            f"family: {some([modules[first][0] for first in found], 3)}. llama.cpp cannot run an added layer. If the "
            f"embeddings do not pass through it, add --set {IGNORED}={printable(value)}"
        )
