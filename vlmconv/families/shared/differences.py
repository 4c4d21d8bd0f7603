"""Differences of the runtime that several families meet."""

from collections.abc import Mapping
from typing import Any

from vlmconv.core.declaration import Affects, Difference

LETTERBOXING = Difference(
    "letterboxing",
    "llama.cpp pads an image; the processor stretches or crops it",
    preprocess=True,
    source="tools/mtmd/mtmd-image.cpp:63 (img_tool::resize)",
)
PLAIN_LETTERBOXING = Difference(
    LETTERBOXING.name,
    "llama.cpp pads an image to a square, where the model's processor stretches it",
    "Convert without --runtime plain, or reshape the image.",
    only_if="converted with --runtime plain",
    preprocess=True,
    source="tools/mtmd/mtmd-image.cpp:782 (mtmd_image_preprocessor_fixed_size::preprocess)",
)
THIN_IMAGE = Difference(
    "thin image",
    "llama.cpp widens a side of under half a token; the processor rescales the whole image",
    affects=Affects.RARE_INPUTS,
    preprocess=True,
    source="tools/mtmd/mtmd-image.cpp:146 (calc_size_preserved_ratio)",
)
FRAME_PAIRS = Difference(
    "video frames",
    "llama.cpp does not merge video frames in pairs",
    affects=Affects.RARE_INPUTS,
    source="tools/mtmd/mtmd-model.cpp:5325 (n_temporal_merge)",
)
THUMBNAIL = Difference(
    "thumbnail",
    "llama.cpp always adds a thumbnail to tiles",
    only_if="use_thumbnail is false",
    source="tools/mtmd/mtmd-image.cpp:525 (mtmd_image_preprocessor_llava_uhd::preprocess)",
)
SIZE_ROUNDING = Difference(
    "size rounding",
    "llama.cpp rounds some sizes the other way",
    "Change the aspect ratio slightly.",
    Affects.RARE_INPUTS,
    source="tools/mtmd/mtmd-image.cpp:717 (ensure_divide)",
)
EXTRA_SLICE = Difference(
    "extra slice",
    "llama.cpp adds a slice to large images",
    "Use an image no larger than a slice.",
    only_if="the processor allows one view",
    source="tools/mtmd/mtmd-image.cpp:763 (get_best_grid)",
)
SILENCE = Difference(
    "silence padding",
    "llama.cpp pads audio with silence to a multiple of 30 s, attends to that and keeps its tokens",
    "Only whole chunks of 30 s avoid it.",
    encoder="audio",
    source="tools/mtmd/mtmd-audio.cpp:553 (mtmd_audio_preprocessor_whisper::process)",
)
CHUNK_BORDERS = Difference(
    "chunk borders",
    "llama.cpp makes one spectrogram, and the processor one per 30 s, so a much quieter chunk loses detail",
    "Split the audio into clips of 30 s.",
    Affects.RARE_INPUTS,
    encoder="audio",
    source="tools/mtmd/mtmd-audio.cpp:543 (mtmd_audio_preprocessor_whisper::process)",
)


def has_workaround(metadata: Mapping[str, Any], name: str) -> bool:
    """For a reference, which gets a file's keys as plain values."""
    return name in metadata.get("vlmconv.workarounds", ())
