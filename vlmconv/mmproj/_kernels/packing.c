/* The bytes of the types below 8 bits: where each keeps its scales and its codes. */
#include "floats.h"

/* Bits `shift` to `shift + bits` of every code of a block, from byte `offset` on. Codes `stride` apart share a byte. */
typedef struct {
    int offset, shift, bits, stride;
} Plane;

static const Plane PLANES[FORMATS][2] = {
    [Q4_0] = {{2, 0, 4, 16}},  [Q5_0] = {{6, 0, 4, 16}, {2, 4, 1, 1}},
    [Q4_1] = {{4, 0, 4, 16}},  [Q5_1] = {{8, 0, 4, 16}, {4, 4, 1, 1}},
    [Q4_K] = {{16, 0, 4, 32}}, [Q5_K] = {{48, 0, 4, 32}, {16, 4, 1, 32}},
    [Q6_K] = {{0, 0, 4, 64}, {128, 4, 2, 32}},
};
enum { Q6_K_SCALES = 192, Q6_K_UNIT = 208 };
#define EACH_BYTE 0x0101010101010101u

INLINE void put_plane(Plane plane, const uint8_t *__restrict codes, uint8_t *__restrict block, int count) {
    const int fields = 8 / plane.bits, mask = (1 << plane.bits) - 1;
    uint8_t *out = block + plane.offset;
    if (plane.stride == 1) { /* The product gathers a bit of each of eight bytes in its top byte. */
        for (int at = 0; at < count; at += 8) {
            uint64_t eight;
            memcpy(&eight, codes + at, 8);
            *out++ = (uint8_t)((eight >> plane.shift & EACH_BYTE) * 0x0102040810204080u >> 56);
        }
        return;
    }
    for (int at = 0; at < count; at += fields * plane.stride, out += plane.stride) {
        for (int i = 0; i < plane.stride; i++) {
            uint8_t byte = 0;
            for (int field = 0; field < fields; field++)
                byte |= (uint8_t)((codes[at + field * plane.stride + i] >> plane.shift & mask) << field * plane.bits);
            out[i] = byte;
        }
    }
}

INLINE void add_plane(Plane plane, const uint8_t *__restrict block, uint8_t *__restrict codes, int count) {
    const int fields = 8 / plane.bits, mask = (1 << plane.bits) - 1;
    const uint8_t *in = block + plane.offset;
    if (plane.stride == 1) {
        for (int at = 0; at < count; at += 8) { /* Each of eight copies keeps one bit, which a carry moves to its top. */
            const uint64_t spread = ((*in++ * EACH_BYTE & 0x8040201008040201u) + 0x7f * EACH_BYTE) >> 7 & EACH_BYTE;
            uint64_t eight;
            memcpy(&eight, codes + at, 8);
            eight |= spread << plane.shift;
            memcpy(codes + at, &eight, 8);
        }
        return;
    }
    for (int at = 0; at < count; at += fields * plane.stride, in += plane.stride)
        for (int field = 0; field < fields; field++)
            for (int i = 0; i < plane.stride; i++)
                codes[at + field * plane.stride + i] |= (uint8_t)((in[i] >> field * plane.bits & mask) << plane.shift);
}

/* The scales of the block whose first part is `first`. */
INLINE void put_scales(int format, const Coded *coded, size_t first, uint8_t *block) {
    const float *scale = coded->scale + first, *offset = coded->offset + first;
    if (format == Q6_K) {
        for (int p = 0; p < 16; p++) block[Q6_K_SCALES + p] = (uint8_t)(int)scale[p];
        store16(block + Q6_K_UNIT, to_half(coded->scale_unit[first]));
    } else if (format == Q4_K || format == Q5_K) {
        store16(block, to_half(coded->scale_unit[first]));
        store16(block + 2, to_half(-coded->offset_unit[first]));
        /* Six bits each. Those of the last four parts are split into a nibble and the bits that the first leave. */
        for (int p = 0; p < 4; p++) {
            const int late_scale = (int)scale[p + 4], late_offset = (int)offset[p + 4];
            block[4 + p] = (uint8_t)((int)scale[p] | late_scale >> 4 << 6);
            block[8 + p] = (uint8_t)((int)offset[p] | late_offset >> 4 << 6);
            block[12 + p] = (uint8_t)((late_scale & 15) | (late_offset & 15) << 4);
        }
    } else {
        store16(block, to_half(*scale));
        if (!FORMAT[format].lowest) store16(block + 2, to_half(*offset));
    }
}

