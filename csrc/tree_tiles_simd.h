// The layouts of tree attention's tiles, and their product, for one instruction set.
#pragma once

#include "elements.h"
#include "tree.h"

namespace {

constexpr int kAcross = kBlock / LANES;       // vectors that hold a block's rows
constexpr int kLines = 4;                     // broadcast lines multiplied together
constexpr int kWidest = LANES == 16 ? 4 : 2;  // vectors multiplied together; half of the registers accumulate

using Line = Floats[kAcross];  // one word of each row

inline int64_t parts_in(int64_t size, int64_t part) { return (size + part - 1) / part; }

// The left factor of a product, whose words are broadcast. Its steps are in words.
struct Broadcast {
  const void* data;
  int64_t lines, line_step, depth_step;
};

template <class T, int kUsed, class Finish>
__attribute__((noinline)) void multiply_vectors(Broadcast left, const Floats* right, int64_t pitch, int64_t words,
                                                int64_t first, Finish finish) {
  for (int64_t line = 0; line < left.lines; line += kLines) {
    const Word* entries = static_cast<const Word*>(left.data) + line * left.line_step;
    Floats sum[kLines][kUsed] = {};
#pragma GCC unroll 2
    for (int64_t k = 0; k < words; ++k) {
#pragma GCC unroll 4
      for (int j = 0; j < kLines; ++j) {
        const Floats entry = (Floats)(Words{} + entries[j * left.line_step + k * left.depth_step]);
#pragma GCC unroll 4
        for (int i = 0; i < kUsed; ++i) sum[j][i] = add_products<T>(sum[j][i], right[k * pitch + first + i], entry);
      }
    }
#pragma GCC unroll 4
    for (int j = 0; j < kLines; ++j)
#pragma GCC unroll 4
      for (int i = 0; i < kUsed; ++i) finish(line + j, first + i, sum[j][i]);
  }
}

// Multiplies `left`, whose lines are rounded up to kLines, by the first `vectors` of `right`, [depth, pitch] vectors.
// Calls finish(line, vector, sum) with each result.
template <class T, class Finish>
inline void multiply(Broadcast left, const Floats* right, int64_t pitch, int64_t vectors, int64_t depth,
                     Finish finish) {
  const int64_t words = parts_in(depth, kPerWord<T>);
  int64_t done = 0;
  for (; done + kWidest <= vectors; done += kWidest)
    multiply_vectors<T, kWidest>(left, right, pitch, words, done, finish);
  for (; done + 2 <= vectors; done += 2) multiply_vectors<T, 2>(left, right, pitch, words, done, finish);
  if (done < vectors) multiply_vectors<T, 1>(left, right, pitch, words, done, finish);
}

// Rounds two vectors to bf16, and puts the entries of each lane into one word.
inline Floats paired(Floats first, Floats second) {
#ifdef __AVX512BF16__
  const Ints lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const __m512i halves = (__m512i)_mm512_cvtne2ps_pbh((__m512)second, (__m512)first);
  return (Floats)_mm512_permutexvar_epi16((__m512i)(lanes | (lanes + LANES) << 16), halves);
#else
  Bfloat16 rounded[2][LANES];
  write(rounded[0], first);
  write(rounded[1], second);
  return (Floats)((Words)read(rounded[0]) >> 16 | (Words)read(rounded[1]));
#endif
}

// The words that hold one vector of each of kPerWord<T> neighbouring lines.
template <class T>
inline Floats as_words(const Floats* vectors) {
  if constexpr (kPerWord<T> == 1) return vectors[0];
  else return paired(vectors[0], vectors[1]);
}

// A block of one key head's rows, or of its keys, which are the rows of a group of 1.
struct Rows {
  int64_t kv_head, group, first, count;

  Rows(const Tree& p, int64_t kv_head, int64_t group, int64_t block)
      : kv_head(kv_head), group(group), first(block * kBlock), count(least(kBlock, p.tokens * group - first)) {}

  // The rows that pad the last block repeat the last token, so that each sees some key.
  int64_t token(int64_t row) const { return (first + least(row, count - 1)) / group; }

  template <class T>
  T* in(const States& states, int64_t row) const {
    const int64_t head = kv_head * group + (first + row) % group;
    return static_cast<T*>(states.data) + (first + row) / group * states.token_stride + head * states.head_stride;
  }
};

// Copies the rows to [kBlock, pitch] elements, padded with zeros.
template <class T>
void gather(const States& states, const Rows& rows, int64_t pitch, void* plain) {
  if (rows.count < kBlock || states.dim < pitch) memset(plain, 0, kBlock * pitch * sizeof(T));
  for (int64_t row = 0; row < rows.count; ++row)
    memcpy(static_cast<T*>(plain) + row * pitch, rows.in<T>(states, row), states.dim * sizeof(T));
}

// From `gather`'s layout to one with neighbouring rows in a word.
template <class T>
void pair_rows(const void* plain, int64_t pitch, Floats* to) {
  for (int64_t row = 0; row < kBlock; row += kPerWord<T>) {
    for (int64_t entry = 0; entry < pitch; entry += LANES) {
      const T* from = static_cast<const T*>(plain) + row * pitch + entry;
      if constexpr (kPerWord<T> == 1) *to++ = read(from);
      else *to++ = (Floats)((Words)read(from) >> 16 | (Words)read(from + pitch));
    }
  }
}

// From `gather`'s layout to one with the rows across the lanes.
template <class T>
void transpose_rows(const void* plain, int64_t pitch, Line* to) {
  const int64_t words = pitch / kPerWord<T>;
  for (int i = 0; i < kAcross; ++i) {
    for (int64_t word = 0; word < words; word += LANES) {
      const Word* corner = static_cast<const Word*>(plain) + i * LANES * words + word;
      Floats square[LANES];
      for (int lane = 0; lane < LANES; ++lane) square[lane] = load<Floats>(corner + lane * words);
      transpose(square);
      for (int lane = 0; lane < LANES; ++lane) to[word + lane][i] = square[lane];
    }
  }
}

// Stores float32 sums, which have the rows across the lanes, each times its row's factor.
template <class T>
void scatter(const Line* sums, const Line& factors, const Rows& rows, const States& states) {
  for (int i = 0; i * LANES < rows.count; ++i) {
    const int64_t count = least(LANES, rows.count - i * LANES);
    T* heads[LANES];
    for (int lane = 0; lane < count; ++lane) heads[lane] = rows.in<T>(states, i * LANES + lane);
    for (int64_t entry = 0; entry < states.dim; entry += LANES) {
      Floats square[LANES];
      for (int lane = 0; lane < LANES; ++lane) square[lane] = sums[entry + lane][i] * factors[i];
      transpose(square);
      for (int lane = 0; lane < count; ++lane) write(heads[lane] + entry, square[lane], states.dim - entry);
    }
  }
}

}  // namespace
