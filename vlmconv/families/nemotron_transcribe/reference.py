"""Nemotron Transcribe."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from vlmconv.core.registry import register
from vlmconv.families.nemotron_transcribe import SPEAKER_ACTIVITY, TRANSCRIBE
from vlmconv.runtime.media import Sound
from vlmconv.verification.references.base import Inputs, Pairing, Reference, Trial, text_stand_in

_FILTERS = "perception.preprocessor.featurizer.fb"
#: Within this of the threshold, the F16 arithmetic of the runtime can decide whether a speaker is active.
_UNDECIDED = 1e-3


def _transformer(nemo: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "num_mel_bins": nemo["feat_in"],
        "hidden_size": nemo["d_model"],
        "intermediate_size": int(nemo["d_model"] * nemo.get("ff_expansion", 4)),
        "num_hidden_layers": nemo["n_layers"],
        "num_attention_heads": nemo["n_heads"],
        "rope_parameters": {
            "rope_theta": nemo.get("rope_base", 10_000.0),
            "partial_rotary_factor": nemo.get("rotary_fraction", 1.0),
        },
    }


def _from_nemo(nemo: Mapping[str, Any]) -> dict[str, Any]:
    """The sizes. Windows and speaker cache are left at NeMo's defaults, the only ones that llama.cpp has."""
    speakers, head = (nemo["diarization_model_cfg"][key] for key in ("encoder", "sortformer_modules"))
    count = {"num_speakers": head["num_spks"]}
    return {
        "asr_config": _transformer(nemo["asr_encoder_cfg"]),
        "diarization_config": {
            "audio_config": _transformer(speakers),
            "head_config": {"hidden_size": head["tf_d_model"], "audio_hidden_size": speakers["d_model"], **count},
            "streaming_config": {"speaker_cache_length": 188, **count},
            "chunk_length": 500,
            "chunk_left_context": 50,
            "chunk_right_context": 50,
        },
    }


@register(TRANSCRIBE)
class Transcribe(Reference):
    modality = "audio"
    model_class = "Nemotron3_5TranscribeForConditionalGeneration"
    processor_class = "NemotronAsrStreamingFeatureExtractor"
    parts = ("model.audio_tower", "model.multi_modal_projector")

    def settings(self) -> dict[str, Any]:
        stated = super().settings()
        audio = stated.get("audio_config") or _from_nemo(stated["pe_encoder_config"])
        width = (stated.get("text_config") or {}).get("hidden_size") or stated.get("perception", {}).get("output_dim")
        return {"audio_config": audio, "text_config": text_stand_in(width or 2688)}

    def processor_settings(self) -> dict[str, Any]:
        """NeMo reads its filters from the checkpoint, which has rounded them."""
        stored = self.checkpoint.tensors.get(_FILTERS)
        return {
            "mel_filters_dtype": "bfloat16" if stored and stored.dtype == "BF16" else "float32",
            **super().processor_settings(),
            "feature_size": self.config.audio_config.asr_config.num_mel_bins,
        }

    def default_input(self) -> Sound:
        return Sound.generate(3, self.processor.sampling_rate)

    def preprocess(self, media: Sound) -> Inputs:
        """The frames that the model does not mask come first, to be compared with the runtime's."""
        inputs = super().preprocess(media)
        return {"unmasked": inputs["input_features"][inputs["attention_mask"]], **inputs}

    def forward(self, inputs: Inputs) -> Any:
        frames, mask = inputs["input_features"], inputs["attention_mask"]
        spare = -mask.shape[1] % self.config.audio_config.subsampling_factor
        padded = nn.functional.pad(frames, (0, 0, 0, spare)), nn.functional.pad(mask, (0, spare))
        return self.model.model.get_audio_features(*padded)

    def speaker_probabilities(self, inputs: Inputs) -> Any:
        """By token and speaker. A last token of padding alone is among them."""
        with torch.inference_mode():
            frames = self.forward(inputs).speaker_logits[0].sigmoid()
        return frames.unflatten(0, (-1, self.config.audio_config.subsampling_factor)).mean(1).numpy()

    def pair(self, trial: Trial) -> Pairing | None:
        """Leaves out the tokens that differ by a whole speaker where that is no fault of the file."""
        actual, expected = trial.actual.rows, trial.expected
        if actual.shape != expected.shape:
            return None
        apart = np.linalg.norm(actual - expected, axis=1) > 0.1 * np.linalg.norm(expected, axis=1)
        if not apart.any():
            return None
        exact = self.speaker_probabilities(trial.inputs)
        # The runtime rounds this input, which can also change the frames that the cache keeps for later windows.
        upsampler = self.model.model.audio_tower.diarization_model.model.upsampler
        with upsampler.register_forward_pre_hook(lambda _, inputs: inputs[0].half().float()):
            doubt = _UNDECIDED + abs(self.speaker_probabilities(trial.inputs) - exact)
        undecided = abs(exact - self.config.audio_config.speaker_activity_threshold) < doubt
        excused = undecided[: len(expected)].any(axis=1)
        excused[-1] |= len(exact) > len(expected)
        kept = np.flatnonzero(~(apart & excused))
        return Pairing(kept, kept, SPEAKER_ACTIVITY) if 0 < len(kept) < len(expected) else None

    def blocks(self) -> list[nn.Module]:
        return list(self.model.model.audio_tower.asr_encoder.layers)
