from testkit.conformers import CONFORMER
from testkit.harness import Case, Tiny, audio

LFM2 = Tiny(
    {
        "config.json": {
            "architectures": ["Lfm2AudioForConditionalGeneration"],
            "codebooks": 1,
            "lfm": {"hidden_size": 160},
            "preprocessor": {"sample_rate": 16000, "normalize": "per_feature", "n_fft": 512},
            "encoder": CONFORMER | {"xscaling": False},
        },
    },
    extra={"audio_embedding.to_logits.weight": (2, 160), "audio_loss_weights": (1,), "depth_linear.weight": (2, 160)},
)
CASES = [Case("lfm2-audio", LFM2, inputs=[audio(0.8), audio(2.037)], seconds=(0.05, 40))]
