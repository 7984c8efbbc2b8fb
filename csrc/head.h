// The fused head's forward pass on a CPU. docs/kernels.md has the maths.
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

// head_simd.cpp, compiled for one instruction set. Operands are 32-bit words: a float32, or two bf16 values.
struct Build {
  int64_t (*words_per_row)(const Problem&);
  void (*pack)(const Problem&, int64_t row_begin, uint32_t* packed);  // kRowAlign rows
  void (*run)(const Problem&, const Job&, const uint32_t* packed, uint32_t* scratch);
};
