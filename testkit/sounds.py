"""What the tests of the audio families share."""

import numpy as np

import vlmconv
from testkit.harness import audio
from vlmconv.runtime.libmtmd import Mtmd
from vlmconv.runtime.media import Sound
from vlmconv.verification.metrics import relative_error

#: llama.cpp's converter finds the name of convolution N only if there are more than N blocks.
WHISPER = {"d_model": 64, "encoder_attention_heads": 2, "encoder_layers": 3, "encoder_ffn_dim": 96, "num_mel_bins": 40}
QWEN3_ENCODER = WHISPER | {"encoder_layers": 4, "n_window": 50, "n_window_infer": 800, "downsample_hidden_size": 32}
EXTRACTOR = {"feature_size": 40, "sampling_rate": 16000, "n_fft": 400, "hop_length": 160, "chunk_length": 30}
#: llama.cpp stacks frames only at certain widths, of which this is the smallest multiple of 32.
STACKING_WIDTH = 160


def fading():
    """A whole chunk, and then one that is 70 dB quieter."""
    return Sound(audio(60).samples * np.repeat(np.float32([1, 3e-4]), 30 * 16_000))


def text_config(model_type, width=128):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    return {"model_type": model_type, "hidden_size": width, **sizes}


def error_with_flash_attention(bench, media, skip=0, tokens=None):
    """Of the f16 file against the unaltered model, over the model's first `tokens`, which follow `skip` markers."""
    reference = bench.references["audio"]
    expected = reference.embed(reference.preprocess(media))[:tokens]
    with Mtmd(bench.file("f16"), flash_attention=True) as runtime:
        return relative_error(runtime.encode(media).rows[skip : skip + len(expected)], expected)


def assert_sound_counts(bench, lengths):
    """At these seconds, `tokens` equals the runtime's count and the model's."""
    file = bench.file("f16")
    with Mtmd(file) as runtime:
        for seconds, cost in zip(lengths, vlmconv.tokens(file, audio=lengths).inputs, strict=True):
            assert cost.tokens == runtime.count(audio(seconds))
            assert cost.training_tokens == bench.references["audio"].count(audio(seconds))
