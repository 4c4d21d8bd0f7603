/* Whole buffers, a tile at a time, so that memory is passed over once. */
#include "floats.h"

/* The values of the next tile. Only the last few values of a float format are fewer than RUN. */
static size_t tile_size(size_t left) { return left < RUN ? left : left < TILE ? left - left % RUN : TILE; }

/* Fills the tile with zeros up to RUN values. */
static void load(int level, int format, const uint8_t *in, float *tile, size_t count) {
    if (count < RUN) {
        uint8_t last[4 * RUN] = {0};
        widen(level, format, memcpy(last, in, bytes_of(format, count)), tile, RUN);
    } else {
        decode(level, in, format, tile, count);
    }
}

static void store(int level, int format, const float *tile, const float *weights, uint8_t *out, size_t count) {
    if (count < RUN) {
        uint8_t last[4 * RUN];
        narrow(level, format, tile, last, RUN);
        memcpy(out, last, bytes_of(format, count));
    } else if (format <= Q8_0) {
        narrow(level, format, tile, out, count);
    } else {
        Coded coded;
        search(level, format, tile, weights, &coded, count);
        pack(level, format, &coded, out, count);
    }
}

/* The importance of `count` values from the `first` on, which may span rows. */
static const float *spread(Importance importance, size_t first, float *weights, size_t count) {
    if (!importance.width) return NULL;
    for (size_t at = 0, column = first % importance.width; at < count; at += importance.width - column, column = 0) {
        const size_t rest = importance.width - column;
        memcpy(weights + at, importance.weights + column, 4 * (rest < count - at ? rest : count - at));
    }
    return weights;
}

float convert(int level, const uint8_t *in, int from, uint8_t *out, int to, size_t count, Importance importance) {
    ALIGNED float tile[TILE], weights[TILE];
    uint32_t peak = 0;
    if (from == to) raise_peak(level, from, in, count, &peak);
    for (size_t done = 0, size; from != to && done < count; done += size) {
        size = tile_size(count - done);
        load(level, from, in + bytes_of(from, done), tile, size);
        raise_peak(level, F32, tile, size, &peak);
        if (peak >= INFINITE) break;
        store(level, to, tile, spread(importance, done, weights, size), out + bytes_of(to, done), size);
    }
    return float_of(peak < INFINITE ? peak : INFINITE);
}

void decode(int level, const uint8_t *in, int from, float *out, size_t count) {
    if (from > Q8_0) unpack(from, in, out, count);
    else widen(level, from, in, out, count);
}

void multiply(int level, const uint8_t *in, int from, float factor, uint8_t *out, int to, size_t count) {
    ALIGNED float tile[TILE];
    for (size_t done = 0, size; done < count; done += size) {
        size = tile_size(count - done);
        load(level, from, in + bytes_of(from, done), tile, size);
        for (size_t i = 0; i < size; i++) tile[i] *= factor;
        store(level, to, tile, NULL, out + bytes_of(to, done), size);
    }
}

/* Sums in lanes, which need no order among them. In double, where no square of a float overflows or vanishes. */
enum { LANES = 16 };
typedef struct {
    double gap[LANES], size[LANES];
} Squares;

INLINE void add_squares_body(int level, const float *a, const float *b, size_t count, Squares *total) {
    Squares sums = *total;
    for (size_t at = 0; at < count; at += LANES) {
        for (int lane = 0; lane < LANES; lane++) {
            const double value = a[at + lane], gap = value - b[at + lane];
            sums.gap[lane] += gap * gap;
            sums.size[lane] += value * value;
        }
    }
    *total = sums;
}

FOR_EACH_LEVEL(add_squares, (const float *a, const float *b, size_t count, Squares *total), (a, b, count, total))

void compare(int level, const uint8_t *a, int a_format, const uint8_t *b, int b_format, size_t count, double sums[2]) {
    ALIGNED float first[TILE], second[TILE];
    Squares total = {{0}, {0}};
    for (size_t done = 0, size; done < count; done += size) {
        size = tile_size(count - done);
        load(level, a_format, a + bytes_of(a_format, done), first, size);
        load(level, b_format, b + bytes_of(b_format, done), second, size);
        add_squares(level, first, second, size, &total);
    }
    sums[0] = sums[1] = 0;
    for (int lane = 0; lane < LANES; lane++) sums[0] += total.gap[lane], sums[1] += total.size[lane];
}

INLINE void add_weighted_body(int level, const float *tile, const float *weights, size_t count, float *total) {
    float sums[RUN];
    memcpy(sums, total, sizeof sums);
    for (size_t at = 0; at < count; at += RUN)
        for (size_t lane = 0; lane < RUN; lane++) sums[lane] += tile[at + lane] * tile[at + lane] * weights[at + lane];
    memcpy(total, sums, sizeof sums);
}

FOR_EACH_LEVEL(add_weighted, (const float *tile, const float *weights, size_t count, float *total),
               (tile, weights, count, total))

void weighted_squares(int level, const uint8_t *in, int from, Importance importance, size_t rows, double *sums) {
    ALIGNED float tile[TILE], last[RUN] = {0};
    const size_t width = importance.width, whole = width - width % RUN;
    memcpy(last, importance.weights + whole, 4 * (width - whole));
    for (size_t row = 0; row < rows; row++, in += bytes_of(from, width)) {
        float total[RUN] = {0};
        for (size_t done = 0, size; done < width; done += size) {
            size = tile_size(width - done);
            load(level, from, in + bytes_of(from, done), tile, size);
            add_weighted(level, tile, size < RUN ? last : importance.weights + done, size, total);
        }
        double sum = 0;
        for (int lane = 0; lane < RUN; lane++) sum += total[lane];
        sums[row] = sum;
    }
}
