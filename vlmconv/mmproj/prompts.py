"""Shows a prompt as the runtime assembles it."""

import re
from collections.abc import Sequence

from vlmconv.errors import UsageError
from vlmconv.mmproj.graphs import Graph, Layout
from vlmconv.text import counted

_KINDS = ("image", "audio", "video")
#: llama.cpp's own placeholder, which stands for the next input of any kind.
_ANY = "<__media__>"


def expand_prompt(prompt: str, layouts: Sequence[tuple[str, Layout]], graphs: Sequence[Graph]) -> str:
    """Replace each placeholder by the markers and rows of the next input of its kind."""
    kinds = {f"<{kind}>": kind for kind in _KINDS}
    for graph in graphs:
        usual = "audio" if graph.modality == "audio" else "image"
        kinds |= {text: "video" if "video" in text.lower() else usual for text in graph.placeholders}
    pattern = "|".join(map(re.escape, sorted([*kinds, _ANY], key=len, reverse=True)))
    found = re.findall(pattern, prompt)
    for kind in _KINDS:
        wanted, given = sum(kinds.get(text) == kind for text in found), sum(other == kind for other, _ in layouts)
        if wanted > given or (wanted < given and _ANY not in found):
            raise UsageError(
                f"the prompt has {counted(wanted, f'<{kind}> placeholder')} for {counted(given, f'{kind} input')}; "
                "it needs one for each"
            )
    if len(found) != len(layouts):
        raise UsageError(f"the prompt has {counted(len(found), 'placeholder')} for {counted(len(layouts), 'input')}")
    # Placeholders of one kind choose first; those of any kind take what is left, in order.
    waiting = list(layouts)
    chosen = {}
    for index, text in sorted(enumerate(found), key=lambda item: item[1] == _ANY):
        position = next(at for at, (kind, _) in enumerate(waiting) if kinds.get(text, kind) == kind)
        chosen[index] = _shown(*waiting.pop(position))
    texts = iter(chosen[index] for index in range(len(found)))
    return re.sub(pattern, lambda _: next(texts), prompt)


def _shown(kind: str, layout: Layout) -> str:
    return "".join(part if isinstance(part, str) else f"[{part} {kind} rows]" for part in layout.parts)
