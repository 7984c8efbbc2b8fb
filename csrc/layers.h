// A transformer's layers on a CPU, for the trainer's engine and learner.
// arl_kernels/backends/cpu_layers.py mirrors the structs. Untyped pointers have the element type of the `Kernels`
// that take them: float32 or bf16. Arithmetic is float32, and no result depends on the number of threads.
#pragma once

#include <cstdint>

constexpr int64_t kMostLanes = 16;
constexpr int64_t kMostPanel = 2 * kMostLanes;  // a multiple of every build's panel

// [lines, depth], with strides in elements. One of the two is 1.
struct Matrix {
  const void* data;
  int64_t lines, line_stride, depth_stride;
};

// out = left times the transpose of right.
struct Product {
  Matrix left, right;
  void* out;  // [left.lines, right.lines]
  int64_t depth;  // even, if either matrix is bf16 with a depth_stride of 1
  int64_t out_is_float32;
  int64_t adds;  // to what out holds
};

// Part of a product. One matrix is copied into panels, whose lines lie across the lanes. The other's entries are
// broadcast, so it can be read where it is.
struct Block {
  Matrix broadcast, packed;
  void* out;
  int64_t out_pitch, depth;
  bool out_is_float32, adds;
  bool transposed;  // out's rows are the packed lines, and not the broadcast ones
};

// Each token attends to its path: the slots, in a KV cache, of the tokens up to itself.
struct Attention {
  const void* query;      // [tokens, heads, dim]
  const void* keys;       // [slots, kv_heads, dim]
  const void* values;     // [slots, kv_heads, value_dim]
  void* out;              // [tokens, heads, value_dim]
  const int32_t* slots;   // the paths, which may overlap
  const int32_t* bounds;  // [tokens, 2] where each path starts and ends in slots
  int64_t tokens, heads, kv_heads, dim, value_dim;
  int64_t pitch;          // the longest path, rounded up to kMostLanes
  float scale;
};

constexpr int64_t kBandRows = 64;  // of one job of the kernels below

// RMSNorm. With `grad`, out is the gradient of the states.
struct Norm {
  const void* states;  // [rows, width]
  const void* weight;  // [width]
  const void* grad;    // [rows, width], or null
  void* out;           // [rows, width]
  float* grad_weight;  // [bands, width], zeroed; each band adds its share
  int64_t rows, width;
  float epsilon;
};

// SwiGLU: out = silu(gate) * up. With `grad`, also the gradients of both. All are [rows, width].
struct Gate {
  const void *gate, *up, *grad;
  void *out, *grad_gate, *grad_up;  // grad_up may be grad
  int64_t rows, width;
};

// Rotary position embeddings, which turn entry i of a head together with entry i + dim / 2.
struct Rotation {
  const void* states;    // [rows, heads, dim]
  const void *cos, *sin;  // [rows, dim], whose halves are equal
  void* out;
  int64_t rows, heads, dim;
  float direction;  // 1, or -1 for the gradient
};

// layers_simd.cpp, compiled for one instruction set and one element type.
struct Kernels {
  int64_t element_bytes;
  void (*pack)(const Matrix&, int64_t depth, uint32_t* panels);
  void (*multiply)(const Block&, const uint32_t* panels, uint32_t* spare_panel);
  void (*attend)(const Attention&, int64_t token, int64_t kv_head, float* scores);
  void (*norm)(const Norm&, int64_t row_begin, int64_t row_end);
  void (*gate)(const Gate&, int64_t row_begin, int64_t row_end);
  void (*rotate)(const Rotation&, int64_t row_begin, int64_t row_end);
};
