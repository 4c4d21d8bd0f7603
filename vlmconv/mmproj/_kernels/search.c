/* Chooses the grid of each part of a block, and the codes on it.
 *
 * Some twenty to thirty grids are tried around the one that spans the part, and the one with the least weighted error
 * stays. The K types try only grids that they can store, so nothing is lost afterwards by rounding the scales.
 *
 * Each part has a lane, and every loop over lanes does to each what a scalar program would. No sum crosses lanes, so
 * the bytes are the same for any width of vector.
 *
 * Locks hold these bytes: a faster search must give the same ones.
 */
#include <math.h>

#include "floats.h"

enum { LANES = 32 };
#define EACH_LANE for (size_t lane = 0; lane < LANES; lane++)

/* Added before rounding to F16, this rounds a subnormal unit up, so that the largest part still fits. */
#define HALF_SUBNORMAL (1.0f / (1 << 25))

/* As in Coded: the best grid so far, and its error. */
typedef struct {
    ALIGNED float scale_unit[LANES], scale[LANES], offset_unit[LANES], offset[LANES], error[LANES];
} Grids;

typedef struct {
    /* `weights` is filled only if `weighted`, or for `refit`. */
    ALIGNED float values[RUN][LANES], weights[RUN][LANES], low[LANES], high[LANES];
    Grids best;
    Format format;
    int level, weighted;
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

INLINE void unzip(const float *__restrict in, float *__restrict out, size_t half) {
    for (size_t i = 0; i < half; i++) out[i] = in[2 * i], out[half + i] = in[2 * i + 1];
}

/* Each unzip rotates the bits of an index by one, and vectorizes. Lanes beyond `count` hold zeros. */
INLINE void transpose(const float *in, size_t size, size_t count, float out[RUN][LANES]) {
    ALIGNED float even[RUN * LANES], odd[RUN * LANES];
    const size_t half = size * LANES / 2;
    if (count < LANES) in = memcpy(memset(even, 0, sizeof even), in, 4 * size * count);
    if (size == RUN) unzip(in, odd, half), in = odd;
    float *first = size == RUN ? even : odd, *second = size == RUN ? odd : even;
    unzip(in, first, half);
    unzip(first, second, half);
    unzip(second, first, half);
    unzip(first, (float *)out, half);
}

INLINE void forget_grids(Parts *p) {
    EACH_LANE {
        p->best.scale_unit[lane] = p->best.offset_unit[lane] = 1;
        p->best.scale[lane] = p->best.offset[lane] = 0;
        p->best.error[lane] = INFINITY;
    }
}

INLINE void find_ranges(Parts *p, size_t size) {
    EACH_LANE {
        float low = p->values[0][lane], high = low;
        UNROLLED for (size_t i = 1; i < size; i++)
            low = smaller(p->values[i][lane], low), high = larger(p->values[i][lane], high);
        p->low[lane] = low, p->high[lane] = high;
    }
}

/* `whole` in the fewest instructions. Only the sign of a zero may differ, which no error shows. */
INLINE float quick_whole(int level, float value, float low, float high) {
    if (IS_ARM) return rintf(fminf(fmaxf(value, low), high));
    return level == PORTABLE ? whole(value, low, high) : rintf(clamp(value, low, high));
}

/* What `try_grid` may assume. Each saves an operation, and changes no result. */
enum {
    NO_OFFSET = 1,
    UNWEIGHTED = 2,
    /* An F16 unit times a scale times a code has at most 24 bits, so a fused multiply-add rounds no differently. */
    EXACT_PRODUCT = 4,
};

/* Nearly all time is spent here. */
INLINE void try_grid_as(int level, int known, Parts *__restrict p, const float *scale, const float *offset) {
    const float lowest = (float)p->format.lowest, highest = (float)p->format.highest;
    const int fused = (known & EXACT_PRODUCT) && (IS_ARM || level != PORTABLE);
    ALIGNED float step[LANES], origin[LANES], inverse[LANES], error[LANES];
    EACH_LANE {
        step[lane] = p->best.scale_unit[lane] * scale[lane];
        origin[lane] = p->best.offset_unit[lane] * offset[lane];
        inverse[lane] = reciprocal(step[lane]);
        error[lane] = 0;
    }
    for (size_t i = 0; i < (size_t)p->format.part; i++) EACH_LANE {
        const float value = known & NO_OFFSET ? p->values[i][lane] : p->values[i][lane] - origin[lane];
        const float code = quick_whole(level, value * inverse[lane], lowest, highest);
        const float miss = fused ? fmaf(-step[lane], code, value) : value - step[lane] * code;
        error[lane] += known & UNWEIGHTED ? miss * miss : p->weights[i][lane] * (miss * miss);
    }
    EACH_LANE {
        const int better = error[lane] < p->best.error[lane];
        p->best.scale[lane] = float_of(pick(better, bits_of(scale[lane]), bits_of(p->best.scale[lane])));
        p->best.offset[lane] = float_of(pick(better, bits_of(offset[lane]), bits_of(p->best.offset[lane])));
        p->best.error[lane] = smaller(error[lane], p->best.error[lane]);
    }
}

#define CASE(known) case known: try_grid_as(level, known, p, scale, offset); break;
INLINE void keep_if_better_body(int level, int known, Parts *p, const float *scale, const float *offset) {
    switch (known) { CASE(0) CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) }
}

