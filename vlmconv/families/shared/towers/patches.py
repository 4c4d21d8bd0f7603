"""Patch embeddings that the model applies as a matrix to patches whose colour channel varies fastest."""

from vlmconv.conversion.hparams import Vision
from vlmconv.core.tensor import Tensor


def channels_first(tensor: Tensor, patch: int) -> Tensor:
    """Reorder each row from (y, x, channel) to (channel, y, x), which is how the runtime cuts patches."""
    if tensor.shape[-1:] != (3 * patch**2,):
        raise tensor.misfit(f"a patch of {patch}x{patch} pixels has {3 * patch**2} values")
    return tensor.map_rows(lambda rows: rows.reshape(len(rows), -1, 3).swapaxes(1, 2), "with channels first")


def patch_kernel(matrix: Tensor, vision: Vision) -> Tensor:
    """The convolution kernel that computes the same."""
    patch = vision.patch_size
    return channels_first(matrix, patch).reshape(-1, 3, patch, patch)
