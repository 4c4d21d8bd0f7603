"""`pytorch_model.bin` and its like, through the loader of torch that runs no code from the file."""

import pickle
import zipfile
from collections.abc import Mapping

from vlmconv.errors import SourceError
from vlmconv.extras import require_extra
from vlmconv.sources.files import Files
from vlmconv.sources.torch_tensor import held_tensors
from vlmconv.tensor import Tensor
from vlmconv.text import quoted

_WRAPPERS = ("state_dict", "module", "model")


def load_pickle(files: Files, file: str) -> Mapping[str, Tensor]:
    where = files.where(file)
    start = files.start(file, 32)
    files.refuse_pointer(file, start)
    if not start.startswith((b"PK", b"\x80")):
        raise SourceError(f"{where} is not a PyTorch file: it starts with {quoted(start[:16])}")
    require_extra("torch", f"reading {where}", "torch")
    import torch

    path = files.path(file)
    is_archive = start.startswith(b"PK")  # Files from before PyTorch 1.6 cannot be mapped.
    if is_archive and not zipfile.is_zipfile(path):
        raise SourceError(f"{where} is truncated: its table of contents is missing. Download or copy it again")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
    except pickle.UnpicklingError:
        raise SourceError(
            f"{where} is damaged, or holds objects other than tensors, which would run code when loaded. "
            "If you trust it, load it yourself and save it as safetensors"
        ) from None
    except Exception as error:  # A damaged pickle can fail in any way.
        raise SourceError(f"{where} is damaged: {quoted(error)}. Download or copy it again") from None
    if not isinstance(state, Mapping):
        raise SourceError(f"{where} holds a {type(state).__name__}, not a state dict")
    return held_tensors(next((state[key] for key in _WRAPPERS if isinstance(state.get(key), Mapping)), state), where)
