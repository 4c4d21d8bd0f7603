"""MiniCPM-o's audio encoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from vlmconv.core.registry import register
from vlmconv.families.minicpmv import MINICPM_O
from vlmconv.projectors.graphs.geometry import ceil_div
from vlmconv.projectors.graphs.minicpm_audio import SPAN, MiniCPMAudio
from vlmconv.projectors.graphs.whisper import CHUNK_FRAMES, HOP, POSITIONS, TABLE
from vlmconv.runtime.media import Sound
from vlmconv.runtime.pytorch.network import Network
from vlmconv.runtime.pytorch.parts import ATTENTION

_BLOCK = {"self_attn_layer_norm": "ln1", "final_layer_norm": "ln2", "fc1": "ffn_up", "fc2": "ffn_down", **ATTENTION}


@register(MINICPM_O)
class MiniCPMAudioNetwork(Network[MiniCPMAudio]):
    projectors = ("minicpmo_audio",)
    modality = "audio"

    def build(self) -> None:
        from transformers import WhisperFeatureExtractor
        from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoderLayer

        graph = self.graph
        self.extractor = WhisperFeatureExtractor(feature_size=graph.mel_bins)
        first, second = (
            self.fill(nn.Conv1d(1, 1, 3, stride, padding=1, device="meta"), f"a.conv1d.{stride}") for stride in (1, 2)
        )
        self.stem = nn.Sequential(first, nn.GELU(), second, nn.GELU())
        self.positions = self.tensor(TABLE, 2)
        config = WhisperConfig(
            d_model=graph.width,
            encoder_attention_heads=graph.heads,
            activation_function=graph.activation,
            attn_implementation="sdpa",
        )
        self.tower = self.blocks(lambda: WhisperEncoderLayer(config), _BLOCK, ffn="fc1")
        for block in self.tower:
            block.self_attn_layer_norm.eps = block.final_layer_norm.eps = graph.eps
        self.project = nn.Sequential(
            self.norm("a.post_ln"), self.linear("mm.a.mlp.1"), nn.ReLU(), self.linear("mm.a.mlp.2")
        )

    def embed(self, media: Sound) -> Tensor:
        step = CHUNK_FRAMES * HOP
        longest = ceil_div(min(len(media.samples), step), HOP)
        pieces = []
        for start in range(0, len(media.samples), step):
            samples = media.samples[start : start + step]
            mel = self.extractor(samples, sampling_rate=media.rate, return_tensors="pt")["input_features"]
            frames = ceil_div(len(samples), HOP)
            # The model takes all chunks as one batch, padded with zeros, and the last tokens of a short one see those.
            pieces.append(self._chunk(self.enter(functional.pad(mel[..., :frames], (0, longest - frames))), frames))
        return torch.cat(pieces)

    def _chunk(self, mel: Tensor, frames: int) -> Tensor:
        hidden = self.stem(mel).mT
        place = torch.arange(hidden.shape[1], device=self.device)
        hidden = hidden + self.positions[place]
        span = place // (self.graph.integer(SPAN, minimum=0) or POSITIONS)
        # The model bounds its tokens by the number of mel frames, although it has one token for two of them.
        visible = (span <= span[:, None]) & (place < frames)
        for block in self.tower:
            hidden = block(hidden, visible[None, None])
        count, step = self.graph.rows(frames), self.graph.pool_step
        pooled: Tensor = self.project(hidden[0, : count * step]).unflatten(0, (count, step)).mean(dim=1)
        return pooled
