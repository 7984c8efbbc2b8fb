// Moves vectors between memory, where they are float32 or bf16, and registers, where they are float32.
#pragma once

#include "simd.h"

#ifdef __AVX512F__
#include <immintrin.h>
#endif

namespace {

typedef uint16_t Bfloat16;

// The first `count` elements, or all LANES if there are more. The other lanes are 0.
template <class Vector, class T>
inline Vector load_up_to(const T* from, int64_t count) {
  if (count >= LANES) return load<Vector>(from);
  Vector value = {};
  memcpy(&value, from, count * sizeof(T));
  return value;
}

template <class Vector, class T>
inline void store_up_to(T* to, Vector value, int64_t count) {
  if (count >= LANES) {
    memcpy(to, &value, sizeof value);
    return;
  }
  const Vector copy = value;  // so that `value` needs no address on the fast path
  memcpy(to, &copy, count * sizeof(T));
}

inline Floats read(const float* from, int64_t count = LANES) { return load_up_to<Floats>(from, count); }

inline Floats read(const Bfloat16* from, int64_t count = LANES) {
  const Halves halves = load_up_to<Halves>(from, count);
#ifdef __AVX512F__  // GCC would widen each half of the vector apart
  return (Floats)((Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves) << 16);
#else
  return (Floats)(__builtin_convertvector(halves, Words) << 16);
#endif
}

inline void write(float* to, Floats value, int64_t count = LANES) { store_up_to(to, value, count); }

inline void write(Bfloat16* to, Floats value, int64_t count = LANES) {
#ifdef __AVX512BF16__
  store_up_to(to, (Halves)_mm512_cvtneps_pbh((__m512)value), count);
#else
  const Words bits = (Words)value;
  const Words nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_up_to(to, __builtin_convertvector(nearest_even, Halves), count);
#endif
}

inline float sum_of_lanes(Floats vector) {
  typedef float Four __attribute__((vector_size(16)));
  Four parts[LANES / 4];
  memcpy(parts, &vector, sizeof vector);
  for (int i = 1; i < LANES / 4; ++i) parts[0] += parts[i];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// Lanes i, i + 1, … of one vector, in turn with those of the next.
#define ZIP_4(i) i, i + LANES, i + 1, i + 1 + LANES
#define ZIP_8(i) ZIP_4(i), ZIP_4(i + 2)
#define ZIP_16(i) ZIP_8(i), ZIP_8(i + 4)
#define ZIP_OF(lanes, i) ZIP_##lanes(i)
#define ZIP(lanes, i) ZIP_OF(lanes, i)

// Interleaves half of a's lanes with the same half of b's.
template <int kFirst>
inline Floats zip(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, ZIP(LANES, kFirst));
#else
  return __builtin_shuffle(a, b, Ints{ZIP(LANES, kFirst)});
#endif
}

__attribute__((always_inline)) inline void transpose(Floats (&square)[LANES]) {
#pragma GCC unroll 4
  for (int round = 1; round < LANES; round *= 2) {
    Floats zipped[LANES];
#pragma GCC unroll 8
    for (int i = 0; i < LANES / 2; ++i) {
      zipped[2 * i] = zip<0>(square[i], square[i + LANES / 2]);
      zipped[2 * i + 1] = zip<LANES / 2>(square[i], square[i + LANES / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < LANES; ++i) square[i] = zipped[i];
  }
}

// Adds the products of two vectors of words. A word is a float32, or two bf16 values.
template <class T>
inline Floats add_products(Floats sum, Floats a, Floats b) {
  if constexpr (sizeof(T) == sizeof(float)) return sum + a * b;
#ifdef __AVX512BF16__
  return (Floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b);
#else  // the same instruction spelled out, so that tests can check this layout on any CPU
  const Words x = (Words)a, y = (Words)b;
  return sum + (Floats)(x & 0xffff0000u) * (Floats)(y & 0xffff0000u) + (Floats)(x << 16) * (Floats)(y << 16);
#endif
}

template <class T>
constexpr int64_t kPerWord = sizeof(Word) / sizeof(T);

}  // namespace
