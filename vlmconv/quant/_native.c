/* Widening, the finite check and F16, BF16 and Q8_0 encoding, in one pass over memory.
 *
 * Values go through a tile of floats that stays in the first-level cache: a `widen` function fills
 * it and finds the largest magnitude, and a `narrow` function encodes it. That magnitude tells the
 * caller about NaN, infinity and overflow alike. Every function gives the bytes of its twin in
 * _fallback.py, so products must not be contracted with sums (setup.py passes the flag).
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#define HAVE_AVX2 1
#include <cpuid.h>
#include <immintrin.h>
#endif

enum { F32, F16, BF16, Q8_0, FORMATS };
enum { BLOCK = 32, TILE = 32 * BLOCK };
static const size_t BLOCK_BYTES[FORMATS] = {4 * BLOCK, 2 * BLOCK, 2 * BLOCK, 2 + BLOCK};

#define SIGN 0x80000000u
#define MAGNITUDE 0x7fffffff
#define INFINITE 0x7f800000
/* Adding the float just below one half, then truncating, rounds ties away from zero. */
#define NEARLY_HALF 0.49999997f

/* Counts are multiples of BLOCK. Magnitudes are compared as bits, which puts NaN above infinity. */
typedef int32_t (*widen_fn)(const uint8_t *in, float *tile, size_t count);
typedef void (*narrow_fn)(const float *tile, uint8_t *out, size_t count);
typedef struct {
    widen_fn widen[Q8_0];
    narrow_fn narrow[FORMATS];
} kernels;

/* ---- Portable C: loops without branches, for the compiler to vectorize ---- */

static inline uint32_t bits_of(float value) { uint32_t bits; memcpy(&bits, &value, 4); return bits; }
static inline float float_of(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
static inline uint32_t load16(const uint8_t *in) { uint16_t bits; memcpy(&bits, in, 2); return bits; }
static inline void store16(uint8_t *out, uint32_t bits) { uint16_t low = (uint16_t)bits; memcpy(out, &low, 2); }

static inline uint32_t pick(int condition, uint32_t yes, uint32_t no) {
    uint32_t mask = 0u - (uint32_t)condition;
    return (yes & mask) | (no & ~mask);
}

static inline float from_half(uint32_t half) {
    uint32_t size = half & 0x7fff;
    uint32_t normal = (size << 13) + ((127 - 15) << 23);
    uint32_t subnormal = bits_of((float)(int32_t)size * (1.0f / (1 << 24)));
    uint32_t bits = pick(size >= 0x7c00, INFINITE, pick(size < 0x400, subnormal, normal));
    return float_of(bits | (half & 0x8000) << 16);
}

static inline uint32_t to_half(float value) {
    uint32_t size = bits_of(value) & MAGNITUDE;
    uint32_t normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    /* Floats above 0.5 are spaced as subnormal halves are, so the addition does the rounding. */
    uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    return pick(size < (127 - 14) << 23, subnormal, normal) | (bits_of(value) & SIGN) >> 16;
}

static inline int32_t peak_of(const float *tile, size_t count) {
    int32_t peak = 0;
    for (size_t i = 0; i < count; i++) {
        int32_t size = (int32_t)(bits_of(tile[i]) & MAGNITUDE);
        peak = size > peak ? size : peak;
    }
    return peak;
}

/* The factor that maps a block onto -127..127; zero where the step has no finite inverse. */
static inline float inverse_of(float step) {
    float inverse = step > 0 ? 1 / step : 0;
    return bits_of(inverse) < INFINITE ? inverse : 0;
}

static int32_t widen_f32(const uint8_t *in, float *tile, size_t count) {
    memcpy(tile, in, 4 * count);
    return peak_of(tile, count);
}

static int32_t widen_f16(const uint8_t *in, float *tile, size_t count) {
    for (size_t i = 0; i < count; i++) tile[i] = from_half(load16(in + 2 * i));
    return peak_of(tile, count);
}

static int32_t widen_bf16(const uint8_t *in, float *tile, size_t count) {
    for (size_t i = 0; i < count; i++) tile[i] = float_of(load16(in + 2 * i) << 16);
    return peak_of(tile, count);
}

static void narrow_f32(const float *tile, uint8_t *out, size_t count) { memcpy(out, tile, 4 * count); }

static void narrow_f16(const float *tile, uint8_t *out, size_t count) {
    for (size_t i = 0; i < count; i++) store16(out + 2 * i, to_half(tile[i]));
}

static void narrow_bf16(const float *tile, uint8_t *out, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = bits_of(tile[i]);
        store16(out + 2 * i, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    }
}

static void narrow_q8_0(const float *tile, uint8_t *out, size_t count) {
    for (; count; count -= BLOCK, tile += BLOCK, out += 2 + BLOCK) {
        float step = float_of((uint32_t)peak_of(tile, BLOCK)) / 127, inverse = inverse_of(step);
        int8_t codes[BLOCK];
        for (int i = 0; i < BLOCK; i++) {
            float scaled = tile[i] * inverse;
            codes[i] = (int8_t)(int32_t)(scaled + copysignf(NEARLY_HALF, scaled));
        }
        store16(out, to_half(step));
        memcpy(out + 2, codes, BLOCK);
    }
}

static const kernels PORTABLE = {
    {widen_f32, widen_f16, widen_bf16},
    {narrow_f32, narrow_f16, narrow_bf16, narrow_q8_0},
};

/* ---- AVX2 and F16C ---- */

#ifdef HAVE_AVX2
#define AVX2 __attribute__((target("avx2,f16c"), flatten)) static

AVX2 int32_t widen_f32_avx2(const uint8_t *in, float *tile, size_t count) { return widen_f32(in, tile, count); }
AVX2 int32_t widen_bf16_avx2(const uint8_t *in, float *tile, size_t count) { return widen_bf16(in, tile, count); }
AVX2 void narrow_bf16_avx2(const float *tile, uint8_t *out, size_t count) { narrow_bf16(tile, out, count); }

AVX2 int32_t widen_f16_avx2(const uint8_t *in, float *tile, size_t count) {
    for (size_t i = 0; i < count; i += 8)
        _mm256_storeu_ps(tile + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(in + 2 * i))));
    return peak_of(tile, count);
}

