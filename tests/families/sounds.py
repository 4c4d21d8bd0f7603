"""What the tests of the audio families share."""

import pytest

import vlmconv

WHISPER = {"d_model": 64, "encoder_attention_heads": 2, "encoder_layers": 2, "encoder_ffn_dim": 96, "num_mel_bins": 40}
EXTRACTOR = {"feature_size": 40, "sampling_rate": 16000, "n_fft": 400, "hop_length": 160, "chunk_length": 30}
#: llama.cpp stacks frames only at certain widths, of which this is the smallest multiple of 32.
STACKING_WIDTH = 160


def text_config(model_type, width=128):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    return {"model_type": model_type, "hidden_size": width, **sizes}


def assert_refused(source, settings, message):
    with pytest.raises(vlmconv.VlmconvError, match=message):
        vlmconv.plan(source, set=settings)
