"""`vlmconv.preprocess` at seeded odd sizes and orientations: the runtime's embeddings for the file that it writes,
against the model's for the original. Without a reference, only what it says of the runtime is checked."""

from contextlib import closing
from functools import partial

import numpy as np
import PIL.ExifTags
import PIL.Image
import pytest

import vlmconv
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.pipeline.options import SourceOptions
from vlmconv.projectors.graphs import graphs_of
from vlmconv.runtime.media import Image
from vlmconv.runtime.runner import open_runner
from vlmconv.verification.references.base import Trial
from vlmconv.verification.resizing import width_first

IMAGES = 6
LONGEST_RATIO = 8
#: The limits of the relative error: for a result that is called exact, and where an overview is resized twice.
LIMITS = {"exact": 2e-3, "overview": 1e-2}

_TURN = PIL.Image.Transpose
#: How a camera stores an upright picture under each orientation tag.
_STORED = {2: _TURN.FLIP_LEFT_RIGHT, 3: _TURN.ROTATE_180, 4: _TURN.FLIP_TOP_BOTTOM, 5: _TURN.TRANSPOSE}
_STORED |= {6: _TURN.ROTATE_90, 7: _TURN.TRANSVERSE, 8: _TURN.ROTATE_270}


def compare_preprocessed(bench, random):
    file = read_mmproj(bench.file("f16"))
    graph = graphs_of(file.metadata, file.tensors)[0]
    if graph.modality != "vision" or not graph.in_llama_cpp:
        with pytest.raises(vlmconv.UsageError, match=r"no vision encoder|llama\.cpp cannot run"):
            vlmconv.preprocess(file.path, PIL.Image.new("RGB", (9, 9)))
        return
    limits = LIMITS | dict(bench.case.remains or {})
    reference = "vision" in bench.references and bench.references["vision"].for_file(_plain(file))
    for original, image, count, encode in preprocessed(bench, random):
        names = [remainder.name for remainder in image.remains] or ["exact"]
        label = f"{original}, {', '.join(names)}"
        assert not reference or set(names) <= set(limits), f"{label}: cure it, or state it in the case's `remains`"
        assert (image.original_size, image.tokens) == (original.size, count), label
        if reference and None not in [limits[name] for name in names]:
            error = _error(reference, original, encode(), _plain(file), whole=set(names) <= set(LIMITS))
            assert error < max(limits[name] for name in names), label


def preprocessed(bench, random):
    """Each original with its result, the runtime's count of that, and a function that encodes it.

    The runtime has the flags that `serve` takes for all images.
    """
    file = read_mmproj(bench.file("f16"))
    originals = [Image.generate(*size, seed) for seed, size in enumerate(_sizes(bench.case.sides, random))]
    paths = [_stored(image, random, bench.folder / f"photo-{index}.png") for index, image in enumerate(originals)]
    options = {key: value for key, value in bench.case.options.items() if key in SourceOptions.__optional_keys__}
    result = vlmconv.preprocess(file.path, paths, bench.folder / "preprocessed", source=bench.source, **options)
    flags = dict(flag.split() for flag in vlmconv.Preprocessor(file.path, bench.source, **options).flags)
    assert {flag.split()[0] for flag in result.flags} <= set(flags)
    tokens = tuple(int(flags.get(f"--image-{end}-tokens", 0)) or None for end in ("min", "max"))
    with closing(open_runner(file, flash_attention=True, image_tokens=tokens)) as runner:
        for original, image in zip(originals, result.images, strict=True):
            delivered = runner.load(image.output)
            yield original, image, runner.count(delivered), partial(runner.encode, delivered)


def _plain(file):
    return {key: value.plain() for key, value in file.metadata.items()}


def _sizes(sides, random):
    sizes = np.exp(random.uniform(*np.log(sides), (IMAGES, 2))).astype(int)
    return np.maximum(sizes, sizes.max(axis=1, keepdims=True) // LONGEST_RATIO).tolist()


def _stored(image, random, path):
    picture, orientation, exif = PIL.Image.fromarray(image.pixels), int(random.integers(1, 9)), PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = orientation
    (picture.transpose(_STORED[orientation]) if orientation in _STORED else picture).save(path, exif=exif)
    return path


def _error(reference, original, encoding, metadata, whole):
    """Over all tokens in their order; or, unless `whole`, over those that the reference pairs."""
    with width_first():
        inputs = reference.preprocess(original)
    actual, expected = encoding.rows, reference.as_in_file(reference.embed(inputs), metadata)
    if not whole and (pairing := reference.pair(Trial(original, inputs, expected, encoding, metadata))):
        actual, expected = actual[np.asarray(pairing.actual)], expected[np.asarray(pairing.expected)]
    assert actual.shape == expected.shape, str(original)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
