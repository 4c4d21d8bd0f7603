import numpy as np

from testkit.harness import Case, Tiny, audio
from testkit.sounds import EXTRACTOR, WHISPER, text_config
from vlmconv.runtime.media import Sound

MERALION = Tiny({
    "config.json": {
        "architectures": ["MERaLiON2ForConditionalGeneration"], "model_type": "meralion2",
        "speech_config": WHISPER | {"encoder_layers": 1}, "speech_mlp_scale_factor": 15,
        "text_config": text_config("gemma2"),
    },
    "preprocessor_config.json": EXTRACTOR,
    "processor_config.json": {"do_normalize": True, "time_duration_limit": 90, "whisper_chunk_size": 30},
})  # fmt: skip


def scaled(*lengths):
    """Pieces of these seconds, each as the processor would scale it."""
    pieces = (audio(seconds).samples for seconds in lengths)
    return Sound(np.concatenate([(piece - piece.mean()) / piece.std() for piece in pieces]))


CASES = [
    Case(
        "meralion",
        MERALION,
        inputs=[scaled(2.7)],
        differs=[("loudness", audio(2.7)), ("chunk borders", scaled(30, 3))],
        seconds=(5, 50),
    ),
    Case(
        "meralion-plain",
        MERALION,
        differs=[("norm of stacks", scaled(2.7))],
        options={"runtime": "plain"},
        variant=True,
    ),
]
