/* simd.h: a vector of floats, and the few things that the kernels do with one.
 *
 * With SIMD (single instruction, multiple data), one instruction works on all the lanes of a vector. The
 * compiler's vector types give + - * / and comparisons on any machine. What they lack is here, once for each
 * instruction set, so that a kernel is written only once. Plain C comes first, and says what each helper
 * means. Two sets may round differently, but within one a helper always gives the same bits.
 *
 *   1. Types
 *   2. Plain C
 *   3. AVX-512
 *   4. AVX2
 *   5. NEON
 *   6. What only some sets have
 *   7. Built on those: the ends of rows, sums of lanes, exp */
#ifndef PONDER_SIMD_H
#define PONDER_SIMD_H

#include "lib/floats.h"

// ---- 1. Types ---------------------------------------------------------------
// LANES is the number of floats in a vector, and REGISTERS the number of vectors that a core holds.

#if defined(SIMD_PLAIN)  // -DSIMD_PLAIN asks for it on any machine
enum { LANES = 4, REGISTERS = 16 };
#elif defined(__AVX512BW__) && defined(__AVX512VL__) && defined(__AVX512DQ__)
#define SIMD_AVX512
enum { LANES = 16, REGISTERS = 32 };
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define SIMD_AVX2
enum { LANES = 8, REGISTERS = 16 };
#elif defined(__aarch64__)
#define SIMD_NEON
enum { LANES = 4, REGISTERS = 32 };
#else
#define SIMD_PLAIN
enum { LANES = 4, REGISTERS = 16 };
#endif

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));  // or, in each lane, a quad of four bytes

// A kernel is inlined and unrolled, and so compiled anew for each constant that it is called with. Its small
// arrays of vectors then become registers. A build that is not for speed is spared the time.
#define DO_NOT_UNROLL _Pragma("GCC unroll 1")
#if !defined(__OPTIMIZE__) || defined(SIMD_QUICK_BUILD)
#define INLINE static inline
#define UNROLL
#elif defined(__clang__)
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#endif

#define LOG2(power_of_two) __builtin_ctz(power_of_two)

enum { EVEN_LANES = 0, ODD_LANES = 1 };

// x in every lane. Subtracting zero keeps the sign of -0, where adding it would not.
INLINE Vec splat(float x) { return x - (Vec){0}; }
INLINE Ints splat_int(int32_t x) { return (Ints){0} + x; }

// A whole vector, at any address.
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
INLINE Vec load(const void *from) { return *(const Unaligned *)from; }
INLINE Ints load_ints(const void *from) { return (Ints)load(from); }
INLINE void store(void *to, Vec v) { *(Unaligned *)to = v; }

#if defined(SIMD_PLAIN)
// ---- 2. Plain C -------------------------------------------------------------

#define SIMD_NAME "plain"
#define KEEP_IN_REGISTER(v) (void)(v)  // or the compiler may load v again for each use
enum { QUAD_OFFSET = 0 };              // dot_quads wants this added to each byte of w

// The other sets have a fused multiply-add (FMA), which rounds only once.
INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }

// The larger in each lane. It is NaN where a is. Where only b is NaN, it may be either.
INLINE Vec larger(Vec a, Vec b) {
    for (int i = 0; i < LANES; i++) a[i] = b[i] > a[i] ? b[i] : a[i];
    return a;
}

// The EVEN_LANES or the ODD_LANES: a's, then b's.
INLINE Vec every_other(Vec a, Vec b, int odd) { return (Vec){a[odd], a[2 + odd], b[odd], b[2 + odd]}; }

INLINE Vec load_f16(const void *from) {
    Vec v;
    for (int i = 0; i < LANES; i++) v[i] = float_at(from, F16, i);
    return v;
}

INLINE void store_f16(uint16_t *to, Vec v) {
    for (int i = 0; i < LANES; i++) to[i] = to_f16(v[i]);
}

INLINE Vec load_bf16(const void *from) {
    uint16_t h[LANES];
    memcpy(h, from, sizeof h);
    return (Vec){from_bf16(h[0]), from_bf16(h[1]), from_bf16(h[2]), from_bf16(h[3])};
}

// LANES bytes, one in each lane.
INLINE Ints load_bytes(const void *from, bool is_signed) {
    Ints v;
    for (int i = 0; i < LANES; i++) v[i] = is_signed ? ((const int8_t *)from)[i] : ((const uint8_t *)from)[i];
    return v;
}