/* In each part of a block, a code stands for `step * code + origin`. Adding minus zero keeps a zero's sign. */
INLINE void get_grids(int format, const uint8_t *block, float *step, float *origin) {
    if (format == Q6_K) {
        const float unit = from_half(load16(block + Q6_K_UNIT));
        for (int p = 0; p < 16; p++) step[p] = unit * (int8_t)block[Q6_K_SCALES + p], origin[p] = -0.0f;
    } else if (format == Q4_K || format == Q5_K) {
        const float scale_unit = from_half(load16(block)), offset_unit = -from_half(load16(block + 2));
        for (int p = 0; p < 4; p++) {
            const int scale = block[4 + p], offset = block[8 + p], nibbles = block[12 + p];
            step[p] = scale_unit * (float)(scale & 63);
            origin[p] = offset_unit * (float)(offset & 63);
            step[p + 4] = scale_unit * (float)(scale >> 6 << 4 | (nibbles & 15));
            origin[p + 4] = offset_unit * (float)(offset >> 6 << 4 | nibbles >> 4);
        }
    } else {
        *step = from_half(load16(block));
        *origin = FORMAT[format].lowest ? -0.0f : from_half(load16(block + 2));
    }
}

INLINE void pack_as(int format, const Coded *coded, uint8_t *out, size_t count) {
    const Format f = FORMAT[format];
    for (size_t at = 0; at < count; at += f.values, out += f.bytes) {
        put_scales(format, coded, at / f.part, out);
        put_plane(PLANES[format][0], coded->codes + at, out, f.values);
        if (PLANES[format][1].bits) put_plane(PLANES[format][1], coded->codes + at, out, f.values);
    }
}

INLINE void unpack_as(int format, const uint8_t *__restrict in, float *__restrict tile, size_t count) {
    const Format f = FORMAT[format];
    for (; count; count -= f.values, tile += f.values, in += f.bytes) {
        float step[16], origin[16];
        uint8_t codes[256];
        get_grids(format, in, step, origin);
        memset(codes, 0, f.values);
        add_plane(PLANES[format][0], in, codes, f.values);
        if (PLANES[format][1].bits) add_plane(PLANES[format][1], in, codes, f.values);
        for (size_t p = 0, at = 0; at < (size_t)f.values; p++, at += f.part)
            for (size_t i = at; i < at + f.part; i++) tile[i] = step[p] * (float)(codes[i] + f.lowest) + origin[p];
    }
}

/* With the format a constant, the loops have fixed lengths and shifts. */
#define FOR_FORMAT(function, from, to, count)                \
    switch (format) {                                        \
        case Q4_0: function(Q4_0, from, to, count); break;   \
        case Q4_1: function(Q4_1, from, to, count); break;   \
        case Q5_0: function(Q5_0, from, to, count); break;   \
        case Q5_1: function(Q5_1, from, to, count); break;   \
        case Q4_K: function(Q4_K, from, to, count); break;   \
        case Q5_K: function(Q5_K, from, to, count); break;   \
        case Q6_K: function(Q6_K, from, to, count); break;   \
    }

INLINE void pack_body(int level, int format, const Coded *coded, uint8_t *out, size_t count) {
    FOR_FORMAT(pack_as, coded, out, count)
}

/* Wider vectors are slower here: a wide load stalls right after the narrow stores of a block's codes. */
void unpack(int format, const uint8_t *in, float *tile, size_t count) {
    FOR_FORMAT(unpack_as, in, tile, count)
}

FOR_EACH_LEVEL(pack, (int format, const Coded *coded, uint8_t *out, size_t count), (format, coded, out, count))
