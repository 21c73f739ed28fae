/* simd_model.h: the instructions of AVX-512 and AVX-VNNI that lib/simd.h uses, as plain loops.
 *
 * It goes before cpu.c, whose code for those sets then runs, slowly, on any CPU with AVX2. Each loop is the
 * instruction's definition, so this tests our use of it, and says nothing of a compiler or of speed. */
#include <immintrin.h>

#include "lib/floats.h"

#define SIMD_MODEL
#define SIMD_QUICK_BUILD
#define MODEL static __attribute__((noinline, unused))
#define EACH(n) for (int i = 0; i < (n); i++)

#ifdef MODEL_AVX_VNNI
#define __AVXVNNI__ 1

MODEL __m256i model_dpbusd(__m256i sum, __m256i w, __m256i x) {
    __v8si lanes = (__v8si)sum;
    EACH(32) lanes[i / 4] += ((__v32qu)w)[i] * (int8_t)((__v32qi)x)[i];
    return (__m256i)lanes;
}
#define _mm256_dpbusd_avx_epi32 model_dpbusd

#else
#define KEEP_IN_REGISTER(v) (void)(v)
#define __AVX512BW__ 1
#define __AVX512DQ__ 1
#define __AVX512VL__ 1
#define __AVX512VNNI__ 1

typedef union {  // a register, under each of its views
    __m512 floats;
    __m512i ints;
    __m256i halves[2];
    __m128i quarters[4];
    float f32[16];
    int64_t i64[8];
    int32_t i32[16];
    uint16_t u16[32];
    int8_t i8[64];
    uint8_t u8[64];
} Zmm;

// Makes the instruction `name`, whose result is Zmm.view, by a statement for each i below n.
#define INSTRUCTION(name, view, n, statement)                          \
    MODEL Zmm model_##name(const Zmm *a, const Zmm *b, const Zmm *c) { \
        (void)b;                                                       \
        (void)c;                                                       \
        Zmm out;                                                       \
        EACH(n) out.view[i] = (statement);                             \
        return out;                                                    \
    }

static inline float model_flush(float x) { return fabsf(x) < 0x1p-126f ? 0 * x : x; }

// The BF16 instructions take a subnormal for zero, and give none.
static inline float model_add_product(float sum, uint16_t a, uint16_t b) {
    return model_flush(fmaf(model_flush(from_bf16(a)), model_flush(from_bf16(b)), model_flush(sum)));
}

static inline float model_pair(const Zmm *sum, const Zmm *a, const Zmm *b, int i) {
    const float with_second = model_add_product(sum->f32[i], a->u16[2 * i + 1], b->u16[2 * i + 1]);
    return model_add_product(with_second, a->u16[2 * i], b->u16[2 * i]);
}

static inline int model_bytes(const Zmm *a, const Zmm *b, int first, int n) {
    int sum = 0;
    EACH(n) sum += a->u8[first + i] * b->i8[first + i];
    return sum;
}

static inline int model_saturate(int x) { return x > INT16_MAX ? INT16_MAX : x < INT16_MIN ? INT16_MIN : x; }