// One of the four vectors that 4 LANES values widen to, deinterleaved. Parts 0 and 1 are the even and the odd
// values of the first half, and parts 2 and 3 those of the second. The compiler shares the work among them.
//
// These instruction sets cannot convert FP8. But its fields can be moved into an F16, which they do convert,
// subnormals included. The biases differ by 8, so each value is too small by 256, which is FP8_GAIN squared.
INLINE Vec load_fp8(const void *from, int part) {
    const int half = part / 2;
    const int odd = part % 2;
    Vec v;
    for (int i = 0; i < LANES; i++) v[i] = float_at(from, FP8, (half * LANES + i) * 2 + odd) / 256;
    return v;
}

// Adds to each lane the dot product of its four bytes of w with its four of x. No byte of x is -128.
INLINE Ints dot_quads(Ints sum, Ints w, Ints x) {
    for (int i = 0; i < LANES; i++)
        for (int shift = 0; shift < 32; shift += 8)
            sum[i] += (int8_t)(w[i] >> shift) * (int8_t)(x[i] >> shift);
    return sum;
}

// Each byte of `codes`, which is below 16, becomes that byte of the table. The table fills its vector by
// repeating every 16 bytes.
INLINE Ints look_up(Ints table, Ints codes) {
    uint8_t from[16], bytes[16];
    memcpy(from, &table, 16);
    memcpy(bytes, &codes, 16);
    for (int i = 0; i < 16; i++) bytes[i] = from[bytes[i]];
    memcpy(&codes, bytes, 16);
    return codes;
}

#elif defined(SIMD_AVX512)
// ---- 3. AVX-512 -------------------------------------------------------------

#include <immintrin.h>
#ifndef SIMD_MODEL  // tests/simd_model.h runs this code on a CPU without such registers
#define KEEP_IN_REGISTER(v) __asm__ volatile("" : "+v"(v))
#define VPDPBUSD(sum, w, x) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x))
#endif

INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vec larger(Vec a, Vec b) { return _mm512_max_ps(b, a); }  // with a NaN, it gives its second operand

INLINE Vec every_other(Vec a, Vec b, int odd) {
    const Ints even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return _mm512_permutex2var_ps(a, (__m512i)(even + odd), b);
}

INLINE Vec load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE void store_f16(uint16_t *to, Vec v) { _mm256_storeu_si256((void *)to, _mm512_cvtps_ph(v, 0)); }

INLINE Vec load_bf16(const void *from) {  // a BF16 is the top half of a float
    const __m512i low_halves = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
    return (Vec)_mm512_slli_epi32(low_halves, 16);
}

INLINE Ints load_bytes(const void *from, bool is_signed) {
    const __m128i bytes = _mm_loadu_si128(from);
    return (Ints)(is_signed ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
}

INLINE Vec load_fp8(const void *from, int part) {
    // Of each two bytes, multiply one by 128 and the other by 0, and add. That gives s s eeee mmm 0000000.
    const __m512i factors = _mm512_set1_epi16(part % 2 ? INT16_MIN : 128);
    const __m512i shifted = _mm512_maddubs_epi16(factors, _mm512_loadu_si512(from));

    // Without the second copy of the sign, it is an F16.
    const __m512i f16 = shifted & _mm512_set1_epi16(~0x4000);
    return _mm512_cvtph_ps(part / 2 ? _mm512_extracti64x4_epi64(f16, 1) : _mm512_castsi512_si256(f16));
}

INLINE Ints look_up(Ints table, Ints codes) {
    return (Ints)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
}

#ifdef __AVX512VNNI__  // the vector neural network instructions, of which one does all of dot_quads
enum { QUAD_OFFSET = 128 };  // it takes w as unsigned

INLINE Ints dot_quads(Ints sum, Ints w, Ints x) {
    VPDPBUSD(sum, w, x);  // GCC 12 wraps the intrinsic in two moves
    return sum;
}
#else
enum { QUAD_OFFSET = 0 };

INLINE Ints dot_quads(Ints sum, Ints w, Ints x) {  // as for AVX2
    const __mmask64 negative = _mm512_movepi8_mask((__m512i)w);
    const __m512i signed_x = _mm512_mask_sub_epi8((__m512i)x, negative, (__m512i){0}, (__m512i)x);
    const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)w), signed_x);
    return sum + (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
}

#define SIMD_SHORT_SUMS
INLINE Ints dot_small(Ints sum, Ints w, Ints x) {
    return (Ints)_mm512_add_epi16((__m512i)sum, _mm512_maddubs_epi16((__m512i)w, (__m512i)x));
}
INLINE Ints finish_small(Ints sum) { return (Ints)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1)); }
#endif

