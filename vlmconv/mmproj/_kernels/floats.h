/* Single floats: their bits, and F16. Without branches, so that loops over these vectorize. */
#ifndef FLOATS_H
#define FLOATS_H

#include <string.h>

#include "kernels.h"

#define SIGN 0x80000000u
#define MAGNITUDE 0x7fffffffu
#define INFINITE 0x7f800000u

INLINE uint32_t bits_of(float value) { uint32_t bits; memcpy(&bits, &value, 4); return bits; }
INLINE float float_of(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
INLINE uint32_t load16(const uint8_t *in) { uint16_t bits; memcpy(&bits, in, 2); return bits; }
INLINE uint32_t load32(const uint8_t *in) { uint32_t bits; memcpy(&bits, in, 4); return bits; }
INLINE void store16(uint8_t *out, uint32_t bits) { uint16_t low = (uint16_t)bits; memcpy(out, &low, 2); }

INLINE uint32_t pick(int condition, uint32_t yes, uint32_t no) {
    uint32_t mask = 0u - (uint32_t)condition;
    return (yes & mask) | (no & ~mask);
}

INLINE float from_half(uint32_t half) {
    uint32_t size = half & 0x7fff;
    uint32_t normal = (size << 13) + ((127 - 15) << 23);
    uint32_t subnormal = bits_of((float)(int32_t)size * (1.0f / (1 << 24)));
    uint32_t bits = pick(size >= 0x7c00, normal | INFINITE, pick(size < 0x400, subnormal, normal));
    return float_of(bits | (half & 0x8000) << 16);
}

/* For values that F16 can hold. */
INLINE uint32_t to_half(float value) {
    uint32_t size = bits_of(value) & MAGNITUDE;
    uint32_t normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    /* Floats above 0.5 are spaced as subnormal halves are, so the addition does the rounding. */
    uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    return pick(size < (127 - 14) << 23, subnormal, normal) | (bits_of(value) & SIGN) >> 16;
}

#endif
