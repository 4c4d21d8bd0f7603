"""The examples that end each command's `--help`."""

EXAMPLES = {
    "convert": (
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "./finetune --lora ./adapter --outtype q8_0 -o mmproj.gguf",
        "./finetune --verify",
    ),
    "export": ("./my-lora --output out --text-type q4_k_m", "./finetune --output out --llama-cpp ~/llama.cpp"),
    "models": ("", "qwen3"),
    "inspect": ("mmproj.gguf --text-model model.gguf",),
    "diff": ("mmproj-f16.gguf mmproj-q8_0.gguf",),
    "verify": (
        "mmproj.gguf --source ./finetune",
        "mmproj.gguf --source ./finetune --image photo.jpg --report r.html",
        "mmproj.gguf --source ./finetune --text-model model.gguf --prompt Describe.",
    ),
    "tokens": ("mmproj.gguf --image 1920x1080 --image photo.jpg",),
    "preprocess": ("mmproj.gguf photo.jpg --output ready.png", "mmproj.gguf photos --output ready"),
    "serve": ("out", "out --port 8000 -- --api-key KEY", "mmproj.gguf --upstream http://127.0.0.1:11434"),
    "quantize": ("mmproj-f16.gguf --outtype q4_k_m", "mmproj-f16.gguf --max-size 66M --calibrate ./photos"),
    "encode": ("mmproj.gguf --image photo.jpg --output embeddings.npy",),
    "lock": ("", "tower --upgrade"),
    "check": ("", "--full"),
    "build": ("tower",),
}


def examples(command: str) -> str:
    return "\n".join(["examples:", *(f"  vlmconv {command} {line}".rstrip() for line in EXAMPLES[command])])
