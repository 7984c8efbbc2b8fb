// The kernels of layers.h that take each row by itself, for one instruction set. Each passes over memory once.
#pragma once

#include "elements.h"
#include "layers.h"

namespace {

template <class T>
inline const T* row_of(const void* matrix, int64_t row, int64_t width) {
  return static_cast<const T*>(matrix) + row * width;
}

template <class T>
inline T* row_of(void* matrix, int64_t row, int64_t width) {
  return static_cast<T*>(matrix) + row * width;
}

template <class T>
inline float inverse_rms(const T* states, int64_t width, float epsilon) {
  Floats squares = {};
  for (int64_t k = 0; k < width; k += LANES) {
    const Floats state = read(states + k, width - k);
    squares += state * state;
  }
  return 1 / __builtin_sqrtf(sum_of_lanes(squares) / width + epsilon);
}

template <class T>
inline void norm_gradients(const Norm p, int64_t row, float scale) {
  const T *states = row_of<T>(p.states, row, p.width), *grad = row_of<T>(p.grad, row, p.width);
  const T* weight = static_cast<const T*>(p.weight);
  float* grad_weight = p.grad_weight + row / kBandRows * p.width;
  Floats along = {};
  for (int64_t k = 0; k < p.width; k += LANES) {
    const int64_t left = p.width - k;
    const Floats product = read(grad + k, left) * (read(states + k, left) * scale);
    along += product * read(weight + k, left);
    write(grad_weight + k, read(grad_weight + k, left) + product, left);
  }
  // Normalising removes the part of the gradient that lies along the states themselves.
  const float removed = sum_of_lanes(along) / p.width * scale;
  T* out = row_of<T>(p.out, row, p.width);
  for (int64_t k = 0; k < p.width; k += LANES) {
    const int64_t left = p.width - k;
    const Floats weighted = read(grad + k, left) * read(weight + k, left);
    write(out + k, (weighted - read(states + k, left) * removed) * scale, left);
  }
}

template <class T>
void norm(const Norm& problem, int64_t row_begin, int64_t row_end) {
  const Norm p = problem;
  const T* weight = static_cast<const T*>(p.weight);
  for (int64_t row = row_begin; row < row_end; ++row) {
    const T* states = row_of<T>(p.states, row, p.width);
    const float scale = inverse_rms(states, p.width, p.epsilon);
    if (p.grad) {
      norm_gradients<T>(p, row, scale);
      continue;
    }
    T* out = row_of<T>(p.out, row, p.width);
    for (int64_t k = 0; k < p.width; k += LANES) {
      const int64_t left = p.width - k;
      write(out + k, read(states + k, left) * scale * read(weight + k, left), left);
    }
  }
}

template <class T>
void gate(const Gate& problem, int64_t row_begin, int64_t row_end) {
  const Gate p = problem;
  for (int64_t at = row_begin * p.width, end = row_end * p.width; at < end; at += LANES) {
    const int64_t left = end - at;
    const Floats gate = read(static_cast<const T*>(p.gate) + at, left);
    const Floats up = read(static_cast<const T*>(p.up) + at, left);
    const Floats sigmoid = 1.f / (1.f + exponential(-gate));
    const Floats activation = gate * sigmoid;
    write(static_cast<T*>(p.out) + at, activation * up, left);
    if (!p.grad) continue;
    const Floats grad = read(static_cast<const T*>(p.grad) + at, left);
    const Floats slope = sigmoid + activation * (1.f - sigmoid);
    write(static_cast<T*>(p.grad_gate) + at, grad * up * slope, left);
    write(static_cast<T*>(p.grad_up) + at, grad * activation, left);
  }
}

template <class T>
void rotate(const Rotation& problem, int64_t row_begin, int64_t row_end) {
  const Rotation p = problem;
  const int64_t half = p.dim / 2;
  for (int64_t row = row_begin; row < row_end; ++row) {
    for (int64_t k = 0; k < half; k += LANES) {
      const int64_t left = half - k;
      const Floats cos = read(row_of<T>(p.cos, row, p.dim) + k, left);
      const Floats sin = read(row_of<T>(p.sin, row, p.dim) + k, left) * p.direction;
      for (int64_t head = row * p.heads; head < (row + 1) * p.heads; ++head) {
        const T* states = row_of<T>(p.states, head, p.dim) + k;
        T* out = row_of<T>(p.out, head, p.dim) + k;
        const Floats first = read(states, left), second = read(states + half, left);
        write(out, first * cos - second * sin, left);
        write(out + half, second * cos + first * sin, left);
      }
    }
  }
}

}  // namespace
