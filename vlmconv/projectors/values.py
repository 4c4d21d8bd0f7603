"""Checks the values in a GGUF at about the speed of reading them: nothing is decoded."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from vlmconv.core.cores import usable_cores
from vlmconv.core.findings import Findings
from vlmconv.core.tensor import FLOAT_STORAGE, Array, widen
from vlmconv.core.text import counted, natural_key, quoted, some
from vlmconv.mmproj.reader import GgufFile, GgufTensor
from vlmconv.projectors.requirements import WORKAROUNDS

#: Where a block's F16 scales lie, in bytes.
_SCALES = {
    "q8_0": (0,), "q4_0": (0,), "q5_0": (0,), "q4_1": (0, 2), "q5_1": (0, 2), "q4_k": (0, 2), "q5_k": (0, 2),
    "q6_k": (208,), "q3_k": (108,), "q2_k": (80, 82), "iq4_nl": (0,), "iq4_xs": (0,),
}  # fmt: skip
_PIECE = 1 << 19  # elements, so that the second pass finds them in the cache
#: No trained weight comes near this.
_ABSURD = 1e9
#: Bounds for clamping, which may be infinite, and masks, which may be huge.
_UNBOUNDED = re.compile(r".*_(min|max)|.*rope_(freqs|factors).*")
#: Rewrites add layers that pass their input on. A larger share of zero weights than this is damage.
_MOST_FILLER = 1 / 3


def check_values(file: GgufFile, findings: Findings) -> None:
    """For a file that is not truncated."""
    tensors = [tensor for tensor in file.tensors.values() if tensor.size]
    readable = [tensor for tensor in tensors if tensor.type.name in _SCALES or _is_float(tensor)]
    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        peaks = dict(zip((tensor.origin for tensor in readable), pool.map(_peak, readable), strict=True))
    names = sorted(peaks, key=natural_key)
    bounded = [name for name in names if not _UNBOUNDED.fullmatch(name)]
    fix = "Fetch or convert it again"
    if broken := [name for name in names if np.isnan(peaks[name]) or (name in bounded and np.isinf(peaks[name]))]:
        findings.problem(f"NaN or infinity in {counted(len(broken), 'tensor')}: {some(broken)}. {fix}")
    if huge := [name for name in bounded if _ABSURD < peaks[name] < np.inf]:
        findings.problem(f"values up to {max(peaks[name] for name in huge):.1e} in {some(huge)}. {fix}")
    # A model without a position table gets one of zeros, since llama.cpp needs the tensor.
    weights = [name for name in names if name.endswith(".weight") and not re.search("pos(ition)?_embd", name)]
    zero = [name for name in weights if not peaks[name]]
    if zero and (WORKAROUNDS not in file.metadata or len(zero) > _MOST_FILLER * len(weights)):
        findings.problem(f"{len(zero)} of {len(weights)} weights are all zero: {some(zero)}. {fix}")
    if unread := sorted({tensor.type.name for tensor in tensors if tensor.type.block > 1} - _SCALES.keys()):
        findings.warn(f"the values of type {some(unread)} were not checked")
    for fault in _normalization_faults(file):
        findings.problem(f"{fault}. Convert it again, with the processor's image_mean and image_std")


def _is_float(tensor: GgufTensor) -> bool:
    return tensor.type.name.upper() in FLOAT_STORAGE


def _peak(tensor: GgufTensor) -> float:
    """The largest magnitude among the values, or among the scales of a block type. NaN wins over infinity."""
    dtype = tensor.dtype if _is_float(tensor) else "F16"
    unsigned = np.dtype(f"<u{FLOAT_STORAGE[dtype].itemsize}")
    most = 0
    for start in range(0, tensor.size, _PIECE):
        bits: Array = tensor.raw(start, min(start + _PIECE, tensor.size)).view(unsigned)
        if not _is_float(tensor):
            bits = bits.reshape(-1, tensor.type.block_bytes // 2)[:, [at // 2 for at in _SCALES[tensor.type.name]]]
        # Floats of one sign sort as their bits do: the unsigned maximum is the negative's, the signed the positive's.
        sign = 1 << (8 * unsigned.itemsize - 1)
        most = max(most, int(bits.max()) & (sign - 1), int(bits.view(f"<i{unsigned.itemsize}").max()))
    with np.errstate(invalid="ignore"):
        return float(widen(np.array([most], unsigned).view(FLOAT_STORAGE[dtype]), dtype)[0])


def _normalization_faults(file: GgufFile) -> Iterator[str]:
    """llama.cpp scales pixels to 0 to 1 first, so values meant for 0 to 255 wipe the image out."""
    for name, least in (("mean", -2), ("std", 1e-3)):
        value = file.metadata.get(key := f"clip.vision.image_{name}")
        numbers = [each for each in value.value if isinstance(each, float)] if value and value.is_array else []
        if not all(least <= number <= 4 for number in numbers):
            yield f"{key} is {quoted([float(f'{each:.4g}') for each in numbers])}, out of range for pixels of 0 to 1"
