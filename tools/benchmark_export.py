"""Times a whole `vlmconv export` beside llama.cpp's converter and quantizer, on generated Qwen3-VL checkpoints.

    python -m tools.benchmark_export --llama-cpp PATH/TO/llama.cpp [ROW ...]

A ROW is a pattern such as '2b/*'; --list names them. Both sides end with a text model and a 16-bit mmproj. The clone
also supplies Qwen's real vocabulary. It needs GNU time, the `dev` extra, and 20 GB of disk.

The `10x` checkpoint is a sparse file of zeros. That row shows memory and streaming, not the quantizer's speed, and
runs vlmconv alone.
"""

import argparse
import compileall
import json
import shutil
import struct
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

from testkit.synthetic import bf16_values
from tools import llama_quantize
from tools.benchmark import ROOT, Command, Cost, Rows, ours, take_turns
from vlmconv.mmproj.reader import read_gguf

Shapes = dict[str, tuple[int, ...]]
VOCABULARY, HEAD, RANK = 151_936, 128, 16
#: They follow the 151,643 ordinary tokens.
ADDED = """endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start quad_end vision_start
    vision_end vision_pad image_pad video_pad"""
PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "<|im_start|>assistant{{ '\\n' }}"
)
#: How a LoRA reaches llama.cpp's converter. The arguments are the base, the adapter and the result.
MERGE = """
import peft, shutil, sys, transformers
base, adapter, merged = sys.argv[1:]
shutil.copytree(base, merged, ignore=shutil.ignore_patterns("*.safetensors"))
model = transformers.AutoModelForImageTextToText.from_pretrained(base, dtype="bfloat16")
peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(merged)
"""


