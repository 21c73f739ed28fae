/* floats.h: the number formats that checkpoints use, one value at a time.
 *
 *   format   sign  exponent  mantissa   largest
 *   F32       1       8        23       3e38
 *   BF16      1       8         7       3e38    the top half of an F32
 *   F16       1       5        10       65504
 *   FP8       1       4         3       448     "e4m3fn": no infinities, and only 0x7f and 0xff are NaN */
#ifndef PONDER_FLOATS_H
#define PONDER_FLOATS_H

#include <math.h>
#include <stdint.h>
#include <string.h>

typedef enum { F32, F16, BF16, FP8, INT8 } Type;

static inline size_t type_size(Type type) { return type == F32 ? 4 : type == F16 || type == BF16 ? 2 : 1; }

static inline float float_from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, 4);
    return x;
}

static inline uint32_t float_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    return bits;
}

static inline float from_bf16(uint16_t h) { return float_from_bits((uint32_t)h << 16); }

static inline uint16_t to_bf16(float x) {
    uint32_t bits = float_bits(x);
    return (uint16_t)(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// The value of the exponent and mantissa fields of a format with `m` mantissa bits.
static inline float widen_fields(uint32_t fields, int m, int bias) {
    if (fields >> m == 0)
        return (float)fields * float_from_bits((uint32_t)(128 - bias - m) << 23);  // subnormal
    return float_from_bits((fields << (23 - m)) + ((uint32_t)(127 - bias) << 23));
}

// The reverse, for a magnitude within range: to the nearest, ties to even.
static inline uint32_t narrow_fields(float x, int m, int bias) {
    if (float_bits(x) >> 23 <= (uint32_t)(127 - bias))
        return (uint32_t)rintf(x * float_from_bits((uint32_t)(126 + bias + m) << 23));
    uint32_t bits = float_bits(x) - ((uint32_t)(127 - bias) << 23);
    return (bits + (1u << (22 - m)) - 1 + (bits >> (23 - m) & 1)) >> (23 - m);
}

static inline float from_f16(uint16_t h) {
    uint32_t fields = h & 0x7fff;
    float x = fields > 0x7c00 ? NAN : fields == 0x7c00 ? INFINITY : widen_fields(fields, 10, 15);
    return h >> 15 ? -x : x;
}

static inline float from_fp8(uint8_t b) {
    float x = (b & 0x7f) == 0x7f ? NAN : widen_fields(b & 0x7f, 3, 7);
    return b >> 7 ? -x : x;
}

// These two clamp to the largest finite value, so that one outlier does not become a row of NaN.
static inline uint16_t to_f16(float x) {
    uint32_t fields = x != x ? 0x7e00 : fabsf(x) > 65504 ? 0x7bff : narrow_fields(fabsf(x), 10, 15);
    return (uint16_t)(float_bits(x) >> 31 << 15 | fields);
}

static inline uint8_t to_fp8(float x) {
    uint32_t fields = x != x ? 0x7f : fabsf(x) > 448 ? 0x7e : narrow_fields(fabsf(x), 3, 7);
    return (uint8_t)(float_bits(x) >> 31 << 7 | fields);
}

// Element i of an array that need not be aligned, before any scale.
static inline float float_at(const void *array, Type type, size_t i) {
    const uint8_t *at = (const uint8_t *)array + i * type_size(type);
    if (type == FP8) return from_fp8(*at);
    if (type == INT8) return (int8_t)*at;
    uint16_t half[2] = {0, 0};
    memcpy(half, at, type == F32 ? 4 : 2);
    if (type == F32) return float_from_bits((uint32_t)half[1] << 16 | half[0]);
    return type == F16 ? from_f16(half[0]) : from_bf16(half[0]);
}

#endif
