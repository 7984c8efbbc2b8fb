// The GEMM's inner loops, which the forward and backward passes share. An operand is 32-bit words: a float32, or two
// bf16 values that are neighbours in the sum.
#pragma once

#include "elements.h"
#include "head.h"

namespace {

constexpr int kStrip = 6;                      // rows of the left operand in registers
constexpr int kVectors = LANES == 16 ? 4 : 2;  // 24 of 32 registers accumulate, or 12 of 16
constexpr int kPanel = kVectors * LANES;       // columns of the right operand in registers
constexpr int64_t kDepth = 128;                // words summed at a time, so that the panel's part stays in L1

using Tile = Floats[kVectors];

inline bool paired([[maybe_unused]] Dtype dtype) {
#ifdef PAIRS
  return dtype == kBfloat16;
#else
  return false;
#endif
}

inline int64_t bytes_of(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }

inline uint32_t widen_float16(uint16_t half) {
  const uint32_t sign = uint32_t(half & 0x8000) << 16, rest = uint32_t(half & 0x7fff) << 13;
  const float rebased = load<float>(&rest) * 0x1p112f;
  return sign | ((half & 0x7c00) == 0x7c00 ? rest | 0x7f800000 : load<uint32_t>(&rebased));
}

// The left operand, whose words are broadcast. Its strides are (any, 1), or (1, kBlockCols).
struct Strided {
  const Word* words;
  int64_t row_stride, depth_stride;
};

// Multiplies `depth` words of kStrip rows by a panel, into out.
template <class T, bool kRowMajor>
__attribute__((noinline)) void multiply_strip(const Words* panel, const Word* strip, int64_t stride, int64_t depth,
                                              bool adds, Tile* out) {
  Floats sum[kStrip][kVectors] = {};
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 6
    for (int j = 0; j < kStrip; ++j) {
      const Floats broadcast = (Floats)(Words{} + strip[kRowMajor ? j * stride + k : k * kBlockCols + j]);
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i)
        sum[j][i] = add_products<T>(sum[j][i], (Floats)panel[k * kVectors + i], broadcast);
    }
  }
  if (adds) {
#pragma GCC unroll 6
    for (int j = 0; j < kStrip; ++j)
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) sum[j][i] += out[j][i];
  }
#pragma GCC unroll 6
  for (int j = 0; j < kStrip; ++j)
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) out[j][i] = sum[j][i];
}

// Sets products [rows, kPanel] to the left operand times a panel [depth, kPanel]. It reads and writes whole strips.
inline void multiply_block(bool pairs, const Words* panel, Strided left, int64_t rows, int64_t depth, Tile* products) {
  const auto row_major = pairs ? multiply_strip<Bfloat16, true> : multiply_strip<float, true>;
  const auto depth_major = pairs ? multiply_strip<Bfloat16, false> : multiply_strip<float, false>;
  const auto multiply = left.depth_stride == 1 ? row_major : depth_major;
  for (int64_t k = 0; k < depth; k += kDepth) {
    for (int64_t j = 0; j < rows; j += kStrip) {
      const Word* strip = left.words + j * left.row_stride + k * left.depth_stride;
      multiply(panel + k * kVectors, strip, left.row_stride, least(kDepth, depth - k), k > 0, products + j);
    }
  }
}

}  // namespace