#if defined(SIMD_PAIRS)  // it changes results by more than their last bits, so it must be asked for
#define SIMD_NAME "AVX512-BF16"

INLINE Vec round_pairs(Vec a, Vec b) { return (Vec)_mm512_cvtne2ps_pbh(b, a); }
INLINE Vec dot_pairs(Vec sum, Vec w, Vec x) { return _mm512_dpbf16_ps(sum, (__m512bh)w, (__m512bh)x); }

// The BF16 for each FP8 code without its sign. From code 8 on, the fields move and the bias grows by 120.
// Below that are the subnormals, which BF16 has the range to hold as normal numbers.
#define SUBNORMAL_FP8(c) ((c) >= 4 ? 0x3b80 + 32 * (c) : (c) >= 2 ? 0x3b00 + 64 * (c) : 0x3b00 * (c))
#define FP8_AS_BF16(c) ((c) >= 8 ? 0x3c00 + 16 * (c) : SUBNORMAL_FP8(c))
#define LOW_BYTE(c) (FP8_AS_BF16(c) & 255)
#define HIGH_BYTE(c) (FP8_AS_BF16(c) >> 8)
#define LIST_4(f, c) f(c), f((c) + 1), f((c) + 2), f((c) + 3)
#define LIST_16(f, c) LIST_4(f, c), LIST_4(f, (c) + 4), LIST_4(f, (c) + 8), LIST_4(f, (c) + 12)
#define LIST_64(f, c) LIST_16(f, c), LIST_16(f, (c) + 16), LIST_16(f, (c) + 32), LIST_16(f, (c) + 48)

// The lowest seven bits of each byte choose one of the table's 128.
INLINE __m512i look_up_128(const uint8_t *table, __m512i codes) {
    return _mm512_permutex2var_epi8(_mm512_loadu_si512(table), codes, _mm512_loadu_si512(table + 64));
}

INLINE Vec load_fp8_pairs(const void *from, int part) {
    static const uint8_t low_bytes[128] = {LIST_64(LOW_BYTE, 0), LIST_64(LOW_BYTE, 64)};
    static const uint8_t high_bytes[128] = {LIST_64(HIGH_BYTE, 0), LIST_64(HIGH_BYTE, 64)};

    // The last step takes half of each 16 bytes. So deal the codes out by eights, to end up in order.
    const __m512i order = {0, 4, 1, 5, 2, 6, 3, 7};
    const __m512i codes = _mm512_permutexvar_epi64(order, _mm512_loadu_si512(from));

    // Look up both bytes of each BF16, give it the code's sign, and put the two side by side.
    const __m512i low = look_up_128(low_bytes, codes);
    const __m512i high = look_up_128(high_bytes, codes) | (codes & _mm512_set1_epi16((short)0x8080));
    return (Vec)(part ? _mm512_unpackhi_epi8(low, high) : _mm512_unpacklo_epi8(low, high));
}
#elif defined(__AVX512VNNI__)
#define SIMD_NAME "AVX512-VNNI"
#else
#define SIMD_NAME "AVX512"
#endif

#elif defined(SIMD_AVX2)
// ---- 4. AVX2 ----------------------------------------------------------------

#include <immintrin.h>
#define KEEP_IN_REGISTER(v) __asm__ volatile("" : "+x"(v))

INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vec larger(Vec a, Vec b) { return _mm256_max_ps(b, a); }  // with a NaN, it gives its second operand

INLINE Vec every_other(Vec a, Vec b, int odd) {
    // The shuffle works in each half of the vector, and gives a a b b a a b b. So swap the middle two pairs.
    Vec mixed = odd ? _mm256_shuffle_ps(a, b, 0xdd) : _mm256_shuffle_ps(a, b, 0x88);
    return (Vec)_mm256_permute4x64_pd((__m256d)mixed, 0xd8);
}

INLINE Vec load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE void store_f16(uint16_t *to, Vec v) { _mm_storeu_si128((void *)to, _mm256_cvtps_ph(v, 0)); }

// Reads eight pairs of bytes, and puts each in a lane. The four bytes of `places` say what goes to the four
// bytes of a lane: 0 for the pair's first byte, 1 for its second, and 0x80 for a zero.
INLINE __m256i spread_pairs(const void *from, int places) {
    const Ints choices = (Ints){0, 2, 4, 6, 8, 10, 12, 14} * 0x01010101 + places;
    const __m256i in_both_halves = _mm256_broadcastsi128_si256(_mm_loadu_si128(from));
    return _mm256_shuffle_epi8(in_both_halves, (__m256i)choices);
}