AVX2 void narrow_f16_avx2(const float *tile, uint8_t *out, size_t count) {
    for (size_t i = 0; i < count; i += 8)
        _mm_storeu_si128((__m128i *)(out + 2 * i), _mm256_cvtps_ph(_mm256_loadu_ps(tile + i), _MM_FROUND_TO_NEAREST_INT));
}

AVX2 void narrow_q8_0_avx2(const float *tile, uint8_t *out, size_t count) {
    const __m256 sign = _mm256_set1_ps(-0.0f), half = _mm256_set1_ps(NEARLY_HALF);
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7); /* Packing interleaves the two lanes. */
    for (; count; count -= BLOCK, tile += BLOCK, out += 2 + BLOCK) {
        __m256 values[4], peak8 = _mm256_setzero_ps();
        for (int i = 0; i < 4; i++) {
            values[i] = _mm256_loadu_ps(tile + 8 * i);
            peak8 = _mm256_max_ps(peak8, _mm256_andnot_ps(sign, values[i]));
        }
        __m128 peak = _mm_max_ps(_mm256_castps256_ps128(peak8), _mm256_extractf128_ps(peak8, 1));
        peak = _mm_max_ps(peak, _mm_movehl_ps(peak, peak));
        float step = _mm_cvtss_f32(_mm_max_ss(peak, _mm_movehdup_ps(peak))) / 127;
        __m256 inverse = _mm256_set1_ps(inverse_of(step));
        __m256i codes[4];
        for (int i = 0; i < 4; i++) {
            __m256 scaled = _mm256_mul_ps(values[i], inverse);
            codes[i] = _mm256_cvttps_epi32(_mm256_add_ps(scaled, _mm256_or_ps(half, _mm256_and_ps(sign, scaled))));
        }
        __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]), _mm256_packs_epi32(codes[2], codes[3]));
        store16(out, _cvtss_sh(step, _MM_FROUND_TO_NEAREST_INT));
        _mm256_storeu_si256((__m256i *)(out + 2), _mm256_permutevar8x32_epi32(packed, order));
    }
}

