"""Tiny whole models: each as a checkpoint with a tokenizer and a chat template, and as an mmproj and a text GGUF."""

import string
from dataclasses import dataclass, field

import gguf
import tokenizers
import transformers
from safetensors.torch import save_file

import vlmconv
from testkit.families.gemma3 import GEMMA3
from testkit.families.gemma4 import GEMMA4
from testkit.families.pixtral import MISTRAL3, TABLE
from testkit.families.qwen import QWEN3
from testkit.families.qwen_audio import QWEN2_AUDIO
from testkit.families.smolvlm import SMOLVLM
from testkit.harness import Tiny
from testkit.harness.checkpoints import write_files
from testkit.support import edited
from tests.exporting.text_models import KINDS, VOCABULARY, WIDTH, Model, write_gguf
from vlmconv.mmproj.metadata import boolean, i32s, strings, u32
from vlmconv.mmproj.metadata import string as text

_TEMPLATE = (
    "{{ bos_token }}user {% for part in messages[0].content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}INPUT{% endif %}{% endfor %} model"
)
#: Gemma 3's processor puts empty lines around an image, and libmtmd does not. This template takes plain text.
_AMID_EMPTY_LINES = "{{ bos_token }}user \n\n{{ messages[0].content.replace('__>', '__>\n\n') }} model"


@dataclass
class Pair:
    encoder: Tiny
    #: The text model, in `KINDS`.
    kind: str
    #: What the template writes for the input.
    spelled: str
    #: The model's own tokens, by the attributes that its processor and its config have for them.
    tokens: dict
    #: Dotted keys of the config, and settings of the processor.
    config: dict = field(default_factory=dict)
    processor: dict = field(default_factory=dict)
    text_keys: dict = field(default_factory=dict)
    text_root: str = "language_model"

    def write(self, folder):
        """Sets `source`, `mmproj` and `text_model`."""
        special = ["<unk>", "<bos>", "<eos>", *self.tokens.values()]
        vocabulary = [*special, "<0x0A>", "▁", *string.ascii_letters]
        vocabulary += [f"<unused{index}>" for index in range(VOCABULARY - len(vocabulary))]
        model, template = Model(KINDS[self.kind]), _TEMPLATE.replace("INPUT", self.spelled)
        model.lm_head.weight *= 3  # Answers as decided as a trained model's.
        model.lm_head.weight[: len(special)] = 0
        ids = {f"{name}_id": vocabulary.index(token) for name, token in self.tokens.items()}
        settings = {"text_config": model.settings.to_dict(), "tie_word_embeddings": False, **ids, **self.config}
        encoder = self.encoder.but(settings)
        self.source = write_files(folder / "source", {**encoder.files, "processor_config.json": self.processor})
        _write_tokenizer(self.source, vocabulary, special, self.tokens, template)
        tensors = {name: value for name, value in encoder.tensors().items() if name != TABLE}
        tensors |= {name.replace("language_model", self.text_root): value for name, value in model.state_dict().items()}
        save_file({name: value.contiguous() for name, value in tensors.items()}, self.source / "model.safetensors")
        self.mmproj = vlmconv.convert(self.source, folder / "mmproj.gguf", outtype="f32").path

        kinds = [gguf.TokenType.CONTROL] * len(special) + [gguf.TokenType.BYTE]
        keys = {
            "model": text("llama"), "tokens": strings(vocabulary), "add_space_prefix": boolean(False),
            "token_type": i32s(kinds + [gguf.TokenType.NORMAL] * (VOCABULARY - len(kinds))),
        }  # fmt: skip
        keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        bare = write_gguf(folder / "bare.gguf", KINDS[self.kind], model)
        self.text_model = edited(
            bare, folder / "text.gguf", {**keys, "tokenizer.chat_template": text(template), **self.text_keys}
        )
        return self


def _write_tokenizer(folder, vocabulary, special, named, template):
    """One token for each character."""
    spelled = {token.replace("▁", " "): index for index, token in enumerate(vocabulary)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(spelled, [], unk_token="<unk>", byte_fallback=True))
    core.add_special_tokens(special)
    core.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<eos>", pad_token="<unk>", chat_template=template,
        extra_special_tokens=named,
    ).save_pretrained(folder)  # fmt: skip


_TILES = {f"tile{row}{column}_token": f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)}

PAIRS = {
    "tiles": Pair(
        SMOLVLM, "Llama", "<image>",
        {"image_token": "<image>", "fake_token": "<fake_token_around_image>", "whole_token": "<global-img>",
         "break_token": "\n\n", **_TILES},
        processor={"image_seq_len": 9}, text_root="text_model",
    ),
    "positions of several axes": Pair(
        QWEN3, "Qwen3-VL", "<|vision_start|><|image_pad|><|vision_end|>",
        {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>", "vision_start_token": "<|vision_start|>",
         "vision_end_token": "<|vision_end|>"},
        {"vision_config.out_hidden_size": WIDTH, "vision_config.deepstack_visual_indexes": [1]},
        text_keys={"qwen3vl.n_deepstack_layers": u32(1)},
    ),
    "rows that see each other": Pair(
        GEMMA3, "Gemma 3", "<start_of_image>",
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        processor={"image_seq_length": 9}, text_keys={"tokenizer.chat_template": text(_AMID_EMPTY_LINES)},
    ),
    "rows that see each other in some blocks": Pair(
        GEMMA4, "Gemma 4", "<|image|>",
        {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "audio_token": "<|audio|>",
         "boa_token": "<|audio>", "eoa_token": "<audio|>", "video_token": "<|video|>"},
        {"text_config.pad_token_id": 0, "text_config.use_bidirectional_attention": "vision"},
        GEMMA4.files["processor_config.json"],
    ),
    "breaks among the rows": Pair(
        MISTRAL3, "Mistral 3", "[IMG]",
        {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
        processor={"patch_size": 7, "spatial_merge_size": 2},
    ),
    "sound": Pair(
        QWEN2_AUDIO, "Qwen2", "<|audio_bos|><|AUDIO|><|audio_eos|>",
        {"audio_token": "<|AUDIO|>", "audio_bos_token": "<|audio_bos|>", "audio_eos_token": "<|audio_eos|>"},
    ),
}  # fmt: skip
