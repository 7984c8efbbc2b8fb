// The engine's attention, for one instruction set. It reads the KV cache in place.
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

// One token's path, for one key head.
template <class T>
struct Path {
  const T *keys, *values;  // that head's, in slot 0
  const int32_t* slots;
  int64_t length, key_pitch, value_pitch;

  const T* key(int64_t t) const { return keys + slots[least(t, length - 1)] * key_pitch; }
  const T* value(int64_t t) const { return values + slots[t] * value_pitch; }
};

constexpr int kMostHeads = LANES == 16 ? 4 : 2;  // that share a reading of the values; half of the registers accumulate

// out [kHeads, value_dim] gets the means of the values under weights [kHeads, pitch].
template <class T, int kHeads>
void average_values(const Attention& p, const Path<T> path, float* weights, T* out) {
  constexpr int kSums = 4;
  const int64_t pitch = p.pitch, value_dim = p.value_dim;
  float inverse[kHeads];
  for (int head = 0; head < kHeads; ++head) inverse[head] = 1 / exponentiate(weights + head * pitch, path.length);
  int64_t k = 0;
  for (; k + kSums * LANES <= value_dim; k += kSums * LANES) {
    Floats sum[kHeads][kSums] = {};
    for (int64_t t = 0; t < path.length; ++t) {
#pragma GCC unroll 4
      for (int i = 0; i < kSums; ++i) {
        const Floats value = read(path.value(t) + k + i * LANES);
#pragma GCC unroll 4
        for (int head = 0; head < kHeads; ++head) sum[head][i] += weights[head * pitch + t] * value;
      }
    }
#pragma GCC unroll 4
    for (int head = 0; head < kHeads; ++head)
#pragma GCC unroll 4
      for (int i = 0; i < kSums; ++i) write(out + head * value_dim + k + i * LANES, sum[head][i] * inverse[head]);
  }
  for (; k < value_dim; k += LANES) {
    for (int head = 0; head < kHeads; ++head) {
      Floats sum = {};
      for (int64_t t = 0; t < path.length; ++t) sum += weights[head * pitch + t] * read(path.value(t) + k, value_dim - k);
      write(out + head * value_dim + k, sum * inverse[head], value_dim - k);
    }
  }
}

// The same for any number of heads.
template <class T, int kHeads = kMostHeads>
void average_values_of(int64_t heads, const Attention& p, const Path<T>& path, float* weights, T* out) {
  for (; heads >= kHeads; heads -= kHeads) {
    average_values<T, kHeads>(p, path, weights, out);
    weights += kHeads * p.pitch;
    out += kHeads * p.value_dim;
  }
  if constexpr (kHeads > 1) average_values_of<T, kHeads - 1>(heads, p, path, weights, out);
}

// The query heads that share one key head, for one token. scores is [those heads, pitch].
template <class T>
void attend(const Attention& problem, int64_t token, int64_t kv_head, float* scores) {
  const Attention p = problem;
  const int32_t start = p.bounds[2 * token], end = p.bounds[2 * token + 1];
  const Path<T> path{static_cast<const T*>(p.keys) + kv_head * p.dim,
                     static_cast<const T*>(p.values) + kv_head * p.value_dim,
                     p.slots + start,
                     end - start,
                     p.kv_heads * p.dim,
                     p.kv_heads * p.value_dim};
  const int64_t group = p.heads / p.kv_heads, first = token * p.heads + kv_head * group;
  const bool is_in_cache = token > 0 && p.bounds[2 * token - 2] == start;  // the token before has just read this path
  for (int64_t t = 0; t < path.length; t += LANES) {
    const T* keys[LANES];
    for (int lane = 0; lane < LANES; ++lane) keys[lane] = path.key(t + lane);
    for (int64_t next = t; !is_in_cache && next < least(t + LANES, path.length); ++next) {
      prefetch(path.key(next + 2 * LANES), p.dim);
      prefetch(path.value(next), p.value_dim);
    }
    for (int64_t head = 0; head < group; ++head) {
      const T* query = static_cast<const T*>(p.query) + (first + head) * p.dim;
      write(scores + head * p.pitch + t, p.scale * dots(query, keys, p.dim));
    }
  }
  average_values_of(group, p, path, scores, static_cast<T*>(p.out) + first * p.value_dim);
}

}  // namespace
