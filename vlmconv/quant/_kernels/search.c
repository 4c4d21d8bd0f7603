/* Chooses the grid of each part of a block, and the codes on it.
 *
 * Some twenty to thirty grids are tried around the one that spans the part, and the one with the least weighted error
 * stays. The K types try only grids that they can store, so nothing is lost afterwards by rounding the scales.
 *
 * Each part has a lane, and every loop over lanes does to each what a scalar program would. No sum crosses lanes, so
 * the bytes are the same for any width of vector.
 *
 * Locks hold these bytes: a change to the search is a new quantizer, to be named in encoding.py beside this one.
 */
#include <math.h>

#include "floats.h"

enum { LANES = 32 };
#define EACH_LANE for (size_t lane = 0; lane < LANES; lane++)

/* Added before rounding to F16, this rounds a subnormal unit up, so that the largest part still fits. */
#define HALF_SUBNORMAL (1.0f / (1 << 25))

typedef struct {
    Format format;
    float values[RUN][LANES], weights[RUN][LANES];
    float low[LANES], high[LANES];
    /* As in Coded: the best grid so far, and its error. */
    float scale_unit[LANES], scale[LANES], offset_unit[LANES], offset[LANES], error[LANES];
} Parts;

/* Both give `b` if `a` is NaN, which only values too large for the type can cause. */
INLINE float larger(float a, float b) { return a > b ? a : b; }
INLINE float smaller(float a, float b) { return a < b ? a : b; }
INLINE float clamp(float value, float low, float high) { return smaller(larger(value, low), high); }

/* The nearest integer within the bounds: floats near 1.5 * 2^23 are spaced by one. */
INLINE float whole(float value, float low, float high) { return clamp(value, low, high) + 12582912.0f - 12582912.0f; }

/* Zero for what is far too small to be stored. */
INLINE float reciprocal(float value) { return fabsf(value) > 1e-12f ? 1 / value : 0; }

/* The nearest finite F16, and never minus zero. */
INLINE float half_of(float value) { return from_half(to_half(clamp(value, -65504, 65504))) + 0.0f; }

/* Lanes beyond `count` hold zeros. */
INLINE void transpose(const float *in, size_t size, size_t count, float out[RUN][LANES]) {
    if (count < LANES) memset(out, 0, sizeof(float[RUN][LANES]));
    for (size_t lane = 0; lane < count; lane++)
        for (size_t at = 0; at < size; at += SMALLEST_PART)
            UNROLLED for (size_t i = 0; i < SMALLEST_PART; i++) out[at + i][lane] = in[lane * size + at + i];
}

INLINE void begin(Parts *p) {
    EACH_LANE {
        p->low[lane] = p->high[lane] = p->values[0][lane];
        p->scale_unit[lane] = p->offset_unit[lane] = 1;
        p->scale[lane] = p->offset[lane] = 0;
        p->error[lane] = INFINITY;
    }
    for (int i = 1; i < p->format.part; i++) EACH_LANE {
        p->low[lane] = smaller(p->values[i][lane], p->low[lane]);
        p->high[lane] = larger(p->values[i][lane], p->high[lane]);
    }
}

/* Keeps this grid in the lanes where it is the best so far. Nearly all time is spent here. */
INLINE void try_grid(Parts *p, const float scale[LANES], const float offset[LANES]) {
    const float lowest = (float)p->format.lowest, highest = (float)p->format.highest;
    float step[LANES], origin[LANES], inverse[LANES], error[LANES];
    EACH_LANE {
        step[lane] = p->scale_unit[lane] * scale[lane];
        origin[lane] = p->offset_unit[lane] * offset[lane];
        inverse[lane] = reciprocal(step[lane]);
        error[lane] = 0;
    }
    for (size_t at = 0; at < (size_t)p->format.part; at += SMALLEST_PART) EACH_LANE {
        float sum = error[lane];
        UNROLLED for (size_t i = 0; i < SMALLEST_PART; i++) {
            const float value = p->values[at + i][lane] - origin[lane];
            const float miss = value - step[lane] * whole(value * inverse[lane], lowest, highest);
            sum += p->weights[at + i][lane] * (miss * miss);
        }
        error[lane] = sum;
    }
    EACH_LANE {
        const int better = error[lane] < p->error[lane];
        p->scale[lane] = float_of(pick(better, bits_of(scale[lane]), bits_of(p->scale[lane])));
        p->offset[lane] = float_of(pick(better, bits_of(offset[lane]), bits_of(p->offset[lane])));
        p->error[lane] = smaller(error[lane], p->error[lane]);
    }
}