FOR_EACH_LEVEL(keep_if_better, (int known, Parts *p, const float *scale, const float *offset), (known, p, scale, offset))

/* Keeps this grid in the lanes where it is the best so far. */
INLINE void try_grid(Parts *p, int known, const float scale[LANES], const float offset[LANES]) {
    known |= (p->format.lowest ? NO_OFFSET : 0) | (p->weighted ? 0 : UNWEIGHTED);
    keep_if_better(p->level, known, p, scale, offset);
}

/* Moves a grid whose units are 1 to where its present codes have the least error: a linear regression. */
INLINE void refit(int level, Parts *p) {
    const float lowest = (float)p->format.lowest, highest = (float)p->format.highest;
    float inverse[LANES], total[LANES] = {0}, codes[LANES] = {0}, squares[LANES] = {0};
    float misses[LANES] = {0}, products[LANES] = {0};
    EACH_LANE inverse[lane] = reciprocal(p->best.scale[lane]);
    for (int i = 0; i < RUN; i++) EACH_LANE {
        const float value = p->values[i][lane] - p->best.offset[lane], weight = p->weights[i][lane];
        const float code = quick_whole(level, value * inverse[lane], lowest, highest);
        const float miss = value - p->best.scale[lane] * code;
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
        p->best.scale[lane] += change;
        p->best.offset[lane] += misses[lane] * share - change * mean;
    }
}

INLINE void finish_floats(int level, Parts *p) {
    for (int round = 0; round < 2; round++) refit(level, p);
    EACH_LANE p->best.scale[lane] = half_of(p->best.scale[lane]), p->best.offset[lane] = half_of(p->best.offset[lane]);
}

/* The step that gives the largest magnitude the lowest code, which lies one further out than the highest. */
INLINE float signed_step(const Parts *p, size_t lane) {
    return (p->high[lane] > -p->low[lane] ? p->high[lane] : p->low[lane]) / (float)p->format.lowest;
}

/* For each block, the F16 of which the largest of its `sizes` is `multiple` times. */
INLINE void choose_units(Format f, const float sizes[LANES], float multiple, float units[LANES]) {
    const int parts = f.values / f.part;
    for (int first = 0; first < LANES; first += parts) {
        int32_t largest = 0; /* As integers, a maximum vectorizes. */
        for (int lane = first; lane < first + parts; lane++) {
            const int32_t size = (int32_t)(bits_of(sizes[lane]) & MAGNITUDE);
            largest = size > largest ? size : largest;
        }
        for (int lane = first; lane < first + parts; lane++) units[lane] = float_of((uint32_t)largest);
    }
    EACH_LANE units[lane] = half_of(units[lane] / multiple + HALF_SUBNORMAL);
}

/* Q4_0 and Q5_0. */
INLINE void search_float_scale(Parts *p) {
    const float reach = (float)-p->format.lowest;
    float step[LANES], scale[LANES], zero[LANES] = {0};
    EACH_LANE step[lane] = signed_step(p, lane);
    for (int finer = -10; finer <= 5; finer++) {
        EACH_LANE scale[lane] = step[lane] * reach / (reach + 0.1875f * (float)finer);
        try_grid(p, 0, scale, zero);
    }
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
            try_grid(p, 0, scale, offset);
        }
    }
}