@dataclass(frozen=True)
class Qwen3VL:
    """By default, the sizes of Qwen3-VL-2B."""

    width: int = 2048
    layers: int = 28
    heads: int = 16
    kv_heads: int = 8
    ffn: int = 6144
    #: With experts, `ffn` is the width of one.
    experts: int = 0
    tied: bool = True
    tower_width: int = 1024
    tower_layers: int = 24
    deepstack: tuple[int, ...] = (5, 11, 17)
    sparse: bool = False

    def config(self) -> dict[str, Any]:
        moe = "_moe" * bool(self.experts)
        text = {
            "model_type": f"qwen3_vl{moe}_text", "hidden_size": self.width, "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads, "head_dim": HEAD,
            "intermediate_size": self.ffn, "vocab_size": VOCABULARY, "max_position_embeddings": 262_144,
            "rms_norm_eps": 1e-6, "hidden_act": "silu", "tie_word_embeddings": self.tied, "rope_theta": 5e6,
            "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]},
        }  # fmt: skip
        if self.experts:
            text |= {"num_experts": self.experts, "num_experts_per_tok": 8, "moe_intermediate_size": self.ffn}
        vision = {
            "model_type": f"qwen3_vl{moe}", "depth": self.tower_layers, "hidden_size": self.tower_width,
            "intermediate_size": 4 * self.tower_width, "num_heads": self.tower_width // 64, "patch_size": 16,
            "out_hidden_size": self.width, "spatial_merge_size": 2, "temporal_patch_size": 2, "in_channels": 3,
            "num_position_embeddings": 2304, "hidden_act": "gelu_pytorch_tanh",
            "deepstack_visual_indexes": self.deepstack,
        }  # fmt: skip
        return {
            "architectures": [f"Qwen3VL{'Moe' * bool(moe)}ForConditionalGeneration"], "model_type": f"qwen3_vl{moe}",
            "dtype": "bfloat16", "tie_word_embeddings": self.tied, "text_config": text, "vision_config": vision,
        }  # fmt: skip

    def text_shapes(self) -> Shapes:
        width, ffn, queries, keys = self.width, self.ffn, self.heads * HEAD, self.kv_heads * HEAD
        block: Shapes = {
            "input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,),
            "self_attn.q_norm.weight": (HEAD,), "self_attn.k_norm.weight": (HEAD,),
            "self_attn.q_proj.weight": (queries, width), "self_attn.o_proj.weight": (width, queries),
            "self_attn.k_proj.weight": (keys, width), "self_attn.v_proj.weight": (keys, width),
        }  # fmt: skip
        if self.experts:  # Transposed, as published.
            block["mlp.gate.weight"] = (self.experts, width)
            block["mlp.experts.gate_up_proj"] = (self.experts, width, 2 * ffn)
            block["mlp.experts.down_proj"] = (self.experts, ffn, width)
        else:
            block |= {f"mlp.{part}_proj.weight": (ffn, width) for part in ("gate", "up")}
            block["mlp.down_proj.weight"] = (width, ffn)
        shapes = {f"layers.{index}.{name}": shape for index in range(self.layers) for name, shape in block.items()}
        shapes |= {"embed_tokens.weight": (VOCABULARY, width), "norm.weight": (width,)}
        head: Shapes = {} if self.tied else {"lm_head.weight": (VOCABULARY, width)}
        return {f"model.language_model.{name}": shape for name, shape in shapes.items()} | head

    def tower_shapes(self) -> Shapes:
        width = self.tower_width
        block = {"norm1": (width,), "norm2": (width,), "attn.qkv": (3 * width, width), "attn.proj": (width, width)}
        block |= {"mlp.linear_fc1": (4 * width, width), "mlp.linear_fc2": (width, 4 * width)}
        modules = {f"blocks.{index}.{name}": each for index in range(self.tower_layers) for name, each in block.items()}
        modules["patch_embed.proj"] = (width, 3, 2, 16, 16)
        for merger in ("merger", *(f"deepstack_merger_list.{index}" for index in range(len(self.deepstack)))):
            modules[f"{merger}.norm"] = (width if merger == "merger" else 4 * width,)
            modules |= {f"{merger}.linear_fc1": (4 * width, 4 * width), f"{merger}.linear_fc2": (self.width, 4 * width)}
        shapes: Shapes = {"model.visual.pos_embed.weight": (2304, width)}
        for name, shape in modules.items():
            shapes |= {f"model.visual.{name}.weight": shape, f"model.visual.{name}.bias": shape[:1]}
        return shapes

    def write(self, folder: Path, clone: Path) -> None:
        processor = {
            "image_processor_type": "Qwen2VLImageProcessorFast", "image_mean": [0.5] * 3, "image_std": [0.5] * 3,
            "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216}, "patch_size": 16, "merge_size": 2,
            "temporal_patch_size": 2,
        }  # fmt: skip
        settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
        files = {"config": self.config(), "preprocessor_config": processor, "tokenizer_config": settings}
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in (files | {"tokenizer": tokenizer(clone)}).items():
            (folder / f"{name}.json").write_text(json.dumps(data, ensure_ascii=False, indent=2), "utf-8")
        write_weights(folder / "model.safetensors", self.tower_shapes() | self.text_shapes(), self.sparse)

    def write_lora(self, folder: Path, base: Path) -> None:
        """On every matrix of the text model's blocks."""
        shapes: Shapes = {}
        for name, shape in self.text_shapes().items():
            if name.endswith("_proj.weight"):
                module = f"base_model.model.{name.removesuffix('.weight')}"
                shapes |= {f"{module}.lora_A.weight": (RANK, shape[1]), f"{module}.lora_B.weight": (shape[0], RANK)}
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ".*language_model.*_proj"}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))
        write_weights(folder / "adapter_model.safetensors", shapes, False)


SMALL_TOWER: dict[str, Any] = {"tower_width": 128, "tower_layers": 3, "deepstack": (0, 1, 2)}
MODELS = {
    "2b": Qwen3VL(),
    "2b-small-tower": Qwen3VL(**SMALL_TOWER),
    # Three of Qwen3-VL-30B-A3B's blocks, and half of Qwen3-VL-32B's.
    "moe": Qwen3VL(layers=3, heads=32, kv_heads=4, ffn=768, experts=128, tied=False),
    "10x": Qwen3VL(width=5120, layers=32, heads=64, ffn=25_600, tied=False, sparse=True),
}
ROWS = ("2b/q4_k_m", "2b/f16", "2b/q8_0", "2b/lora/q4_k_m", "2b-small-tower/q4_k_m", "moe/q4_k_m", "10x/q4_k_m")


