"""A tiny InternVL with its text model, an adapter on both halves, and a stub of llama.cpp's converter."""

import hashlib
import json

import gguf
import numpy as np
from safetensors.numpy import save_file

from testkit.harness.checkpoints import seeded
from testkit.support import BLOCK, Editable

WIDTH, RANK, ALPHA = 160, 4, 6
TOKENS = ["<s>", "<|im_start|>", "<|im_end|>", "<img>", "</img>", "a", "b", "ab"]
#: Of the token table, which has spare ones.
ROWS = len(TOKENS) + 2
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "<|im_start|>assistant{{ '\\n' }}"
)
QUERIES = "language_model.model.layers.0.self_attn.q_proj"
EMBEDDING = "language_model.model.embed_tokens"
TEXT_CONFIG = {
    "model_type": "qwen2", "num_hidden_layers": 1, "num_attention_heads": 5, "num_key_value_heads": 1,
    "intermediate_size": 64, "vocab_size": ROWS, "max_position_embeddings": 32768, "rms_norm_eps": 1e-5,
    "rope_theta": 300.0, "tie_word_embeddings": True,
}  # fmt: skip
#: The text model's tensors beside those two.
OTHERS = {"norm.weight": (WIDTH,)} | {
    f"layers.0.{name}": shape
    for name, shape in {
        "input_layernorm.weight": (WIDTH,), "post_attention_layernorm.weight": (WIDTH,),
        "self_attn.q_proj.bias": (WIDTH,), "self_attn.k_proj.bias": (32,), "self_attn.v_proj.bias": (32,),
        "self_attn.k_proj.weight": (32, WIDTH), "self_attn.v_proj.weight": (32, WIDTH),
        "self_attn.o_proj.weight": (WIDTH, WIDTH), "mlp.gate_proj.weight": (64, WIDTH),
        "mlp.up_proj.weight": (64, WIDTH), "mlp.down_proj.weight": (WIDTH, 64),
    }.items()
}  # fmt: skip

#: It keeps what it was given beside itself, and writes the base's GGUF.
CONVERTER = """
import json, pathlib, shutil, sys
here = pathlib.Path(__file__).parent
shutil.copytree(sys.argv[1], here / "given", dirs_exist_ok=True)
(here / "arguments.json").write_text(json.dumps(sys.argv[1:]))
shutil.copy(here / "text.gguf", sys.argv[sys.argv.index("--outfile") + 1])
"""


def values(name, *shape):
    return seeded(name, shape).astype(np.float32)


def write_text_gguf(
    path,
    *,
    architecture="qwen2",
    width=WIDTH,
    blocks=1,
    template=CHATML,
    head=False,
    experts=None,
    spare=("[PAD8]", "[PAD9]"),
    **options,
):
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_embedding_length(width)
    writer.add_block_count(blocks)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([*TOKENS, *spare])
    writer.add_token_types([gguf.TokenType.CONTROL] * 5 + [gguf.TokenType.NORMAL] * 5)
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(2)
    if template:
        writer.add_chat_template(template)
    writer.add_tensor("token_embd.weight", values("table", ROWS, width))
    writer.add_tensor("blk.0.attn_q.weight", values("queries", width, width))
    if experts:
        writer.add_tensor("blk.0.ffn_gate_exps.weight", values("experts", *experts))
    if head:
        writer.add_tensor("output.weight", values("table", ROWS, width))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_tokenizer(folder, *added, **config):
    """Byte-level BPE. `added` tokens follow TOKENS."""
    entries = [{"id": at, "content": text, "special": at < 5} for at, text in enumerate([*TOKENS, *added])]
    tokenizer = {
        "added_tokens": entries[:5] + entries[len(TOKENS) :],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        "decoder": {"type": "ByteLevel"},
        "model": {"type": "BPE", "vocab": {text: at for at, text in enumerate(TOKENS)}, "merges": [["a", "b"]]},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "<|im_end|>"} | config))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name[0] != "."}


def assert_sums_are_right(folder):
    files = contents(folder)
    sums = files.pop("SHA256SUMS").decode()
    assert sums == "".join(f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in sorted(files.items()))


class FineTune:
    def __init__(self, folder):
        self.model = Editable(folder / "tiny")
        self.model.config["llm_config"] |= TEXT_CONFIG
        self.model.tensors |= {f"language_model.model.{name}": values(name, *shape) for name, shape in OTHERS.items()}
        self.model.tensors[f"{EMBEDDING}.weight"] = values("table", ROWS, WIDTH)
        self.model.tensors[f"{QUERIES}.weight"] = values("queries", WIDTH, WIDTH)
        self.base = self.model.save()
        write_tokenizer(self.base, chat_template=CHATML)
        self.text = write_text_gguf(folder / "tiny-Q8_0.gguf")
        self.adapter, self.checkout = folder / "tuned", folder / "llama.cpp"
        self.config = {"base_model_name_or_path": str(self.base), "r": RANK, "lora_alpha": ALPHA}
        self.tensors = {}
        self.add_lora(QUERIES, WIDTH, WIDTH)
        self.add_lora(f"{BLOCK}.attn.proj", 64, 64)
        self.checkout.mkdir()
        (self.checkout / "convert_hf_to_gguf.py").write_text(CONVERTER)
        write_text_gguf(self.checkout / "text.gguf")

    def add_lora(self, module, rows, columns):
        """Returns what the adapter adds to the module's weight."""
        down, up = values(f"{module} A", RANK, columns), values(f"{module} B", rows, RANK)
        self.tensors |= {f"base_model.model.{module}.lora_{kind}.weight": v for kind, v in (("A", down), ("B", up))}
        self.save()
        return up @ down * (ALPHA / RANK)

    def write(self, name, content):
        """A file beside the adapter."""
        (self.adapter / name).write_text(content if isinstance(content, str) else json.dumps(content))

    def save(self):
        self.adapter.mkdir(exist_ok=True)
        (self.adapter / "adapter_config.json").write_text(json.dumps(self.config))
        save_file(self.tensors, self.adapter / "adapter_model.safetensors")
