"""Rows that try an encoder, made with exact arithmetic so that they are the same everywhere."""

import hashlib

import numpy as np


def noise(count, width, seed=""):
    """Bell-shaped, within -1 and 1."""
    data = hashlib.shake_128(f"{count} {width} {seed}".encode()).digest(8 * count * width)
    return (np.frombuffer(data, "<i2").reshape(count, width, 4).sum(axis=2) / 2**17).astype(np.float32)


def importance(width):
    return np.ldexp(np.float32(1), (noise(1, width, "importance")[0] * 20).astype(np.int32) - 4)


def hard_rows(width):
    """Random rows from subnormal to nearly the largest F16, constant, zero, sparse, offset and uneven ones."""
    powers = np.array([*range(-149, -45, 8), *range(-45, 16)], np.int32)
    plain = noise(8, width)
    constants = np.float32([0, -0.0, 1, -1, 0.3, -1e-5, 1e-7, 1e-40, 65504, -65504])
    uneven = np.ldexp(plain, (noise(8, width, "sizes") * 15).astype(np.int32)[:, np.arange(width) // 32])
    return np.vstack([
        np.ldexp(noise(len(powers), width), powers[:, None]),
        constants[:, None].repeat(width, axis=1),
        plain * (np.abs(plain) > 0.6), plain + 100, plain - 100, np.abs(plain), -np.abs(plain), uneven,
        np.rint(plain * 16), np.sign(plain) * 65504,
    ])  # fmt: skip


def quantized_before(width):
    """Rows of a few evenly spaced levels, by the scheme that gives them."""
    plain, columns = noise(8, width, "levels"), np.arange(width)
    scales = (noise(8, width, "scales") + 1) / 50
    ternary = np.rint(plain * 3).clip(-1, 1)
    return {
        "ternary": ternary * np.float32(0.02),
        "sparse ternary": np.rint(plain * 0.9) * np.float32(0.02),
        "ternary in groups": ternary * scales[:, columns // 128],
        "binary": np.where(plain < 0, -1, 1).astype(np.float32) * np.float32(0.02),
        "2 bits": np.rint(plain * 4).clip(-2, 1) * scales[:, columns // 64],
        "3 bits": np.rint(plain * 6).clip(-4, 3) * scales[:, columns // 128],
        "4 bits": np.rint(plain * 11).clip(-8, 7) * scales[:, columns // 128],
        "4 bits in blocks": np.rint(plain * 13).clip(-8, 7) * scales[:, columns // 32],
    }