/* Moves a grid whose units are 1 to where its present codes have the least error: a linear regression. */
INLINE void refit(Parts *p) {
    const float lowest = (float)p->format.lowest, highest = (float)p->format.highest;
    float inverse[LANES], total[LANES] = {0}, codes[LANES] = {0}, squares[LANES] = {0};
    float misses[LANES] = {0}, products[LANES] = {0};
    EACH_LANE inverse[lane] = reciprocal(p->scale[lane]);
    for (int i = 0; i < p->format.part; i++) EACH_LANE {
        const float value = p->values[i][lane] - p->offset[lane], weight = p->weights[i][lane];
        const float code = whole(value * inverse[lane], lowest, highest), miss = value - p->scale[lane] * code;
        total[lane] += weight;
        codes[lane] += weight * code;
        squares[lane] += weight * code * code;
        misses[lane] += weight * miss;
        products[lane] += weight * code * miss;
    }
    const float has_offset = p->format.lowest ? 0.0f : 1.0f;
    EACH_LANE {
        const float share = has_offset * reciprocal(total[lane]), mean = codes[lane] * share;
        const float spread = squares[lane] - mean * codes[lane];
        /* Where the codes that count are all alike, the spread is only rounding error. */
        const float trusted = spread > 1e-4f * squares[lane] ? spread : 0;
        const float change = (products[lane] - mean * misses[lane]) * reciprocal(trusted);
        p->scale[lane] += change;
        p->offset[lane] += misses[lane] * share - change * mean;
    }
}

INLINE void finish_floats(Parts *p) {
    for (int round = 0; round < 2; round++) refit(p);
    EACH_LANE p->scale[lane] = half_of(p->scale[lane]), p->offset[lane] = half_of(p->offset[lane]);
}

/* The step that gives the largest magnitude the lowest code, which lies one further out than the highest. */
INLINE float signed_step(const Parts *p, size_t lane) {
    return (p->high[lane] > -p->low[lane] ? p->high[lane] : p->low[lane]) / (float)p->format.lowest;
}

/* For each block, the F16 of which the largest of its `sizes` is `multiple` times. */
INLINE void choose_units(const Parts *p, const float sizes[LANES], float multiple, float units[LANES]) {
    const int parts = p->format.values / p->format.part;
    for (int first = 0; first < LANES; first += parts) {
        float largest = 0;
        for (int lane = first; lane < first + parts; lane++) largest = larger(fabsf(sizes[lane]), largest);
        const float unit = half_of(largest / multiple + HALF_SUBNORMAL);
        for (int lane = first; lane < first + parts; lane++) units[lane] = unit;
    }
}

/* Q4_0 and Q5_0. */
INLINE void search_float_scale(Parts *p) {
    const float reach = (float)-p->format.lowest;
    float step[LANES], scale[LANES], zero[LANES] = {0};
    EACH_LANE step[lane] = signed_step(p, lane);
    for (int finer = -10; finer <= 5; finer++) {
        EACH_LANE scale[lane] = step[lane] * reach / (reach + 0.1875f * (float)finer);
        try_grid(p, scale, zero);
    }
    finish_floats(p);
}

/* Q4_1 and Q5_1. */
INLINE void search_float_scale_and_offset(Parts *p) {
    const float top = (float)p->format.highest;
    float scale[LANES], offset[LANES];
    for (int finer = -2; finer <= 2; finer++) {
        EACH_LANE scale[lane] = (p->high[lane] - p->low[lane]) / (top + 0.375f * (float)finer);
        for (int shift = -2; shift <= 2; shift++) {
            const float middle = top / 2 + 0.1875f * (float)shift;
            EACH_LANE offset[lane] = (p->high[lane] + p->low[lane]) / 2 - scale[lane] * middle;
            try_grid(p, scale, offset);
        }
    }
    finish_floats(p);
}

