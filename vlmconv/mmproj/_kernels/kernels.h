/* What the kernels share: the formats, and the steps that a tile of floats goes through.
 *
 * The bytes must not depend on the CPU or the compiler. So the code uses only the IEEE operations on floats, in a
 * fixed order, and products must not be contracted with sums (setup.py passes the flags).
 * _fallback.py and _fallback_search.py do the same operations in numpy.
 */
#ifndef KERNELS_H
#define KERNELS_H

#include <float.h>
#include <stddef.h>
#include <stdint.h>

#if FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2 || defined(__FAST_MATH__)
#error "These kernels need every operation rounded to float, as written."
#endif

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")
#define NOT_INLINED __attribute__((noinline))
#define ALIGNED __attribute__((aligned(64)))
#else
#define INLINE static inline
#define UNROLLED
#define NOT_INLINED
#define ALIGNED
#endif

/* Instruction sets. Each includes those before it. ARM's vectors need no choice at run time, and count as portable. */
enum { PORTABLE, WITH_AVX2, WITH_AVX512 };

#if defined(__x86_64__) && defined(__GNUC__)
#define HAVE_AVX2 1
#define AVX2 __attribute__((target("avx2,f16c,fma"))) static
#define AVX512 __attribute__((target("avx2,f16c,fma,avx512f,avx512bw,avx512dq,avx512vl"))) static
#endif

#if defined(__aarch64__) && defined(__GNUC__)
#define IS_ARM 1
#else
#define IS_ARM 0
#endif

/* Defines `name(level, ...)`, which runs the one source `name_body(level, ...)` as compiled for that instruction set. */
#define UNWRAP(...) __VA_ARGS__
#ifdef HAVE_AVX2
#define FOR_EACH_LEVEL(name, parameters, arguments)                                      \
    AVX512 void name##_avx512 parameters { name##_body(WITH_AVX512, UNWRAP arguments); } \
    AVX2 void name##_avx2 parameters { name##_body(WITH_AVX2, UNWRAP arguments); }       \
    NOT_INLINED void name(int level, UNWRAP parameters) {                                \
        if (level == WITH_AVX512) name##_avx512 arguments;                               \
        else if (level == WITH_AVX2) name##_avx2 arguments;                              \
        else name##_body(PORTABLE, UNWRAP arguments);                                    \
    }
#else
#define FOR_EACH_LEVEL(name, parameters, arguments) \
    NOT_INLINED void name(int level, UNWRAP parameters) { name##_body(PORTABLE, UNWRAP arguments); }
#endif

enum { F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, FORMATS };

/* A tile stays in the first-level cache between its steps. It holds a multiple of RUN values, and whole blocks. */
enum { RUN = 32, TILE = 1024, SMALLEST_PART = 16 };

/* A block stores `values` in `bytes`. Each `part` of it has a grid of its own, with codes `lowest` to `highest`. */
typedef struct {
    int values, bytes, part, lowest, highest;
} Format;

static const Format FORMAT[FORMATS] = {
    [F32] = {1, 4, 0, 0, 0},        [F16] = {1, 2, 0, 0, 0},        [BF16] = {1, 2, 0, 0, 0},
    [Q8_0] = {32, 34, 32, -127, 127},
    [Q4_0] = {32, 18, 32, -8, 7},   [Q4_1] = {32, 20, 32, 0, 15},
    [Q5_0] = {32, 22, 32, -16, 15}, [Q5_1] = {32, 24, 32, 0, 31},
    [Q4_K] = {256, 144, 32, 0, 15}, [Q5_K] = {256, 176, 32, 0, 31}, [Q6_K] = {256, 210, 16, -32, 31},
};

INLINE size_t bytes_of(int format, size_t count) { return count / FORMAT[format].values * FORMAT[format].bytes; }

/* A tile in a type below 8 bits, before it is packed. In part p, a code stands for
 * `scale_unit[p] * scale[p] * code + offset_unit[p] * offset[p]`. The K types store the units as F16, once per block,
 * and scale and offset as integers. The others store scale and offset as F16, and their units are 1. */
typedef struct {
    ALIGNED float scale_unit[TILE / SMALLEST_PART], scale[TILE / SMALLEST_PART];
    float offset_unit[TILE / SMALLEST_PART], offset[TILE / SMALLEST_PART];
    uint8_t codes[TILE]; /* counted from the lowest */
} Coded;

/* How much the error of each of `width` columns counts. */
typedef struct {
    const float *weights;
    size_t width;
} Importance;

/* plain.c: F32, F16, BF16 and Q8_0, which need no search. */
void widen(int level, int format, const uint8_t *in, float *tile, size_t count);
void narrow(int level, int format, const float *tile, uint8_t *out, size_t count);
/* Raises `peak` to the bits of the largest magnitude in a float format. As bits, NaN lies above infinity. */
void raise_peak(int level, int format, const void *in, size_t count, uint32_t *peak);

/* search.c: `weights` is the importance of each value, or NULL. */
void search(int level, int format, const float *tile, const float *weights, Coded *coded, size_t count);

/* packing.c */
void pack(int level, int format, const Coded *coded, uint8_t *out, size_t count);
void unpack(int format, const uint8_t *in, float *tile, size_t count);

/* passes.c: whole buffers. _native.pyi describes them. */
float convert(int level, const uint8_t *in, int from, uint8_t *out, int to, size_t count, Importance importance);
void decode(int level, const uint8_t *in, int from, float *out, size_t count);
void weighted_squares(int level, const uint8_t *in, int from, Importance importance, size_t rows, double *sums);
void multiply(int level, const uint8_t *in, int from, float factor, uint8_t *out, int to, size_t count);
void compare(int level, const uint8_t *a, int a_format, const uint8_t *b, int b_format, size_t count, double sums[2]);

#endif
