"""`vlmconv.tokens` against the runtime and against the model's own processor, at seeded odd sizes."""

from contextlib import closing
from itertools import groupby

import numpy as np

import vlmconv
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.projectors.graphs import graphs_of
from vlmconv.runtime.libmtmd import Mtmd
from vlmconv.runtime.media import Image, Sound
from vlmconv.runtime.runner import open_runner

IMAGES, SOUNDS = 12, 3


def compare_counts(bench, random):
    file = read_mmproj(bench.file("f16"))
    with closing(open_runner(file)) as runner:
        for graph in graphs_of(file.metadata, file.tensors):
            for media, request, predicted in _samples(graph, bench.case, random):
                layout = runner.layout(media) if isinstance(runner, Mtmd) else runner.encode(media).layout
                (cost,) = vlmconv.tokens(file.path, **request).inputs
                assert cost.tokens == sum(part for part in layout if isinstance(part, int)), str(media)
                if reference := bench.references.get(graph.modality):
                    assert cost.training_tokens == reference.count(media), str(media)
                if isinstance(runner, Mtmd):
                    assert _joined(predicted.parts) == _joined(layout), str(media)


def _samples(graph, case, random):
    """Inputs, each with the arguments of `tokens` and the layout that the graph's description predicts."""
    if graph.modality == "audio":
        for seconds in np.exp(random.uniform(*np.log(case.seconds), SOUNDS)).round(2).tolist():
            sound = Sound.generate(seconds, graph.sample_rate)
            yield sound, {"audio": seconds}, graph.audio(len(sound.samples))
    elif graph.modality == "vision":
        for width, height in np.exp(random.uniform(*np.log(case.sides), (IMAGES, 2))).astype(int).tolist():
            yield Image.generate(width, height), {"image": (width, height)}, graph.image(width, height)


def _joined(parts):
    """Neighbouring markers as one text, and neighbouring runs of tokens as one count."""
    return ["".join(run) if kind is str else sum(run) for kind, run in groupby(filter(None, parts), type)]