INLINE Vec load_bf16(const void *from) { return (Vec)spread_pairs(from, 0x01008080); }

INLINE Ints load_bytes(const void *from, bool is_signed) {
    const __m128i bytes = _mm_loadl_epi64(from);
    return (Ints)(is_signed ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
}

#if defined(SIMD_FOR_AMD) || defined(__tune_znver1__) || defined(__tune_znver2__) || defined(__tune_znver3__)
// AMD's cores widen F16 slowly but, unlike Intel's, multiply subnormals fast. So the fields go straight to a
// float32, whose bias is larger by 120.
#define FP8_GAIN 0x1p60f

INLINE Vec load_fp8(const void *from, int part) {
    // Each half of a lane gets one value, as s s s s s eeee mmm 0000. The odd one is in the top half.
    const __m256i spread = spread_pairs((const char *)from + part / 2 * 16, 0x01800080);
    const __m256i both = _mm256_srai_epi16(spread, 4);

    // Bring the one that is wanted to the top, and keep only its first sign and its fields.
    const Ints wanted = (Ints)(part % 2 ? both : _mm256_slli_epi32(both, 16));
    return (Vec)(wanted & (int)0x87f00000);
}
#else
INLINE Vec load_fp8(const void *from, int part) {  // as for AVX-512
    const __m256i factors = _mm256_set1_epi16(part % 2 ? INT16_MIN : 128);
    const __m256i shifted = _mm256_maddubs_epi16(factors, _mm256_loadu_si256(from));
    const __m256i f16 = shifted & _mm256_set1_epi16(~0x4000);
    return _mm256_cvtph_ps(part / 2 ? _mm256_extracti128_si256(f16, 1) : _mm256_castsi256_si128(f16));
}
#endif

#ifdef __AVXVNNI__  // AVX-512's instruction, for vectors half as long
enum { QUAD_OFFSET = 128 };

INLINE Ints dot_quads(Ints sum, Ints w, Ints x) {
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)w, (__m256i)x);
}
#else
enum { QUAD_OFFSET = 0 };

// The instruction that multiplies bytes takes one operand as unsigned, and its sums of two saturate at 16
// bits. An offset on w would overflow those, so w's signs move to x instead.
INLINE Ints dot_quads(Ints sum, Ints w, Ints x) {
    const __m256i signed_x = _mm256_sign_epi8((__m256i)x, (__m256i)w);
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)w), signed_x);
    return sum + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));  // adds each lane's two pairs
}

// Bytes that are small and not negative need neither the signs' move nor, for a while, more than 16 bits.
#define SIMD_SHORT_SUMS
INLINE Ints dot_small(Ints sum, Ints w, Ints x) {
    return (Ints)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)w, (__m256i)x));
}
INLINE Ints finish_small(Ints sum) { return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }
#endif

INLINE Ints look_up(Ints table, Ints codes) {
    return (Ints)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
}

#if defined(__AVXVNNI__)
#define SIMD_NAME "AVX-VNNI"
#elif defined(FP8_GAIN)
#define SIMD_NAME "AVX2-AMD"
#else
#define SIMD_NAME "AVX2"
#endif

#elif defined(SIMD_NEON)
// ---- 5. NEON ----------------------------------------------------------------

#include <arm_neon.h>
#define KEEP_IN_REGISTER(v) __asm__ volatile("" : "+w"(v))
enum { QUAD_OFFSET = 0 };

INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
INLINE Vec larger(Vec a, Vec b) { return vmaxq_f32(a, b); }
INLINE Vec every_other(Vec a, Vec b, int odd) { return odd ? vuzp2q_f32(a, b) : vuzp1q_f32(a, b); }

// Weights are loaded as bytes, which may lie at any address.
INLINE Vec load_f16(const void *from) { return vcvt_f32_f16((float16x4_t)vld1_u8(from)); }
INLINE void store_f16(uint16_t *to, Vec v) { vst1_u16(to, (uint16x4_t)vcvt_f16_f32(v)); }
INLINE Vec load_bf16(const void *from) { return (Vec)vshll_n_u16((uint16x4_t)vld1_u8(from), 16); }

