"""Shows a prompt as the runtime assembles it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from vlmconv.core.errors import UsageError
from vlmconv.core.text import counted
from vlmconv.projectors.graphs import Graph, Layout

_KINDS = ("image", "audio", "video")
#: llama.cpp's own placeholder, which stands for the next input of any kind.
_ANY = "<__media__>"


def expand_prompt(prompt: str, layouts: Sequence[tuple[str, Layout]], graphs: Sequence[Graph]) -> str:
    """Replace each placeholder by the markers and token counts of the next input of its kind."""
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
        chosen[index] = waiting.pop(position)
    texts = _shown([chosen[index] for index in range(len(found))], graphs)
    return re.sub(pattern, lambda _: next(texts), prompt)


def _shown(layouts: Sequence[tuple[str, Layout]], graphs: Sequence[Graph]) -> Iterator[str]:
    before: Counter[str] = Counter()
    for kind, layout in layouts:
        graph = next(graph for graph in graphs if (graph.modality == "audio") == (kind == "audio"))
        yield "".join(
            graph.numbered(part, before[graph.modality]) if isinstance(part, str) else f"[{part} {kind} tokens]"
            for part in layout.parts
        )
        before[graph.modality] += 1