static const kernels FAST = {
    {widen_f32_avx2, widen_f16_avx2, widen_bf16_avx2},
    {narrow_f32, narrow_f16_avx2, narrow_bf16_avx2, narrow_q8_0_avx2},
};

static int has_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}
#else
#define FAST PORTABLE
static int has_avx2(void) { return 0; }
#endif

/* ---- The pass, and its binding ---- */

static const kernels *best = &PORTABLE;

/* Stops at the first tile that is not finite. With `out` NULL, only measures. */
static int32_t run(const kernels *use, const uint8_t *in, int from, uint8_t *out, int to, size_t count) {
    const size_t in_size = BLOCK_BYTES[from] / BLOCK, out_size = BLOCK_BYTES[to] / BLOCK;
    float tile[TILE];
    int32_t peak = 0;
    for (size_t done = 0, step; done < count; done += step) {
        uint8_t last_in[4 * BLOCK], last_out[4 * BLOCK];
        const uint8_t *source = in + done * in_size;
        uint8_t *target = out ? out + done / BLOCK * BLOCK_BYTES[to] : NULL;
        const size_t left = count - done;
        const int partial = left < BLOCK;
        step = partial ? BLOCK : left < TILE ? left - left % BLOCK : TILE;
        if (partial) source = memcpy(memset(last_in, 0, sizeof last_in), source, left * in_size);
        int32_t size = use->widen[from](source, tile, step);
        if (size >= INFINITE) return INFINITE;
        if (size > peak) peak = size;
        if (!target) continue;
        use->narrow[to](tile, partial ? last_out : target, step);
        if (partial) memcpy(target, last_out, left * out_size);
    }
    return peak;
}

static int sizes_agree(size_t in, int from, size_t out, int to) {
    if (from < 0 || from >= Q8_0 || to < 0 || to >= FORMATS) return 0;
    size_t in_size = BLOCK_BYTES[from] / BLOCK, count = in / in_size;
    if (in % in_size || (to == Q8_0 && count % BLOCK)) return 0;
    return from == to ? out == 0 : out * BLOCK == count * BLOCK_BYTES[to];
}

static PyObject *convert(PyObject *module, PyObject *args) {
    Py_buffer in, out;
    int from, to, portable;
    PyObject *result = NULL;
    (void)module;
    if (!PyArg_ParseTuple(args, "y*iw*ip", &in, &from, &out, &to, &portable)) return NULL;
    if (sizes_agree((size_t)in.len, from, (size_t)out.len, to)) {
        int32_t peak;
        size_t count = (size_t)in.len / (BLOCK_BYTES[from] / BLOCK);
        Py_BEGIN_ALLOW_THREADS
        peak = run(portable ? &PORTABLE : best, in.buf, from, from == to ? NULL : out.buf, to, count);
        Py_END_ALLOW_THREADS
        result = PyFloat_FromDouble(float_of((uint32_t)peak));
    } else {
        PyErr_SetString(PyExc_ValueError, "the buffers' sizes do not suit their formats");
    }
    PyBuffer_Release(&in);
    PyBuffer_Release(&out);
    return result;
}

static PyMethodDef METHODS[] = {{"convert", convert, METH_VARARGS, "See _native.pyi."}, {NULL, NULL, 0, NULL}};
static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, METHODS, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&MODULE);
    const int avx2 = has_avx2();
    if (avx2) best = &FAST;
    if (module && PyModule_AddObjectRef(module, "AVX2", avx2 ? Py_True : Py_False) < 0) Py_CLEAR(module);
    return module;
}
