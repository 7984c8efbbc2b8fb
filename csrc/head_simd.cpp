// The GEMM and its epilogue. setup.py compiles this file once per instruction set, with
//   BUILD  the name of the exported table
//   LANES  floats in a vector
//   PAIRS  (optional) multiply bf16 inputs two at a time, with vdpbf16ps
// Tokens lie across the lanes, so a row's statistics need no horizontal sums.
//
// Use no standard templates here: the linker would share one copy between instruction sets.
#include "head.h"
#include "simd.h"

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

namespace {

constexpr int kStrip = 6;                      // weight rows in registers
constexpr int kVectors = LANES == 16 ? 4 : 2;  // 24 of 32 registers accumulate, or 12 of 16
constexpr int kPanel = kVectors * LANES;       // tokens in registers
constexpr int64_t kDepth = 4096 / kPanel;      // words summed at a time: 16 KiB of the panel, which fits L1
constexpr float kAbsent = -1e30f;              // finite, so that e * d is 0 and not NaN

using Tile = Floats[kVectors];

inline bool paired([[maybe_unused]] const Problem& p) {
#ifdef PAIRS
  return p.dtype == kBfloat16;
#else
  return false;
#endif
}

int64_t words_per_row(const Problem& p) { return paired(p) ? (p.width + 1) / 2 : p.width; }

inline uint32_t widen_float16(uint16_t half) {
  const uint32_t sign = uint32_t(half & 0x8000) << 16, rest = uint32_t(half & 0x7fff) << 13;
  const float rebased = load<float>(&rest) * 0x1p112f;
  return sign | ((half & 0x7c00) == 0x7c00 ? rest | 0x7f800000 : load<uint32_t>(&rebased));
}

// Writes one row of a matrix as words, `step` apart.
inline void to_words(const Problem& p, const void* matrix, int64_t row, uint32_t* out, int64_t step) {
  const int64_t width = p.width;
  if (p.dtype == kFloat32) {
    const Word* from = static_cast<const Word*>(matrix) + row * width;
    for (int64_t k = 0; k < width; ++k) out[k * step] = from[k];
    return;
  }
  const uint16_t* from = static_cast<const uint16_t*>(matrix) + row * width;
  if (paired(p)) {
    for (int64_t k = 0; k < width / 2; ++k) out[k * step] = load<uint32_t>(from + 2 * k);
    if (width % 2) out[width / 2 * step] = from[width - 1];
  } else if (p.dtype == kBfloat16) {
    for (int64_t k = 0; k < width; ++k) out[k * step] = uint32_t(from[k]) << 16;
  } else {
    for (int64_t k = 0; k < width; ++k) out[k * step] = widen_float16(from[k]);
  }
}

// packed is [pitch / kPanel, words, kPanel].
void pack(const Problem& p, int64_t row_begin, uint32_t* packed) {
  const int64_t words = words_per_row(p), row_end = least(row_begin + kRowAlign, p.rows);
  if (row_end < row_begin + kRowAlign) memset(packed + row_begin * words, 0, kRowAlign * words * 4);
  for (int64_t row = row_begin; row < row_end; ++row)
    to_words(p, p.hidden, row, packed + row / kPanel * kPanel * words + row % kPanel, kPanel);
}

template <bool kPaired>
inline Floats multiply_add(Floats sum, Words a, Words b) {
  if constexpr (!kPaired) return sum + (Floats)a * (Floats)b;
#ifdef __AVX512BF16__
  return (Floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b);
#else  // the same instruction spelled out, so that tests can check this layout on any CPU
  return sum + (Floats)(a & 0xffff0000u) * (Floats)(b & 0xffff0000u) + (Floats)(a << 16) * (Floats)(b << 16);
#endif
}

// Adds `depth` words of a panel times kStrip weight rows into out.
template <bool kPaired>
__attribute__((noinline)) void multiply_strip(const Words* panel, const Word* strip, int64_t stride, int64_t depth,
                                              Tile* out) {
  Floats sum[kStrip][kVectors] = {};
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 6
    for (int j = 0; j < kStrip; ++j) {
      const Words broadcast = Words{} + strip[j * stride + k];
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i)
        sum[j][i] = multiply_add<kPaired>(sum[j][i], panel[k * kVectors + i], broadcast);
    }
  }
