// Turns a slice of float32 products, written by a library GEMM, into exponentials and row statistics.
// It is the Triton kernel's epilogue as a pass of its own, for cards where the library's GEMM is the faster one.
#pragma once

#include <cstdint>

// Mirrored by _Slice in arl_kernels/backends/gpu/library_gemm.py.
struct Slice {
  const float* products;         // [rows, products_pitch]; the pitch is a multiple of 4
  const float* bias;             // [columns], or null
  const int32_t* labels;         // [rows]
  const float* ref;              // [rows]
  const float* inv_temperature;  // [rows]
  void* workspace;               // [rows, workspace_pitch], from this slice's first column; or null
  float* partial;                // [3, rows]: max d, sum of e, sum of e * d, without the label's column
  int64_t rows, columns, first_column, products_pitch, workspace_pitch;
  float logit_scale;
  float softcap;  // 0 for none
  bool workspace_is_bf16;
};

constexpr int kMaxThreads = 256;
constexpr float kAbsent = -1e30f;  // finite, so that e * d is 0 and not NaN

struct alignas(16) Floats4 {
  float at[4];
};
struct alignas(8) Halves4 {
  uint16_t at[4];
};

__device__ inline uint16_t to_bf16(float value) {
  const uint32_t bits = __float_as_uint(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// One block for each row, of a power of two threads. The sums follow a fixed tree, so they repeat bit for bit.
__global__ void row_pass(const Slice s) {
  const int64_t row = blockIdx.x, label = s.labels[row] - s.first_column;
  const float ref = s.ref[row], inv_temperature = s.inv_temperature[row];
  float top = kAbsent, total = 0, moment = 0;
  for (int64_t first = 4 * threadIdx.x; first < s.columns; first += 4 * blockDim.x) {
    Floats4 values = *reinterpret_cast<const Floats4*>(s.products + row * s.products_pitch + first);
    Halves4 halves;
    for (int i = 0; i < 4; ++i) {
      float d = kAbsent;
      if (first + i < s.columns && first + i != label) {
        float u = (values.at[i] + (s.bias ? s.bias[first + i] : 0.f)) * s.logit_scale;
        if (s.softcap) u = s.softcap * tanhf(u / s.softcap);
        d = u * inv_temperature - ref;
        if (d < kAbsent) d = kAbsent;
      }
      const float e = expf(d);
      top = fmaxf(top, d);
      total += e;
      moment += e * d;
      values.at[i] = e;
      halves.at[i] = to_bf16(e);
    }
    const int64_t quad = (row * s.workspace_pitch + first) / 4;
    if (s.workspace && s.workspace_is_bf16) static_cast<Halves4*>(s.workspace)[quad] = halves;
    if (s.workspace && !s.workspace_is_bf16) static_cast<Floats4*>(s.workspace)[quad] = values;
  }

  __shared__ float tops[kMaxThreads], totals[kMaxThreads], moments[kMaxThreads];
  const unsigned thread = threadIdx.x;
  for (unsigned half = blockDim.x / 2; half > 0; half /= 2) {
    if (thread >= half && thread < 2 * half) tops[thread] = top, totals[thread] = total, moments[thread] = moment;
    __syncthreads();
    if (thread < half) {
      top = fmaxf(top, tops[thread + half]);
      total += totals[thread + half];
      moment += moments[thread + half];
    }
  }
  if (thread == 0) s.partial[row] = top, s.partial[s.rows + row] = total, s.partial[2 * s.rows + row] = moment;
}