def tokenizer(clone: Path) -> dict[str, Any]:
    keys = read_gguf(clone / "models/ggml-vocab-qwen2.gguf").metadata
    vocabulary = {token: index for index, token in enumerate(keys["tokenizer.ggml.tokens"].value[:151_643])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    added = [{"id": at, "content": f"<|{name}|>", **flags} for at, name in enumerate(ADDED.split(), len(vocabulary))]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": PATTERN}, "behavior": "Isolated", "invert": False}
    return {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "post_processor": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": keys["tokenizer.ggml.merges"].value},
    }


def write_weights(path: Path, shapes: Mapping[str, tuple[int, ...]], sparse: bool) -> None:
    entries, size = {}, 0
    for name, shape in shapes.items():
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size := size + 2 * prod(shape)]}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    with open(unfinished := path.with_suffix(".part"), "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + size)
        for name, shape in () if sparse else shapes.items():
            file.write(bf16_values(name, shape).data)
    unfinished.rename(path)


class Benchmark:
    def __init__(self, scratch: Path, clone: Path, tiny: bool, alone: bool) -> None:
        self.scratch, self.clone, self.tiny, self.out = scratch, clone, tiny, scratch / "out"
        self.alone, self.timer = alone, Rows(scratch, clone, None)

    def sides(self, row: str) -> dict[str, list[Command]]:
        """Each side's commands, which run one after the other. The inputs are made when first needed."""
        name, *lora, text_type = row.split("/")
        model, source = MODELS[name], self.scratch / (name + "-tiny" * self.tiny)
        if self.tiny:
            model = replace(model, width=256, layers=1, ffn=512, experts=min(model.experts, 8), **SMALL_TOWER)
        if not (source / "model.safetensors").exists():
            model.write(source, self.clone)
        plain, merging = source, []
        if lora:
            base, source, plain = source, self.scratch / "lora", self.out / "merged"
            model.write_lora(source, base)
            merging = [Command("merge", [sys.executable, "-c", MERGE, base, source, plain])]
        sides = {"vlmconv": [ours("export", source, "--output", self.out / "export", "--text-type", text_type)]}
        if not (self.alone or model.sparse):
            sides["llama.cpp"] = [*merging, *self.upstream(plain, text_type)]
        return sides

    def upstream(self, source: Path, text_type: str) -> list[Command]:
        convert, text = [sys.executable, self.clone / "convert_hf_to_gguf.py", source], self.out / "f16.gguf"
        commands = [
            Command("mmproj", [*convert, "--mmproj", "--outtype", "bf16", "--outfile", self.out / "mmproj.gguf"]),
            Command("text", [*convert, "--outtype", "f16", "--outfile", text]),
        ]
        if text_type != "f16":
            commands.append(Command("quantize", llama_quantize.command(text, self.out / "q.gguf", text_type.upper())))
        return commands

    def measure(self, commands: list[Command]) -> Cost:
        self.out.mkdir()
        try:
            seconds, cpu_seconds, peaks = zip(*map(self.timer.measure, commands), strict=True)
        finally:
            shutil.rmtree(self.out)
        return Cost(sum(seconds), sum(cpu_seconds), max(peaks))

    def compare(self, row: str, runs: int) -> None:
        take_turns(row, {label: partial(self.measure, each) for label, each in self.sides(row).items()}, runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", default=["*"], help="default: all")
    parser.add_argument("--list", action="store_true", help="name the rows, and run none")
    parser.add_argument("--llama-cpp", type=Path, help="a clone of llama.cpp")
    parser.add_argument("--alone", action="store_true", help="time only vlmconv")
    parser.add_argument("--tiny", action="store_true", help="shrink every model, to try the benchmark itself")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scratch", type=Path, help="where to write, and to keep the inputs for another run")
    args = parser.parse_args()
    chosen = [row for row in ROWS if any(fnmatch(row, pattern) for pattern in args.rows)]
    if args.list or not chosen:
        parser.exit(0 if args.list else 2, "\n".join(ROWS) + "\n")
    if not args.llama_cpp:
        parser.error("--llama-cpp is required")
    clone = args.llama_cpp.resolve()
    for package in (ROOT / "vlmconv", clone / "conversion", clone / "gguf-py"):
        compileall.compile_dir(package, quiet=2)  # As pip does on installing.
    with tempfile.TemporaryDirectory() as temporary:
        benchmark = Benchmark((args.scratch or Path(temporary)).resolve(), clone, args.tiny, args.alone)
        print("| Row | Side | Time | Range | Times vlmconv's | CPU time | Peak |\n" + "|---" * 7 + "|")
        for row in chosen:
            benchmark.compare(row, args.runs)


if __name__ == "__main__":
    main()
