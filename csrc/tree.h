// Flash attention over a forest of prefix trees, on a CPU. arl_kernels/attention/cpu_flash.py mirrors `Tree`.
// Untyped pointers have the element type of the `TreeKernels` that take them: float32 or bf16. Sums are float32.
//
// The query heads that share a key head are interleaved, as its rows: row r is token r / group, in head r % group.
#pragma once

#include <cstdint>

constexpr int64_t kBlock = 64;          // rows, and keys, of a tile
constexpr int64_t kPitchMultiple = 32;  // elements, so that a copied head is whole vectors in every build
constexpr int64_t kScratchBlocks = 6;   // of [kBlock, the larger pitch] words, for each thread

// [tokens, heads, dim], with strides in elements. A head is contiguous.
struct States {
  void* data;
  int64_t token_stride, head_stride, dim;
};

struct Tree {
  States query, key, value, out;
  States grad_out, grad_query, grad_key, grad_value;  // for the backward pass
  float* softmax;  // [kv_heads, row blocks, 2, kBlock] each row's highest score, and the inverse of its weights' sum
  // Token i sees j when j <= i < ends[j] and positions[i] < reach[j]. All three are padded to whole blocks.
  const int32_t *ends, *reach, *positions;
  const int32_t *block_ends, *block_reach;  // the highest in each block of keys
  int64_t tokens, kv_heads, group;
  float scale;
};

// One key head's keys or values, copied and padded with zeros. A word is a float32, or two bf16 values.
struct Copies {
  uint32_t* plain;   // [keys, pitch] elements
  uint32_t* paired;  // [keys, pitch], with neighbouring keys in one word. In float32 it is `plain`
};

// What the rows of one key head work on.
struct KeyHead {
  int64_t index, key_pitch, value_pitch;
  Copies keys, values;           // a pass leaves null those that it does not read
  float *grad_key, *grad_value;  // [keys, pitch] sums, to which one thread adds
};

// tree_simd.cpp, compiled for one instruction set and one element type.
struct TreeKernels {
  int64_t element_bytes;
  void (*copy_keys)(const Tree&, const KeyHead&, int64_t key_block, uint32_t* scratch);
  void (*forward)(const Tree&, const KeyHead&, int64_t row_block, uint32_t* scratch);
  void (*backward)(const Tree&, const KeyHead&, int64_t row_block, uint32_t* scratch);
  void (*store_key_gradients)(const Tree&, const KeyHead* shares, int64_t count, int64_t key_block);
};
