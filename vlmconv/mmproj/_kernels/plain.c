/* F32, F16, BF16 and Q8_0, to and from a tile of floats. */
#include <math.h>

#include "floats.h"

#ifdef HAVE_AVX2
#include <immintrin.h>
#elif IS_ARM
#include <arm_neon.h>
#endif

/* Adding the float just below one half, then truncating, rounds ties away from zero. */
#define NEARLY_HALF 0.49999997f

INLINE void raise_peak_body(int level, int format, const void *in, size_t count, uint32_t *peak) {
    const uint8_t *bytes = in;
    int32_t largest = 0;
    if (format == F32) {
        for (size_t i = 0; i < count; i++) {
            int32_t size = (int32_t)(load32(bytes + 4 * i) & MAGNITUDE);
            largest = size > largest ? size : largest;
        }
    } else {
        int16_t half = 0;
        for (size_t i = 0; i < count; i++) {
            int16_t size = (int16_t)(load16(bytes + 2 * i) & 0x7fff);
            half = size > half ? size : half;
        }
        largest = format == F16 ? (int32_t)bits_of(from_half((uint32_t)half)) : (int32_t)half << 16;
    }
    if ((uint32_t)largest > *peak) *peak = (uint32_t)largest;
}

FOR_EACH_LEVEL(raise_peak, (int format, const void *in, size_t count, uint32_t *peak), (format, in, count, peak))

/* The factor that maps a block onto -127..127; zero where the step has no finite inverse. */
INLINE float inverse_of(float step) {
    float inverse = step > 0 ? 1 / step : 0;
    return bits_of(inverse) < INFINITE ? inverse : 0;
}

/* ---- Portable C ---- */

INLINE void widen_any(int format, const uint8_t *in, float *tile, size_t count) {
    if (format == F32) {
        memcpy(tile, in, 4 * count);
    } else if (format == F16) {
        for (size_t i = 0; i < count; i++) tile[i] = from_half(load16(in + 2 * i));
    } else if (format == BF16) {
        for (size_t i = 0; i < count; i++) tile[i] = float_of(load16(in + 2 * i) << 16);
    } else {
        for (; count; count -= RUN, tile += RUN, in += 2 + RUN) {
            const float step = from_half(load16(in));
            int8_t codes[RUN];
            memcpy(codes, in + 2, RUN);
            for (int i = 0; i < RUN; i++) tile[i] = step * codes[i];
        }
    }
}

INLINE void narrow_any(int format, const float *tile, uint8_t *out, size_t count) {
    if (format == F32) {
        memcpy(out, tile, 4 * count);
    } else if (format == F16) {
        for (size_t i = 0; i < count; i++) store16(out + 2 * i, to_half(tile[i]));
    } else if (format == BF16) {
        for (size_t i = 0; i < count; i++) {
            uint32_t bits = bits_of(tile[i]);
            store16(out + 2 * i, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
        }
    } else {
        for (; count; count -= RUN, tile += RUN, out += 2 + RUN) {
            uint32_t peak = 0;
            raise_peak_body(PORTABLE, F32, tile, RUN, &peak);
            const float step = float_of(peak) / 127, inverse = inverse_of(step);
            int8_t codes[RUN];
            for (int i = 0; i < RUN; i++) {
                float scaled = tile[i] * inverse;
                codes[i] = (int8_t)(int32_t)(scaled + copysignf(NEARLY_HALF, scaled));
            }
            store16(out, to_half(step));
            memcpy(out + 2, codes, RUN);
        }
    }
}

/* ---- AVX2 and F16C, where a compiler does not find the instructions itself ---- */

#ifdef HAVE_AVX2
AVX2 void widen_avx2(int format, const uint8_t *in, float *tile, size_t count) {
    if (format == F16) {
        for (size_t i = 0; i < count; i += 8)
            _mm256_storeu_ps(tile + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(in + 2 * i))));
    } else if (format == Q8_0) {
        for (; count; count -= RUN, tile += RUN, in += 2 + RUN) {
            const __m256 step = _mm256_cvtph_ps(_mm_set1_epi16((short)load16(in)));
            for (int i = 0; i < RUN; i += 8) {
                __m256i codes = _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)(in + 2 + i)));
                _mm256_storeu_ps(tile + i, _mm256_mul_ps(step, _mm256_cvtepi32_ps(codes)));
            }
        }
    } else {
        widen_any(format, in, tile, count);
    }
}

AVX2 void narrow_q8_0_avx2(const float *tile, uint8_t *out, size_t count) {
    const __m256 sign = _mm256_set1_ps(-0.0f), half = _mm256_set1_ps(NEARLY_HALF);
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7); /* Packing interleaves the two lanes. */
    for (; count; count -= RUN, tile += RUN, out += 2 + RUN) {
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

AVX2 void narrow_avx2(int format, const float *tile, uint8_t *out, size_t count) {
    if (format == F16) {
        for (size_t i = 0; i < count; i += 8)
            _mm_storeu_si128((__m128i *)(out + 2 * i), _mm256_cvtps_ph(_mm256_loadu_ps(tile + i), _MM_FROUND_TO_NEAREST_INT));
    } else if (format == Q8_0) {
        narrow_q8_0_avx2(tile, out, count);
    } else {
        narrow_any(format, tile, out, count);
    }
}
#endif

void widen(int level, int format, const uint8_t *in, float *tile, size_t count) {
#ifdef HAVE_AVX2
    if (level != PORTABLE) {
        widen_avx2(format, in, tile, count);
        return;
    }
#elif IS_ARM
    if (format == F16) {
        for (size_t i = 0; i < count; i += 4) vst1q_f32(tile + i, vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(in + 2 * i))));
        return;
    }
#endif
    widen_any(format, in, tile, count);
}

void narrow(int level, int format, const float *tile, uint8_t *out, size_t count) {
#ifdef HAVE_AVX2
    if (level != PORTABLE) {
        narrow_avx2(format, tile, out, count);
        return;
    }
#elif IS_ARM
    if (format == F16) {
        for (size_t i = 0; i < count; i += 4) vst1_u8(out + 2 * i, vreinterpret_u8_f16(vcvt_f16_f32(vld1q_f32(tile + i))));
        return;
    }
#endif
    narrow_any(format, tile, out, count);
}
