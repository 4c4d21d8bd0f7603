"""Differences of the runtime that several families meet."""

from vlmconv.declaration import Affects, Difference

LETTERBOXING = Difference(
    "letterboxing",
    "llama.cpp keeps an image's proportions and pads it, where the model's processor stretches or crops",
    preprocess=True,
)
THIN_IMAGE = Difference(
    "thin image",
    "llama.cpp widens a side of less than half a cell, where the model's processor rescales the whole image",
    affects=Affects.RARE_INPUTS,
    preprocess=True,
)
FRAME_PAIRS = Difference("video frames", "llama.cpp does not fuse video frames in pairs", affects=Affects.RARE_INPUTS)
THUMBNAIL = Difference(
    "thumbnail",
    "this model was trained without a thumbnail, but llama.cpp always adds one to tiles",
    only_if="use_thumbnail is false",
)
SIZE_ROUNDING = Difference(
    "size rounding",
    "where a view's side falls between two allowed lengths, llama.cpp rounds it otherwise than the model's processor",
    "Use an image of slightly different proportions.",
    Affects.RARE_INPUTS,
)
EXTRA_SLICE = Difference(
    "extra slice",
    "this model's processor does not slice images, but llama.cpp adds a slice to large ones",
    "Use an image no larger than one slice.",
    only_if="the processor allows one view",
)
SILENCE = Difference(
    "silence padding",
    "llama.cpp pads every sound with silence to a multiple of 30 s, attends to the padding and passes its tokens on; "
    "the model leaves padding out",
    "Only whole chunks of 30 s can be equal; the model still answers, from more tokens than it was trained on.",
    encoder="audio",
)
CHUNK_BORDERS = Difference(
    "chunk borders",
    "llama.cpp cuts the spectrogram of a sound over 30 s into chunks, where the model's processor cuts the sound, so "
    "a chunk that is much quieter than the loudest loses its faint parts",
    "Cut the sound into pieces of 30 s.",
    Affects.RARE_INPUTS,
    encoder="audio",
)
