// The attention of a decoding step, for one instruction set. Its time goes to reading keys and values.
#pragma once

#include "elements.h"
#include "layers.h"

namespace {

// The first `count` elements, as the words that add_products takes. The rest is 0.
template <class T>
inline Floats words_up_to(const T* from, int64_t count) {
  Floats words = {};
  memcpy(&words, from, count * sizeof(T));
  return words;
}

// The dot products of a query with LANES keys, one in each lane.
template <class T>
inline Floats dots(const T* query, const T* const (&keys)[LANES], int64_t dim) {
  constexpr int64_t kElements = LANES * kPerWord<T>;
  Floats sums[LANES] = {};
  int64_t k = 0;
  for (; k + kElements <= dim; k += kElements) {
    const Floats part = load<Floats>(query + k);
#pragma GCC unroll 16
    for (int t = 0; t < LANES; ++t) sums[t] = add_products<T>(sums[t], part, load<Floats>(keys[t] + k));
  }
  if (k < dim) {
    const Floats part = words_up_to(query + k, dim - k);
#pragma GCC unroll 16
    for (int t = 0; t < LANES; ++t) sums[t] = add_products<T>(sums[t], part, words_up_to(keys[t] + k, dim - k));
  }
  // A transposition that adds as it goes, and so halves the vectors in each round.
#pragma GCC unroll 4
  for (int count = LANES / 2; count > 0; count /= 2)
#pragma GCC unroll 8
    for (int t = 0; t < count; ++t)
      sums[t] = zip<0>(sums[t], sums[t + count]) + zip<LANES / 2>(sums[t], sums[t + count]);
  return sums[0];
}

template <class T>
inline void prefetch(const T* row, int64_t size) {
  constexpr int64_t kCacheLine = 64 / sizeof(T);
  for (int64_t k = 0; k < size; k += kCacheLine) __builtin_prefetch(row + k, 0, 2);
}

// Turns scores into unnormalised weights, and returns their sum. Those past `length` repeat the last.
inline float exponentiate(float* scores, int64_t length) {
  Floats tops = read(scores);
  for (int64_t t = LANES; t < length; t += LANES) tops = read(scores + t) > tops ? read(scores + t) : tops;
  float top = tops[0];
  for (int lane = 1; lane < LANES; ++lane) top = tops[lane] > top ? tops[lane] : top;
  for (int64_t t = length; t % LANES; ++t) scores[t] = -__builtin_inff();
  Floats total = {};
  for (int64_t t = 0; t < length; t += LANES) {
    const Floats e = exponential(read(scores + t) - top);
    write(scores + t, e);
    total += e;
  }
  return sum_of_lanes(total);
}

// The query heads that share one key head, for one path. scores is [those heads, pitch].
template <class T>
void attend(const Attention& problem, int64_t path, int64_t kv_head, float* scores) {
  constexpr int kSums = 4;
  const Attention p = problem;
  const int32_t* slots = p.slots + p.bounds[path];
  const int64_t length = p.bounds[path + 1] - p.bounds[path], group = p.heads / p.kv_heads;
  const int64_t first = path * p.heads + kv_head * group;
  const auto entry = [&](int64_t t) { return slots[least(t, length - 1)] * p.kv_heads + kv_head; };
  const auto key = [&](int64_t t) { return static_cast<const T*>(p.keys) + entry(t) * p.dim; };
  const auto value = [&](int64_t t) { return static_cast<const T*>(p.values) + entry(t) * p.value_dim; };
  for (int64_t t = 0; t < length; t += LANES) {
    const T* keys[LANES];
    for (int lane = 0; lane < LANES; ++lane) {
      keys[lane] = key(t + lane);
      prefetch(key(t + lane + LANES), p.dim);
      prefetch(value(t + lane), p.value_dim);
    }
    for (int64_t head = 0; head < group; ++head) {
      const T* query = static_cast<const T*>(p.query) + (first + head) * p.dim;
      write(scores + head * p.pitch + t, p.scale * dots(query, keys, p.dim));
    }
  }
  for (int64_t head = 0; head < group; ++head) {
    float* weights = scores + head * p.pitch;
    T* out = static_cast<T*>(p.out) + (first + head) * p.value_dim;
    const float inverse = 1 / exponentiate(weights, length);
    int64_t k = 0;
    for (; k + kSums * LANES <= p.value_dim; k += kSums * LANES) {
      Floats sum[kSums] = {};
      for (int64_t t = 0; t < length; ++t)
#pragma GCC unroll 4
        for (int i = 0; i < kSums; ++i) sum[i] += weights[t] * read(value(t) + k + i * LANES);
#pragma GCC unroll 4
      for (int i = 0; i < kSums; ++i) write(out + k + i * LANES, sum[i] * inverse);
    }
    for (; k < p.value_dim; k += LANES) {
      Floats sum = {};
      for (int64_t t = 0; t < length; ++t) sum += weights[t] * read(value(t) + k, p.value_dim - k);
      write(out + k, sum * inverse, p.value_dim - k);
    }
  }
}

}  // namespace