/* Q6_K. Sixteen values often fit a coarser grid better, so the unit leaves room above the largest step. */
INLINE void search_whole_scale(Parts *p) {
    float step[LANES], nearest[LANES], scale[LANES], zero[LANES] = {0};
    EACH_LANE step[lane] = signed_step(p, lane);
    choose_units(FORMAT[Q6_K], step, 118, p->best.scale_unit);
    EACH_LANE nearest[lane] = fabsf(step[lane]) * reciprocal(p->best.scale_unit[lane]);
    for (int coarser = -2; coarser <= 15; coarser++) {
        EACH_LANE scale[lane] = whole(nearest[lane] + (float)coarser, 0, 127) * (step[lane] < 0 ? -1.0f : 1.0f);
        try_grid(p, EXACT_PRODUCT, scale, zero);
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
    choose_units(FORMAT[Q4_K], step, 62, p->best.scale_unit);
    choose_units(FORMAT[Q4_K], p->low, 62, p->best.offset_unit);
    EACH_LANE p->best.offset_unit[lane] = -p->best.offset_unit[lane];
    for (int coarser = -3; coarser <= 2; coarser++) {
        EACH_LANE {
            scale[lane] = whole(step[lane] * reciprocal(p->best.scale_unit[lane]) + (float)coarser, 0, 63);
            const float origin = (p->high[lane] + p->low[lane] - p->best.scale_unit[lane] * scale[lane] * top) / 2;
            centred[lane] = origin * reciprocal(p->best.offset_unit[lane]);
        }
        for (int shift = -2; shift <= 2; shift++) {
            EACH_LANE offset[lane] = whole(centred[lane] + (float)shift, 0, 63);
            try_grid(p, EXACT_PRODUCT, scale, offset);
        }
    }
}

/* ---- Weights that were quantized before: ternary ones, or those of AWQ, GPTQ and quantization-aware training ---- */

/* Marks the lanes of each block in which many values equal their neighbour. Says whether there are any. */
INLINE int find_repeats(const Parts *p, Format f, int marked[LANES]) {
    const int parts = f.values / f.part;
    int repeats[LANES], any = 0;
    EACH_LANE {
        int count = 0;
        UNROLLED for (int i = 1; i < f.part; i++) count += p->values[i][lane] == p->values[i - 1][lane];
        repeats[lane] = count;
    }
    for (int first = 0; first < LANES; first += parts) {
        int count = 0;
        for (int lane = first; lane < first + parts; lane++) count += repeats[lane];
        for (int lane = first; lane < first + parts; lane++) marked[lane] = count >= 8;
        any |= count >= 8;
    }
    return any;
}

/* Finds into how many equal steps each part's range divides best, and tries the storable grids around that one. */
INLINE void search_levels(Parts *p, Format f) {
    const int most = f.lowest ? -f.lowest : f.highest;
    const float limit = f.lowest ? 127.0f : 63.0f;
    ALIGNED float range[LANES], step[LANES], origin[LANES], scale[LANES], offset[LANES];
    EACH_LANE {
        range[lane] = f.lowest ? signed_step(p, lane) * (float)most : p->high[lane] - p->low[lane];
        origin[lane] = f.lowest ? 0 : p->low[lane];
    }
    forget_grids(p);
    for (int steps = most; steps > most / 2; steps--) {
        EACH_LANE step[lane] = range[lane] / (float)steps;
        try_grid(p, UNWEIGHTED, step, origin);
        /* Of the grids that fit, the finest stays, whatever rounding says. */
        EACH_LANE p->best.error[lane] -= range[lane] * range[lane] * (1.0f / (1 << 20));
    }
    EACH_LANE step[lane] = p->best.scale[lane], p->best.error[lane] = INFINITY;
    choose_units(f, step, f.lowest ? 124.0f : 60.0f, p->best.scale_unit);
    choose_units(f, origin, 60, p->best.offset_unit);
    EACH_LANE p->best.offset_unit[lane] = -p->best.offset_unit[lane];
    for (int coarser = -1; coarser <= 1; coarser++) {
        for (int shift = f.lowest ? 0 : -1; shift <= !f.lowest; shift++) {
            EACH_LANE {
                const float nearest = step[lane] * reciprocal(p->best.scale_unit[lane]);
                scale[lane] = whole(nearest + (float)coarser, f.lowest ? -limit : 0, limit);
                offset[lane] = whole(origin[lane] * reciprocal(p->best.offset_unit[lane]) + (float)shift, 0, limit);
            }
            try_grid(p, EXACT_PRODUCT, scale, offset);
        }
    }
}

/* A block takes the grids of its own levels only where they halve its error, which on other weights they never do. */
INLINE void prefer_levels(Parts *p, Format f) {
    const int parts = f.values / f.part;
    int marked[LANES];
    if (!find_repeats(p, f, marked)) return;
    const Grids usual = p->best;
    search_levels(p, f);
    for (int first = 0; first < LANES; first += parts) {
        float before = 0, after = 0;
        for (int lane = first; lane < first + parts; lane++) before += usual.error[lane], after += p->best.error[lane];
        if (marked[first] && 2 * after < before) continue;
        for (int lane = first; lane < first + parts; lane++) {
            p->best.scale_unit[lane] = usual.scale_unit[lane], p->best.scale[lane] = usual.scale[lane];
            p->best.offset_unit[lane] = usual.offset_unit[lane], p->best.offset[lane] = usual.offset[lane];
        }
    }
}

/* ---- Whole tiles ---- */

/* The grids of `count` lanes and the nearest codes on them, as parts `first` and on. */
INLINE void put(int level, const Parts *p, size_t size, const float *__restrict tile, Coded *__restrict coded,
                size_t first, size_t count) {
    const int lowest = p->format.lowest;
    const float highest = (float)p->format.highest;
    ALIGNED float inverse[LANES], origin[LANES], codes[TILE];
    EACH_LANE {
        coded->scale_unit[first + lane] = p->best.scale_unit[lane], coded->scale[first + lane] = p->best.scale[lane];
        coded->offset_unit[first + lane] = p->best.offset_unit[lane], coded->offset[first + lane] = p->best.offset[lane];
        inverse[lane] = reciprocal(p->best.scale_unit[lane] * p->best.scale[lane]);
        origin[lane] = p->best.offset_unit[lane] * p->best.offset[lane];
    }
    tile += first * size;
    for (size_t lane = 0; lane < count; lane++)
        for (size_t i = lane * size; i < (lane + 1) * size; i++) codes[i] = (tile[i] - origin[lane]) * inverse[lane];
    for (size_t i = 0; i < count * size; i++)
        coded->codes[first * size + i] = (uint8_t)((int)quick_whole(level, codes[i], (float)lowest, highest) - lowest);
}

/* `like` is a constant format with the same sizes of block and part, so that the loops have fixed lengths. */
INLINE void search_as(int level, int like, Parts *p, const float *tile, const float *weights, Coded *coded, size_t count) {
    const Format f = FORMAT[like];
    const size_t size = (size_t)f.part, parts = count / size;
    for (size_t first = 0; first < parts; first += LANES) {
        const size_t lanes = parts - first < LANES ? parts - first : LANES;
        transpose(tile + first * size, size, lanes, p->values);
        if (weights) transpose(weights + first * size, size, lanes, p->weights);
        else if (like == Q4_0) for (size_t i = 0; i < size; i++) EACH_LANE p->weights[i][lane] = 1;
        forget_grids(p);
        find_ranges(p, size);
        if (like == Q6_K) search_whole_scale(p);
        else if (like == Q4_K) search_whole_scale_and_offset(p);
        else if (p->format.lowest) search_float_scale(p);
        else search_float_scale_and_offset(p);
        if (like == Q4_0) finish_floats(level, p);
        else prefer_levels(p, (Format){f.values, f.bytes, f.part, f.lowest, p->format.highest});
        put(level, p, size, tile, coded, first, lanes);
    }
}

INLINE void search_body(int level, int format, const float *tile, const float *weights, Coded *coded, size_t count) {
    Parts p;
    p.format = FORMAT[format], p.level = level, p.weighted = weights != NULL;
    if (format == Q6_K) search_as(level, Q6_K, &p, tile, weights, coded, count);
    else if (format == Q4_K || format == Q5_K) search_as(level, Q4_K, &p, tile, weights, coded, count);
    else search_as(level, Q4_0, &p, tile, weights, coded, count);
}

FOR_EACH_LEVEL(search, (int format, const float *tile, const float *weights, Coded *coded, size_t count),
               (format, tile, weights, coded, count))
