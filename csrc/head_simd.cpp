// The forward GEMM and its epilogue. setup.py compiles this file once per instruction set, with
//   BUILD  the name of the exported table
//   LANES  floats in a vector
//   PAIRS  (optional) multiply bf16 inputs two at a time, with vdpbf16ps
// Tokens lie across the lanes, so a row's statistics need no horizontal sums.
//
// Use no standard templates here: the linker would share one copy between instruction sets.
#include "backward_simd.h"
#include "gemm_simd.h"
#include "head.h"
#include "simd.h"

namespace {

constexpr float kAbsent = -1e30f;  // finite, so that e * d is 0 and not NaN

int64_t words_per_row(const Problem& p) { return paired(p.dtype) ? (p.width + 1) / 2 : p.width; }

// Writes one row of a matrix as words, `step` apart.
inline void to_words(const Problem& p, const void* matrix, int64_t row, uint32_t* out, int64_t step) {
  const int64_t width = p.width;
  if (p.dtype == kFloat32) {
    const Word* from = static_cast<const Word*>(matrix) + row * width;
    for (int64_t k = 0; k < width; ++k) out[k * step] = from[k];
    return;
  }
  const uint16_t* from = static_cast<const uint16_t*>(matrix) + row * width;
  if (paired(p.dtype)) {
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

inline void store(const Problem& p, int64_t at, Floats e) {
  if (p.dtype == kFloat32) return write(static_cast<float*>(p.workspace) + at, e);
  write(static_cast<Bfloat16*>(p.workspace) + at, e);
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

// A block of weight rows as words, in whole strips. Where its rows are words already, it is read in place.
const Word* weight_block(const Problem& p, int64_t col, int64_t cols, uint32_t* scratch) {
  const int64_t words = words_per_row(p);
  const bool has_pairs = paired(p.dtype) && p.width % 2 == 0 && reinterpret_cast<uintptr_t>(p.weight) % 4 == 0;
  if ((p.dtype == kFloat32 || has_pairs) && cols == kBlockCols) return static_cast<const Word*>(p.weight) + col * words;
  for (int64_t j = 0; j < cols; ++j) to_words(p, p.weight, col + j, scratch + j * words, 1);
  memset(scratch + cols * words, 0, (kBlockCols - cols) * words * 4);
  return scratch;
}

void run(const Problem& p, const Job& job, const uint32_t* packed, uint32_t* scratch) {
  const int64_t words = words_per_row(p), row_end = least(job.row_end, p.rows);
  for (int64_t row = job.row_begin; row < job.row_end; ++row) {
    job.partial[row] = kAbsent;
    job.partial[p.pitch + row] = job.partial[2 * p.pitch + row] = 0;
  }
  for (int64_t col = job.col_begin; col < job.col_end; col += kBlockCols) {
    const int64_t cols = least(kBlockCols, job.col_end - col);
    const Word* block = weight_block(p, col, cols, scratch);
    for (int64_t row = job.row_begin; row < row_end; row += kPanel) {
      const Words* panel = reinterpret_cast<const Words*>(packed + row * words);
      Tile products[kBlockCols];
      multiply_block(paired(p.dtype), panel, {block, words, 1}, cols, words, products);
      for (int i = 0; i < kVectors; ++i) epilogue(p, products, i, row + i * LANES, col, cols, job.partial);
    }
  }
}

}  // namespace

extern "C" const Build BUILD = {words_per_row, pack,       run,             values_per_word,
                                pack_hidden,   pack_block, weight_gradient, hidden_gradient};
