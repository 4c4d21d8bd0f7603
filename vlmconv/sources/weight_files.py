"""What the name of a weight file tells about it."""

import re
from collections.abc import Sequence

from vlmconv.core.errors import SourceError
from vlmconv.core.text import natural_key, printable
from vlmconv.sources.files import Files

PICKLES = (".bin", ".pt", ".pth", ".ckpt")
READABLE = (".safetensors", *PICKLES)
#: Formats of other runtimes and frameworks, which are exported from a checkpoint.
_EXPORTS = (".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack", ".tflite", ".pdparams", ".engine", ".pte", ".ot")
_WEIGHTS = (*READABLE, *_EXPORTS, ".distcp", ".npz", ".npy", ".pkl", ".sft", ".pt.tar", ".pth.tar")

#: A trainer's state, and parts of published models that no mmproj holds.
_IRRELEVANT = re.compile(
    r"(?:^|/)(?:optimizer|optim[-_.]|scheduler|lr_scheduler|rng_state|random_states|scaler|sampler|training_args"
    r"|trainer_state|(?:dataloader|extra)_state|dl_state_dict|tokenizer|value_head|spk_dict|readout|joint_head)[^/]*$"
    r"|(?:^|/)(?:\.|optimizer(?:_[0-9]+)?/|[0-9]+_Dense/|assets/token2wav/|assets/Vocos)"
)
#: The same model in another form, or at another step of its training.
_OTHER_SAVE = re.compile(
    r"(?:^|/)(?:[^/]*(?:checkpoint(?!s/)|merged)[^/]*|checkpoints/[^/]+|(?:epoch|step|iter)[-_=]?[0-9][^/]*"
    r"|original|ref|onnx|openvino|coreml|[^/]*\.ml(?:package|modelc))/"
    r"|(?:^|/)(?:consolidated|openvino_|epoch=)[^/]*$"
)
_SHARDED = {
    r"_(?:model|optim)_states\.pt$|(?:^|/)global_step[0-9]+/zero/": (
        "a DeepSpeed save ({}). Gather it first: run `python zero_to_fp32.py . OUTPUT` in the checkpoint's folder"
    ),
    r"\.distcp$": "a sharded FSDP save ({}). Gather it first: `accelerate merge-weights SHARD_FOLDER OUTPUT`",
    r"model_world_size_[0-9]+_rank_[0-9]+\.pt$": (
        "a sharded FSDP save ({}). Gather it first: `python -m verl.model_merger merge --backend fsdp`"
    ),
    r"_rank_?[0-9]+\.(?:bin|pt)$": (
        "an FSDP save with a file for each process ({}). Save it again with the state dict type FULL_STATE_DICT"
    ),
    r"pytorch_model_fsdp(?:_[0-9]+)?\.bin$": "an FSDP save ({}). Name that file in place of the folder",
}


class UnknownFormatError(SourceError):
    """Whatever its suffix, the file is neither safetensors nor PyTorch's nor numpy's."""


def weight_files(files: Files, *, with_state: bool = False) -> list[str]:
    """The files at any depth that may hold weights, those at the top first. `with_state` adds a trainer's state."""
    found = (
        path
        for path in files.paths
        if path.lower().endswith(_WEIGHTS) and "/." not in f"/{path}" and (with_state or not is_irrelevant(path))
    )
    return sorted(found, key=lambda path: (path.count("/"), natural_key(path)))


def is_irrelevant(path: str) -> bool:
    return bool(_IRRELEVANT.search(path))


def is_export(path: str) -> bool:
    return path.lower().endswith(_EXPORTS)


def is_other_save(path: str) -> bool:
    """Whether it is named like the same model in another format, or at another step of its training."""
    return is_export(path) or bool(_OTHER_SAVE.search(path) or sharded_save([path]))


def sharded_save(paths: Sequence[str]) -> str | None:
    """The save of a distributed trainer that is among these files, and the step that gathers it."""
    for pattern, description in _SHARDED.items():
        if path := next((path for path in paths if re.search(pattern, path)), None):
            return description.format(printable(path))
    return None


def ungathered(what: str) -> str:
    return (
        f"{what}, as in a DeepSpeed ZeRO-3 or FSDP save that was not gathered. Run zero_to_fp32.py on the checkpoint, "
        "or save it again with stage3_gather_16bit_weights_on_model_save or FSDP's FULL_STATE_DICT"
    )