INLINE Ints load_bytes(const void *from, bool is_signed) {
    uint32_t four;
    memcpy(&four, from, 4);
    if (is_signed) return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(four))));
    return (Ints)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four))));
}

INLINE Vec load_fp8(const void *from, int part) {
    // The load deinterleaves. The shift gives s s eeee mmm 0000000, which without its second sign is an F16.
    const int16x8_t shifted = vshll_n_s8(vld2_s8(from).val[part % 2], 7);
    const float16x8_t f16 = (float16x8_t)(shifted & ~0x4000);
    return part / 2 ? vcvt_high_f32_f16(f16) : vcvt_f32_f16(vget_low_f16(f16));
}

INLINE Ints dot_quads(Ints sum, Ints w, Ints x) {
#ifdef __ARM_FEATURE_DOTPROD
    return vdotq_s32(sum, (int8x16_t)w, (int8x16_t)x);
#else
    // Multiply into 16 bits, and add neighbours twice.
    const int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)w), vget_low_s8((int8x16_t)x));
    const int16x8_t high = vmull_high_s8((int8x16_t)w, (int8x16_t)x);
    return vpadalq_s16(sum, vpaddq_s16(low, high));
#endif
}

INLINE Ints look_up(Ints table, Ints codes) { return (Ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes); }

#if defined(__ARM_FEATURE_MATMUL_INT8)
#define SIMD_NAME "NEON-I8MM"
#define SIMD_OCTETS

// One instruction multiplies two rows by two tokens, over an octet of eight columns. That is twice the work
// of dot_quads. It keeps its four sums as (tokens, rows). So the two vectors that hold two tokens' sums swap
// halves first, and swap them back at the end.
INLINE void swap_halves(Ints *a, Ints *b) {
    const Ints lows = (Ints)vzip1q_s64((int64x2_t)*a, (int64x2_t)*b);
    *b = (Ints)vzip2q_s64((int64x2_t)*a, (int64x2_t)*b);
    *a = lows;
}

// Between those swaps, this is dot_quads of w[0] and w[1]: with two quads of x into a, and two of y into b.
INLINE void dot_octets(Ints *a, Ints *b, const Ints w[2], const int32_t *x, const int32_t *y) {
    const int8x16_t tokens = (int8x16_t)vcombine_s32(vld1_s32(x), vld1_s32(y));
    *a = vmmlaq_s32(*a, tokens, (int8x16_t)vzip1q_s32(w[0], w[1]));
    *b = vmmlaq_s32(*b, tokens, (int8x16_t)vzip2q_s32(w[0], w[1]));
}
#elif defined(__ARM_FEATURE_DOTPROD)
#define SIMD_NAME "NEON-DOT"
#else
#define SIMD_NAME "NEON"
#endif
#endif

// ---- 6. What only some sets have --------------------------------------------

// With SIMD_PAIRS, a lane may hold a pair of BF16 in place of a float, and one instruction multiplies both.
// These say what its helpers mean. The other sets have no use for them.
#ifdef SIMD_PAIRS
enum { HAS_PAIRS = true };
#else
enum { HAS_PAIRS = false };

// a's values, then b's, each as the nearest BF16.
INLINE Vec round_pairs(Vec a, Vec b) {
    uint16_t pairs[2 * LANES];
    for (int i = 0; i < 2 * LANES; i++) pairs[i] = to_bf16(i < LANES ? a[i] : b[i - LANES]);
    return load(pairs);
}

// Adds to each lane the products of its pairs: the second, and then the first.
INLINE Vec dot_pairs(Vec sum, Vec w, Vec x) {
    sum = multiply_add((Vec)((Ints)w & ~0xffff), (Vec)((Ints)x & ~0xffff), sum);
    return multiply_add((Vec)((Ints)w << 16), (Vec)((Ints)x << 16), sum);
}

// One of the two vectors of pairs that 4 LANES values widen to, in order and at their true size.
INLINE Vec load_fp8_pairs(const void *from, int part) {
    uint16_t pairs[2 * LANES];
    for (int i = 0; i < 2 * LANES; i++) pairs[i] = to_bf16(float_at(from, FP8, part * 2 * LANES + i));
    return load(pairs);
}
#endif