#pragma GCC unroll 6
  for (int j = 0; j < kStrip; ++j)
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) out[j][i] += sum[j][i];
}

inline void store(const Problem& p, int64_t at, Floats e) {
  if (p.dtype == kFloat32) {
    memcpy(static_cast<float*>(p.workspace) + at, &e, sizeof e);
    return;
  }
  const Words bits = (Words)e;
  const Halves nearest_even = __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Halves);
  memcpy(static_cast<uint16_t*>(p.workspace) + at, &nearest_even, sizeof nearest_even);
}

// Turns `cols` columns of one vector of tokens into exponentials and statistics.
inline void epilogue(const Problem p, const Tile* products, int vector, int64_t row, int64_t col, int64_t cols,
                     float* partial) {
  const Floats inv_temperature = load<Floats>(p.inv_temperature + row), ref = load<Floats>(p.ref + row);
  const Ints label = load<Ints>(p.labels + row);
  Floats top = load<Floats>(partial + row), total = {}, moment = {};
  for (int64_t j = 0; j < cols; ++j) {
    Floats u = (products[j][vector] + (p.bias ? p.bias[col + j] : 0.f)) * p.logit_scale;
    if (p.softcap) u = p.softcap - 2 * p.softcap / (exponential(u * (2 / p.softcap)) + 1.f);
    Floats d = u * inv_temperature - ref;
    d = (label == int32_t(col + j)) | (d < kAbsent) ? Floats{} + kAbsent : d;
    const Floats e = exponential(d);
    top = d > top ? d : top;
    total += e;
    moment += e * d;
    if (p.workspace) store(p, (col + j) * p.workspace_pitch + row, e);
  }
  total += load<Floats>(partial + p.pitch + row);
  moment += load<Floats>(partial + 2 * p.pitch + row);
  memcpy(partial + row, &top, sizeof top);
  memcpy(partial + p.pitch + row, &total, sizeof total);
  memcpy(partial + 2 * p.pitch + row, &moment, sizeof moment);
}

// A block of weight rows as words, in whole strips. Float32 is read in place.
const Word* weight_block(const Problem& p, int64_t col, int64_t cols, uint32_t* scratch) {
  const int64_t words = words_per_row(p);
  if (p.dtype == kFloat32 && cols == kBlockCols) return static_cast<const Word*>(p.weight) + col * words;
  for (int64_t j = 0; j < cols; ++j) to_words(p, p.weight, col + j, scratch + j * words, 1);
  memset(scratch + cols * words, 0, (kBlockCols - cols) * words * 4);
  return scratch;
}

void run(const Problem& p, const Job& job, const uint32_t* packed, uint32_t* scratch) {
  const int64_t words = words_per_row(p), row_end = least(job.row_end, p.rows);
  const auto multiply = paired(p) ? multiply_strip<true> : multiply_strip<false>;
  for (int64_t row = job.row_begin; row < job.row_end; ++row) {
    job.partial[row] = kAbsent;
    job.partial[p.pitch + row] = job.partial[2 * p.pitch + row] = 0;
  }
  for (int64_t col = job.col_begin; col < job.col_end; col += kBlockCols) {
    const int64_t cols = least(kBlockCols, job.col_end - col);
    const Word* block = weight_block(p, col, cols, scratch);
    for (int64_t row = job.row_begin; row < row_end; row += kPanel) {
      const Words* panel = reinterpret_cast<const Words*>(packed + row * words);
      Tile products[kBlockCols] = {};
      for (int64_t k = 0; k < words; k += kDepth)
        for (int64_t j = 0; j < cols; j += kStrip)
          multiply(panel + k * kVectors, block + j * words + k, words, least(kDepth, words - k), products + j);
      for (int i = 0; i < kVectors; ++i) epilogue(p, products, i, row + i * LANES, col, cols, job.partial);
    }
  }
}

}  // namespace

extern "C" const Build BUILD = {words_per_row, pack, run};
