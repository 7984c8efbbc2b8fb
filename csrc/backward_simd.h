// The backward pass: the row pass, and both GEMMs with float32 sums. The hidden width lies across the lanes.
#pragma once

#include "gemm_simd.h"
#include "head.h"
#include "simd.h"

namespace {

static_assert(kBlockCols % LANES == 0 && kBlockCols % kStrip == 0 && kPanelAlign % kPanel == 0);

// On a CPU whose torch lacks fast bf16, the scaled hidden states come in float32.
inline bool paired(const Backward& p) { return paired(p.dtype) && paired(p.hidden_dtype); }

int64_t values_per_word(const Backward& p) { return paired(p) ? 2 : 1; }

// Polynomials for log(1 + r) / r, highest term first. The first is that of Cephes's logf.
constexpr float kFineLog[] = {7.0376836292e-2f, -1.1514610310e-1f, 1.1676998740e-1f, -1.2420140846e-1f,
                              1.4249322787e-1f, -1.6668057665e-1f, 2.0000714765e-1f, -2.4999993993e-1f,
                              3.3333331174e-1f, -0.5f,             1.f};
// Good to 1e-4, far below the rounding of bf16.
constexpr float kCoarseLog[] = {-0.228817f, 0.359514f, -0.502501f, 0.999272f};

// For a normal x above 0, and finite at 0. The power of 2 is split off, which leaves 1 + r from 0.707 to 1.414.
template <int kCount>
inline Floats logarithm(Floats x, const float (&terms)[kCount]) {
  constexpr int32_t kRootHalf = 0x3f3504f3;
  const Ints shifted = (Ints)x - kRootHalf;
  const Floats r = (Floats)((shifted & 0x7fffff) + kRootHalf) - 1.f;
  Floats series = Floats{} + terms[0];
#pragma GCC unroll 10
  for (int i = 1; i < kCount; ++i) series = series * r + terms[i];
  return series * r + __builtin_convertvector(shifted >> 23, Floats) * 0.693147181f;
}

// Writes rows [begin, end) of a matrix, which lie along a GEMM's sum, as panels [width / kPanel, depth, kPanel].
inline void pack_panels(const void* matrix, Dtype dtype, bool pairs, int64_t width, int64_t begin, int64_t end,
                        int64_t depth, uint32_t* panels) {
  const int64_t each = pairs ? 2 : 1;
  for (int64_t row = begin; row < end; row += each) {
    for (int64_t at = 0; at < width; at += kPanel) {
      uint32_t* __restrict out = panels + at * depth + row / each * kPanel;
      const int64_t count = least(kPanel, width - at);
      const uint16_t* halves = static_cast<const uint16_t*>(matrix) + row * width + at;
      if (pairs && row + 1 < end) {
        for (int64_t i = 0; i < count; ++i) out[i] = halves[i] | uint32_t(halves[width + i]) << 16;
      } else if (pairs) {
        for (int64_t i = 0; i < count; ++i) out[i] = halves[i];
      } else if (dtype == kFloat32) {
        const Word* words = static_cast<const Word*>(matrix) + row * width + at;
        for (int64_t i = 0; i < count; ++i) out[i] = words[i];
      } else if (dtype == kBfloat16) {
        for (int64_t i = 0; i < count; ++i) out[i] = uint32_t(halves[i]) << 16;
      } else {
        for (int64_t i = 0; i < count; ++i) out[i] = widen_float16(halves[i]);
      }
    }
  }
}

void pack_hidden(const Backward& p, const Slab& slab, int64_t row) {
  pack_panels(p.scaled_hidden, p.hidden_dtype, paired(p), p.width, row, least(row + kRowAlign, p.rows),
              p.pitch / values_per_word(p), slab.hidden);
}

// G for one column and a vector of tokens.
template <class Cell>
inline Floats logit_gradients(const Backward& p, int64_t col, int64_t row) {
  const int64_t at = col * p.workspace_pitch + row;
  const Floats e = read(static_cast<const Cell*>(p.workspace) + at);
  if (!p.constant) return e;
  const Floats log = sizeof(Cell) == sizeof(float) ? logarithm(e, kFineLog) : logarithm(e, kCoarseLog);
  Floats grad = e * (load<Floats>(p.constant + row) + load<Floats>(p.slope + row) * log);
  if (p.inv_cap) {
    const Floats tanh = (log + load<Floats>(p.ref + row)) * load<Floats>(p.inv_cap + row);
    const Floats cap_slope = 1.f - tanh * tanh;
    grad *= cap_slope < 0.f ? Floats{} : cap_slope;
  }
  return load<Ints>(p.labels + row) == int32_t(col) ? load<Floats>(p.label_grad + row) : grad;
}

// Lays out a block of the slab's columns in both of G's forms. With kPaired, two columns share each word of by_token.
template <class Cell, bool kPaired>
void pack_gradients(const Backward p, const Slab slab, int64_t begin, int64_t end) {
  constexpr int kColsAhead = 4;
  constexpr int kEach = kPaired ? 2 : 1;
  const int64_t stride = p.pitch / kEach + kSkew;
  Ints lanes;
  for (int i = 0; i < LANES; ++i) lanes[i] = i;
  for (int64_t j = begin; j < end; j += kEach) {
    Floats bias_sums[kEach] = {};
    for (int64_t row = 0; row < p.rows; row += LANES) {
      Words word = {};
#pragma GCC unroll 2
      for (int half = 0; half < kEach; ++half) {
        if (j + half == end) break;
        const int64_t col = slab.col + j + half;
        __builtin_prefetch(static_cast<const Cell*>(p.workspace) + (col + kColsAhead) * p.workspace_pitch + row);
        const Floats grad = lanes < int32_t(p.rows - row) ? logit_gradients<Cell>(p, col, row) : Floats{};
        if (p.grad_bias) bias_sums[half] += grad * load<Floats>(p.scale + row);
        uint32_t* cells = slab.by_column + (j + half) * stride + row / kEach;
        if constexpr (kPaired) {
          Bfloat16 rounded[LANES];
          write(rounded, grad);
          memcpy(cells, rounded, sizeof rounded);
          word |= (Words)read(rounded) >> 16 * (1 - half);
        } else {
          memcpy(cells, &grad, sizeof grad);
          word = (Words)grad;
        }
      }
      const int64_t line = row / kBlockCols * (kSlabCols / kEach) + j / kEach;
      memcpy(slab.by_token + line * kBlockCols + row % kBlockCols, &word, sizeof word);
    }
    if (!p.grad_bias) continue;
    for (int half = 0; half < kEach && j + half < end; ++half)
      p.grad_bias[slab.col + j + half] += sum_of_lanes(bias_sums[half]);
  }
}

void pack_block(const Backward& p, const Slab& slab, int64_t col) {
  const int64_t end = least(col + kBlockCols, slab.cols);
  if (paired(p))
    pack_gradients<Bfloat16, true>(p, slab, col, end);
  else if (p.dtype == kFloat32)
    pack_gradients<float, false>(p, slab, col, end);
  else
    pack_gradients<Bfloat16, false>(p, slab, col, end);
  if (!p.grad_hidden) return;
  const int64_t row_bytes = p.width * bytes_of(p.dtype);
  const char* weight = static_cast<const char*>(p.weight) + slab.col * row_bytes;
  pack_panels(weight, p.dtype, paired(p), p.width, col, end, kSlabCols / values_per_word(p), slab.weight);
}

// Writes a tile's values, up to `count`, to a row of a result.
template <class T>
inline void store_tile(const Tile& tile, T* out, bool adds, int64_t count) {
#pragma GCC unroll 4
  for (int i = 0; i < kVectors; ++i) {
    const int64_t left = count - i * LANES;
    if (left > 0) write(out + i * LANES, adds ? tile[i] + read(out + i * LANES, left) : tile[i], left);
  }
}

// Multiplies a block of G's rows by each panel from `begin` to `end`, into the rows that result_row(j) gives.
template <class Row>
inline void multiply_into(const Backward& p, Strided left, int64_t rows, const uint32_t* panels, int64_t panel_depth,
                          int64_t values, int64_t begin, int64_t end, bool adds, Row result_row) {
  const int64_t each = values_per_word(p);
  for (int64_t at = begin; at < end; at += kPanel) {
    const Words* panel = reinterpret_cast<const Words*>(panels + at * panel_depth);
    Tile products[kBlockCols];
    multiply_block(paired(p), panel, left, rows, (values + each - 1) / each, products);
    for (int64_t j = 0; j < rows; ++j) store_tile(products[j], result_row(j) + at, adds, end - at);
  }
}

template <class T>
void weight_gradient_in(const Backward p, const Slab slab, int64_t col, int64_t begin, int64_t end) {
  const int64_t depth = p.pitch / values_per_word(p);
  const Strided left{slab.by_column + col * (depth + kSkew), depth + kSkew, 1};
  const auto result_row = [&](int64_t j) {
    const int64_t row = slab.col + col + j;
    if (row < p.split) return static_cast<T*>(p.grad_weight) + row * p.width;
    return static_cast<T*>(p.grad_weight_rest) + (row - p.split) * p.width;
  };
  const int64_t cols = least(kBlockCols, slab.cols - col);
  multiply_into(p, left, cols, slab.hidden, depth, p.rows, begin, end, p.adds, result_row);
}

void weight_gradient(const Backward& p, const Slab& slab, int64_t col, int64_t begin, int64_t end) {
  const auto run = p.grad_weight_dtype == kFloat32 ? weight_gradient_in<float> : weight_gradient_in<Bfloat16>;
  run(p, slab, col, begin, end);
}

void hidden_gradient(const Backward& p, const Slab& slab, int64_t row, int64_t begin, int64_t end) {
  const int64_t depth = kSlabCols / values_per_word(p);
  const Strided left{slab.by_token + row * depth, 1, kBlockCols};
  const auto result_row = [first = p.grad_hidden + row * p.width, step = p.width](int64_t j) {
    return first + j * step;
  };
  const bool adds = slab.col > 0;
  multiply_into(p, left, least(kBlockCols, p.rows - row), slab.weight, depth, slab.cols, begin, end, adds, result_row);
}

}  // namespace
