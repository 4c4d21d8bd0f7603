import vlmconv
from testkit.harness import Case, Tiny, image, prefixed

#: timm fixes the number of blocks, the heads and the output's width, and llama.cpp wants a text model as wide.
#: With a norm over as few as 8 channels, the runtime's F16 table for GELU alone would cost 8e-3.
GEMMA = Tiny(
    {
        "config.json": {
            "architectures": ["Gemma3nForConditionalGeneration"], "model_type": "gemma3n",
            "text_config": {"hidden_size": 2048},
            "vision_config": {"model_args": {"channel_multiplier": 0.1}},
        },
        "preprocessor_config.json": {"size": {"height": 256, "width": 256}, "do_normalize": False, "resample": 2},
    },
    extra={"audio_tower.conformer.0.norm.weight": (8,), "embed_vision.embedding.weight": (4, 2048)},
    values={"layer_scale": lambda scale: scale * 0.2},
).laid_out(prefixed("model."))  # fmt: skip


def takes_no_audio(bench):
    return list(vlmconv.plan(bench.source).projectors) == ["vision"]


CASES = [
    Case(
        "gemma-3n",
        GEMMA,
        costly=True,
        differs=[("letterboxing", image(256, 128))],
        shows={"no sound": takes_no_audio},
        swap=("v.blk.2.9.attn.key.proj.weight", "v.blk.2.9.attn.value.proj.weight"),
    ),
]
