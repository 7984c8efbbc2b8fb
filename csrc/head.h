// The fused head on a CPU. docs/kernels.md has the maths.
#pragma once

#include <cstdint>

enum Dtype : int32_t { kFloat32, kBfloat16, kFloat16 };

// Mirrored by _Problem in arl_kernels/backends/cpu.py.
struct Problem {
  const void* hidden;            // [rows, width]
  const void* weight;            // [vocab, width]
  const float* bias;             // [vocab], or null
  const int32_t* labels;         // [pitch]; one outside [0, vocab) matches no column
  const float* ref;              // [pitch], the logit that each row's exponentials are relative to
  const float* inv_temperature;  // [pitch]
  void* workspace;               // [vocab, workspace_pitch], or null; float32 for float32 inputs, else bf16
  float* sums;                   // [3, pitch]: max d, sum of e, sum of e * d, without the label's column
  int64_t rows, width, vocab;
  int64_t pitch;                 // rows, rounded up to kRowAlign
  int64_t workspace_pitch;       // at least pitch
  float logit_scale;
  float softcap;                 // 0 for none
  Dtype dtype;
};

constexpr int64_t kRowAlign = 64;   // a multiple of every build's panel
constexpr int64_t kBlockCols = 96;  // weight rows that stay in cache while the tokens pass by

// A rectangle of the logits, whose statistics go to partial [3, pitch].
struct Job {
  int64_t row_begin, row_end, col_begin, col_end;
  float* partial;
};

// Mirrored by _Backward in arl_kernels/backends/cpu.py. G is the workspace, after the row pass if there is one.
struct Backward {
  const void* scaled_hidden;  // [rows, width], in hidden_dtype
  const void* weight;         // [vocab, width]
  const void* workspace;      // [vocab, workspace_pitch]
  const int32_t* labels;      // this and the next six are [pitch]
  const float* scale;
  const float* constant;  // null without a row pass. records.RowPass describes these five
  const float* slope;
  const float* label_grad;
  const float* ref;
  const float* inv_cap;  // null without a cap
  float* grad_hidden;    // [rows, width], or null; it is set to Gᵀ × weight
  void* grad_weight;     // [split, width], or null; it gets G × scaled_hidden
  void* grad_weight_rest;  // the rows from `split` on
  float* grad_bias;      // [vocab], or null; G × scale is added to it
  int64_t rows, width, vocab, pitch, workspace_pitch, split;
  Dtype dtype, hidden_dtype;
  Dtype grad_weight_dtype;  // float32, or without `adds` bf16
  bool adds;                // to grad_weight, which is otherwise overwritten
};

// The backward pass takes the vocabulary a slab at a time, and lays it out for both GEMMs while it is in cache.
constexpr int64_t kSlabCols = 8 * kBlockCols;
constexpr int64_t kPanelAlign = 64;  // a multiple of every build's panel, across the width

// Both GEMMs' operands, as words. With `each` values in a word, a slab is kSlabCols / each words deep.
struct Slab {
  int64_t col, cols;
  uint32_t* hidden;     // [panels, pitch / each, panel], for the whole call
  uint32_t* weight;     // [panels, kSlabCols / each, panel]
  uint32_t* by_column;  // G as [kSlabCols, pitch / each + kSkew]
  uint32_t* by_token;   // G as [blocks of tokens, kSlabCols / each, kBlockCols]
};
constexpr int64_t kSkew = 16;  // keeps a stride off a power of two, where a strip would fall in one cache set

// head_simd.cpp, compiled for one instruction set. Operands are 32-bit words: a float32, or two bf16 values.
struct Build {
  int64_t (*words_per_row)(const Problem&);
  void (*pack)(const Problem&, int64_t row_begin, uint32_t* packed);  // kRowAlign rows
  void (*run)(const Problem&, const Job&, const uint32_t* packed, uint32_t* scratch);
  // backward_simd.h. Each call takes kRowAlign rows, or a block of kBlockCols columns or tokens.
  int64_t (*values_per_word)(const Backward&);
  void (*pack_hidden)(const Backward&, const Slab&, int64_t row);
  void (*pack_block)(const Backward&, const Slab&, int64_t col);
  void (*weight_gradient)(const Backward&, const Slab&, int64_t col, int64_t begin, int64_t end);  // across the width
  void (*hidden_gradient)(const Backward&, const Slab&, int64_t row, int64_t begin, int64_t end);
};