/* Q6_K. Sixteen values often fit a coarser grid better, so the unit leaves room above the largest step. */
INLINE void search_whole_scale(Parts *p) {
    float step[LANES], nearest[LANES], scale[LANES], zero[LANES] = {0};
    EACH_LANE step[lane] = signed_step(p, lane);
    choose_units(p, step, 118, p->scale_unit);
    EACH_LANE nearest[lane] = fabsf(step[lane]) * reciprocal(p->scale_unit[lane]);
    for (int coarser = -2; coarser <= 15; coarser++) {
        EACH_LANE scale[lane] = whole(nearest[lane] + (float)coarser, 0, 127) * (step[lane] < 0 ? -1.0f : 1.0f);
        try_grid(p, scale, zero);
    }
}

/* Q4_K and Q5_K, whose grids start at or below zero. */
INLINE void search_whole_scale_and_offset(Parts *p) {
    const float top = (float)p->format.highest;
    float step[LANES], centred[LANES], scale[LANES], offset[LANES];
    EACH_LANE {
        p->low[lane] = smaller(p->low[lane], 0);
        step[lane] = (p->high[lane] - p->low[lane]) / top;
    }
    choose_units(p, step, 62, p->scale_unit);
    choose_units(p, p->low, 62, p->offset_unit);
    EACH_LANE p->offset_unit[lane] = -p->offset_unit[lane];
    for (int coarser = -3; coarser <= 2; coarser++) {
        EACH_LANE {
            scale[lane] = whole(step[lane] * reciprocal(p->scale_unit[lane]) + (float)coarser, 0, 63);
            const float origin = (p->high[lane] + p->low[lane] - p->scale_unit[lane] * scale[lane] * top) / 2;
            centred[lane] = origin * reciprocal(p->offset_unit[lane]);
        }
        for (int shift = -2; shift <= 2; shift++) {
            EACH_LANE offset[lane] = whole(centred[lane] + (float)shift, 0, 63);
            try_grid(p, scale, offset);
        }
    }
}

/* The grids of `count` lanes and the nearest codes on them, as parts `first` and on. */
INLINE void put(const Parts *p, const float *__restrict tile, Coded *__restrict coded, size_t first, size_t count) {
    const size_t size = (size_t)p->format.part;
    const int lowest = p->format.lowest;
    const float highest = (float)p->format.highest;
    float codes[TILE];
    for (size_t lane = 0, part = first; lane < count; lane++, part++) {
        coded->scale_unit[part] = p->scale_unit[lane], coded->scale[part] = p->scale[lane];
        coded->offset_unit[part] = p->offset_unit[lane], coded->offset[part] = p->offset[lane];
        const float inverse = reciprocal(p->scale_unit[lane] * p->scale[lane]);
        const float origin = p->offset_unit[lane] * p->offset[lane];
        for (size_t i = part * size; i < (part + 1) * size; i++) codes[i] = (tile[i] - origin) * inverse;
    }
    for (size_t i = first * size; i < (first + count) * size; i++)
        coded->codes[i] = (uint8_t)((int)whole(codes[i], (float)lowest, highest) - lowest);
}

INLINE void search_body(int format, const float *tile, const float *weights, Coded *coded, size_t count) {
    Parts p;
    p.format = FORMAT[format];
    const size_t size = (size_t)p.format.part, parts = count / size;
    for (size_t first = 0; first < parts; first += LANES) {
        const size_t lanes = parts - first < LANES ? parts - first : LANES;
        transpose(tile + first * size, size, lanes, p.values);
        if (weights) transpose(weights + first * size, size, lanes, p.weights);
        else for (size_t i = 0; i < size; i++) EACH_LANE p.weights[i][lane] = 1;
        begin(&p);
        if (format == Q6_K) search_whole_scale(&p);
        else if (format == Q4_K || format == Q5_K) search_whole_scale_and_offset(&p);
        else if (p.format.lowest) search_float_scale(&p);
        else search_float_scale_and_offset(&p);
        put(&p, tile, coded, first, lanes);
    }
}

COMPILE_TWICE(search, (int format, const float *tile, const float *weights, Coded *coded, size_t count),
              (format, tile, weights, coded, count))