INSTRUCTION(fmadd, f32, 16, fmaf(a->f32[i], b->f32[i], c->f32[i]))
INSTRUCTION(max, f32, 16, a->f32[i] > b->f32[i] ? a->f32[i] : b->f32[i])
INSTRUCTION(permute_floats, f32, 16, (b->i32[i] & 16 ? c : a)->f32[b->i32[i] & 15])
INSTRUCTION(permute_bytes, u8, 64, (b->u8[i] & 64 ? c : a)->u8[b->u8[i] & 63])
INSTRUCTION(permute_eights, i64, 8, b->i64[a->i64[i] & 7])
INSTRUCTION(shuffle, u8, 64, b->i8[i] < 0 ? 0 : a->u8[i / 16 * 16 + b->u8[i] % 16])
INSTRUCTION(unpack_low, u8, 64, (i % 2 ? b : a)->u8[i / 16 * 16 + i % 16 / 2])
INSTRUCTION(unpack_high, u8, 64, (i % 2 ? b : a)->u8[i / 16 * 16 + i % 16 / 2 + 8])
INSTRUCTION(from_f16, f32, 16, _cvtsh_ss(a->u16[i]))
INSTRUCTION(to_f16, u16, 16, _cvtss_sh(a->f32[i], 0))
INSTRUCTION(to_bf16, u16, 32, to_bf16(model_flush((i < 16 ? b : a)->f32[i % 16])))
INSTRUCTION(from_u16, i32, 16, a->u16[i])
INSTRUCTION(from_i8, i32, 16, a->i8[i])
INSTRUCTION(from_u8, i32, 16, a->u8[i])
INSTRUCTION(maddubs, u16, 32, model_saturate(model_bytes(a, b, 2 * i, 2)))
INSTRUCTION(dpbusd, i32, 16, a->i32[i] + model_bytes(b, c, 4 * i, 4))
INSTRUCTION(dpbf16, f32, 16, model_pair(a, b, c, i))

// Each intrinsic becomes one of those. Some compilers have a few of them as macros.
#define Z(v) (&(Zmm){.ints = (__m512i)(v)})
#define Y(v) (&(Zmm){.halves = {v}})
#define X(v) (&(Zmm){.quarters = {v}})
#undef _mm512_cvtps_ph
#undef _mm512_slli_epi32
#undef _mm512_extracti64x4_epi64

#define _mm512_loadu_si512(from) (*(const __m512i_u *)(from))
#define _mm512_set1_epi16(x) ((__m512i)((__v32hi){0} + (short)(x)))
#define _mm512_slli_epi32(a, n) ((__m512i)((__v16su)(a) << (n)))
#define _mm512_castsi512_si256(a) (Z(a)->halves[0])
#define _mm512_extracti64x4_epi64(a, half) (Z(a)->halves[half])
#define _mm512_fmadd_ps(a, b, c) model_fmadd(Z(a), Z(b), Z(c)).floats
#define _mm512_max_ps(a, b) model_max(Z(a), Z(b), NULL).floats
#define _mm512_permutex2var_ps(a, b, c) model_permute_floats(Z(a), Z(b), Z(c)).floats
#define _mm512_permutex2var_epi8(a, b, c) model_permute_bytes(Z(a), Z(b), Z(c)).ints
#define _mm512_permutexvar_epi64(a, b) model_permute_eights(Z(a), Z(b), NULL).ints
#define _mm512_shuffle_epi8(a, b) model_shuffle(Z(a), Z(b), NULL).ints
#define _mm512_unpacklo_epi8(a, b) model_unpack_low(Z(a), Z(b), NULL).ints
#define _mm512_unpackhi_epi8(a, b) model_unpack_high(Z(a), Z(b), NULL).ints
#define _mm512_cvtph_ps(a) model_from_f16(Y(a), NULL, NULL).floats
#define _mm512_cvtps_ph(a, rounding) model_to_f16(Z(a), NULL, NULL).halves[0]
#define _mm512_cvtne2ps_pbh(a, b) model_to_bf16(Z(a), Z(b), NULL).ints
#define _mm512_cvtepu16_epi32(a) model_from_u16(Y(a), NULL, NULL).ints
#define _mm512_cvtepi8_epi32(a) model_from_i8(X(a), NULL, NULL).ints
#define _mm512_cvtepu8_epi32(a) model_from_u8(X(a), NULL, NULL).ints
#define _mm512_maddubs_epi16(a, b) model_maddubs(Z(a), Z(b), NULL).ints
#define _mm512_dpbf16_ps(a, b, c) model_dpbf16(Z(a), Z(b), Z(c)).floats
#define VPDPBUSD(sum, w, x) ((sum) = (Ints)model_dpbusd(Z(sum), Z(w), Z(x)).ints)
#endif
