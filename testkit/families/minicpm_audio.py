from testkit.families.minicpmv import V26
from testkit.harness import Case, Tiny, audio

# The model takes a quarter of the feed-forward width for the width of the encoder.
WHISPER = {
    "model_type": "whisper", "d_model": 32, "encoder_ffn_dim": 128, "encoder_layers": 2, "encoder_attention_heads": 2,
    "num_mel_bins": 80, "max_source_positions": 1500,
}  # fmt: skip
O26 = Tiny(V26.files).but({
    "architectures": ["MiniCPMO"], "model_type": "minicpmo", "hidden_size": 128, "audio_config": WHISPER,
    "audio_pool_step": 2, "audio_chunk_length": 1.0,
})  # fmt: skip
O45 = O26.but({"version": "4.5", "audio_pool_step": 5, "audio_chunk_length": 0.7})
AUDIO = {"only": "audio"}

CASES = [
    Case("minicpm-o-2.6", O26, inputs=[audio(2.513), audio(30.33)], options=AUDIO, seconds=(0.2, 40)),
    Case("minicpm-o-4.5", O45, inputs=[audio(1.87)], options=AUDIO, variant=True),
    Case("minicpm-o-no-windows", O45.but({"audio_chunk_length": -1}), inputs=[audio(1.87)], options=AUDIO,
         variant=True),
]  # fmt: skip