// dot_small is dot_quads for bytes of w from 0 to 63, with no offset. Its sum is ready after finish_small.
//
// With SIMD_SHORT_SUMS a lane keeps two sums of 16 bits: that of each quad's first two bytes, and that of its
// last two. They may wrap around on the way, as long as they fit at the end. small_sum makes such a lane.
#ifdef SIMD_SHORT_SUMS
INLINE int32_t small_sum(int first, int last) { return (int32_t)((uint32_t)last << 16 | (uint16_t)first); }
#else
INLINE int32_t small_sum(int first, int last) { return first + last; }
INLINE Ints dot_small(Ints sum, Ints w, Ints x) { return dot_quads(sum, w, x); }
INLINE Ints finish_small(Ints sum) { return sum; }
#endif

// load_fp8's values are too small by the square of this.
#ifndef FP8_GAIN
#define FP8_GAIN 16.0f
#endif

// ---- 7. Built on those: the ends of rows, sums of lanes, exp ----------------
// The end of a row is padded, and goes through the same code as the rest. A scalar loop may give other bits.

// A load where only n values are left, which may be fewer than LANES, or none. The other lanes get `filler`.
INLINE Vec load_some(const float *from, int n, float filler) {
    if (__builtin_expect(n >= LANES, 1)) return load(from);

    Vec v = splat(filler);
    if (n > 0) memcpy(&v, from, n * sizeof(float));
    return v;
}

INLINE void store_some(float *to, int n, Vec v) {
    if (__builtin_expect(n >= LANES, 1)) {
        store(to, v);
    } else if (n > 0) {
        Vec copy = v;  // so that v itself can stay in a register
        memcpy(to, &copy, n * sizeof(float));
    }
}

// NaN stays NaN.
INLINE Vec clamp(Vec v, float low, float high) {
    const Vec raised = larger(v, splat(low));
    return -larger(-raised, splat(-high));  // the smaller of the two
}

// The sums of neighbouring lanes: a's, then b's.
INLINE Vec add_pairs(Vec a, Vec b) { return every_other(a, b, EVEN_LANES) + every_other(a, b, ODD_LANES); }

// Leaves the sums of n vectors' lanes in the first n floats of v. Each level adds neighbours, and so folds
// two vectors into one. Each sum is the same tree of additions, whatever n is.
INLINE void sum_each(Vec *v, int n) {
    UNROLL for (int level = 0; level < LOG2(LANES); level++) {
        const int left = ((n - 1) >> level) + 1;  // the vectors that this level starts with
        UNROLL for (int i = 0; i < REGISTERS; i += 2) {
            // An odd one out pairs with itself.
            if (i < left) v[i / 2] = add_pairs(v[i], v[i + 1 < left ? i + 1 : i]);
        }
    }
}

INLINE float sum_lanes(Vec v) {
    sum_each(&v, 1);
    return v[0];
}

INLINE float largest_lane(Vec v) {
    UNROLL for (int level = 0; level < LOG2(LANES); level++) {
        v = larger(every_other(v, v, EVEN_LANES), every_other(v, v, ODD_LANES));
    }
    return v[0];
}

// Floats near this one are 1 apart. So adding it to a small float rounds that to an integer, and leaves the
// integer in the sum's lowest bits.
#define ROUNDER 0x1.8p23f

// e^x = 2^n e^r, where n = round(x / ln 2) and |r| <= ln 2 / 2. NaN stays NaN. Below e^-64 the result is 0,
// which keeps subnormal numbers, slow on many cores, out of what follows; above e^88 it stays there.
INLINE Vec exponential(Vec x) {
    const Ints vanishes = x < -64;  // all ones in the lanes where it holds
    x = clamp(x, -64, 88);

    // Round to n. The lowest bits of `biased` hold n + 127, which is the exponent field of 2^n.
    const float rounder = ROUNDER + 127;
    const Vec biased = multiply_add(x, splat(1.44269504f), splat(rounder));
    const Vec n = biased - rounder;

    // r = x - n ln 2, with ln 2 in two parts. The first has so few digits that its product is exact.
    Vec r = multiply_add(n, splat(-0.693359375f), x);
    r = multiply_add(n, splat(2.12194440e-4f), r);

    // e^r is its Taylor series up to r^7, by Horner's rule.
    const float taylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    Vec series = splat(1 / 5040.f);
    UNROLL for (int i = 0; i < 7; i++) series = multiply_add(series, r, splat(taylor[i]));

    // Make 2^n from its bits, or 0 where the result vanishes.
    const Ints exponent = (Ints)biased & 0xff & ~vanishes;
    return series * (Vec)(exponent << 23);
}

INLINE Vec sigmoid(Vec x) { return 1 / (1 + exponential(-x)); }
INLINE Vec silu(Vec x) { return x / (1 + exponential(-x)); }

#endif
