// The matrix product of layers.h, for one instruction set.
#pragma once

#include "elements.h"
#include "layers.h"

namespace {

constexpr int kStrip = LANES < 8 ? LANES : 8;  // broadcast lines read together; more could overfill a cache set
constexpr int kVectors = LANES == 8 ? 1 : 2;   // half of the registers accumulate
constexpr int kPanel = kVectors * LANES;       // packed lines in registers

using Square = Floats[LANES];

template <class T>
inline int64_t words_in(int64_t depth) {
  return (depth + kPerWord<T> - 1) / kPerWord<T>;
}

// Packs `count` lines, up to LANES, whose depth is contiguous. `to` has a pitch of kVectors.
template <class T>
void pack_by_transposing(const T* from, int64_t line_stride, int64_t count, int64_t words, Floats* to) {
  for (int64_t word = 0; word < words; word += LANES) {
    Square square;
#pragma GCC unroll 16
    for (int line = 0; line < LANES; ++line) {
      const Word* entries = reinterpret_cast<const Word*>(from + least(line, count - 1) * line_stride);
      square[line] = load_up_to<Floats>(entries + word, words - word);
    }
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < LANES; ++i)
      if (word + i < words) to[(word + i) * kVectors] = square[i];
  }
}

// One word of each of `count` neighbouring lines. A word's second bf16 value lies `depth_stride` further, if it exists.
template <class T>
inline Floats word_of_lines(const T* from, int64_t depth_stride, int64_t count, bool has_second) {
  const Floats first = read(from, count);
  if constexpr (kPerWord<T> == 1) return first;
  const Floats second = has_second ? read(from + depth_stride, count) : Floats{};
  return (Floats)((Words)first >> 16 | (Words)second);
}

// Copies the matrix into panels [lines / kPanel, words, kPanel]. What the lanes past its last line hold is never stored.
template <class T>
void pack(const Matrix& matrix, int64_t depth, uint32_t* panels) {
  constexpr int64_t kAhead = 8;  // words
  const Matrix m = matrix;
  const T* data = static_cast<const T*>(m.data);
  const int64_t words = words_in<T>(depth);
  const auto place = [=](int64_t line) {
    return reinterpret_cast<Floats*>(panels + line / kPanel * kPanel * words + line % kPanel);
  };
  if (m.depth_stride == 1) {
    for (int64_t line = 0; line < m.lines; line += LANES)
      pack_by_transposing(data + line * m.line_stride, m.line_stride, m.lines - line, words, place(line));
    return;
  }
  for (int64_t word = 0; word < words; ++word) {
    const int64_t k = word * kPerWord<T>;
    for (int64_t line = 0; line < m.lines; line += LANES) {
      const T* from = data + k * m.depth_stride + line;
      for (int64_t i = 0; i < kPerWord<T>; ++i) __builtin_prefetch(from + (kAhead * kPerWord<T> + i) * m.depth_stride);
      place(line)[word * kVectors] = word_of_lines(from, m.depth_stride, m.lines - line, k + 1 < depth);
    }
  }
}

// Multiplies kStrip lines, whose words are kStep apart, by kUsed vectors of a panel, into sums[vector][first + line].
// Meanwhile it fetches as many bytes as the strip has, from `ahead` on.
template <class T, int kUsed, int kStep>
__attribute__((noinline)) void multiply_strip(const Word* const* lines, const Floats* panel, int64_t words,
                                              const char* ahead, Square* sums, int first) {
  const Word* strip[kStrip];
  for (int j = 0; j < kStrip; ++j) strip[j] = kStep == 1 ? lines[j] : lines[0] + j;
  Floats sum[kStrip][kUsed] = {};
#pragma GCC unroll 2
  for (int64_t k = 0; k < words; ++k) {
    if (kStep == 1) __builtin_prefetch(ahead + k * kStrip * sizeof(Word), 0, 2);
#pragma GCC unroll 8
    for (int j = 0; j < kStrip; ++j) {
      const Floats entry = (Floats)(Words{} + strip[j][k * kStep]);
#pragma GCC unroll 2
      for (int i = 0; i < kUsed; ++i) sum[j][i] = add_products<T>(sum[j][i], panel[k * kVectors + i], entry);
    }
  }
#pragma GCC unroll 8
  for (int j = 0; j < kStrip; ++j)
#pragma GCC unroll 2
    for (int i = 0; i < kUsed; ++i) sums[i][first + j] = sum[j][i];
}

// Where the sums of LANES broadcast lines and LANES packed lines go.
struct Corner {
  int64_t offset, rows, cols;
};

inline Corner corner_of(const Block& b, int64_t broadcast_line, int64_t packed_line) {
  const int64_t broadcast_left = least(LANES, b.broadcast.lines - broadcast_line);
  const int64_t packed_left = least(LANES, b.packed.lines - packed_line);
  if (b.transposed) return {packed_line * b.out_pitch + broadcast_line, packed_left, broadcast_left};
  return {broadcast_line * b.out_pitch + packed_line, broadcast_left, packed_left};
}

template <class Out>
inline void fetch_square(const Block& b, Corner corner) {
  const Out* out = static_cast<const Out*>(b.out) + corner.offset;
  for (int64_t row = 0; row < corner.rows; ++row) __builtin_prefetch(out + row * b.out_pitch, 1, 2);
}

template <class Out>
inline void store_square(const Block& b, Corner corner, Square& sums) {
  if (b.transposed) transpose(sums);
  for (int64_t row = 0; row < corner.rows; ++row) {
    Out* out = static_cast<Out*>(b.out) + corner.offset + row * b.out_pitch;
    write(out, b.adds ? sums[row] + read(out, corner.cols) : sums[row], corner.cols);
  }
}

// Multiplies LANES broadcast lines, from `first` on, by every panel.
template <class T, class Out, int kStep>
void multiply_lines(const Block& b, const Word* const* lines, int64_t first, const uint32_t* panels) {
  const int64_t words = words_in<T>(b.depth);
  const int64_t to_next_lines = LANES * b.broadcast.line_stride * sizeof(T);
  for (int64_t line = 0; line < b.packed.lines; line += kPanel) {
    const Floats* panel = reinterpret_cast<const Floats*>(panels + line * words);
    const int used = b.packed.lines - line > LANES ? kVectors : 1;
    const auto multiply = used == 1 ? multiply_strip<T, 1, kStep> : multiply_strip<T, kVectors, kStep>;
    for (int i = 0; i < used; ++i) fetch_square<Out>(b, corner_of(b, first, line + i * LANES));
    Square sums[kVectors];
    for (int j = 0; j < LANES; j += kStrip)
      multiply(lines + j, panel, words, reinterpret_cast<const char*>(lines[j]) + to_next_lines, sums, j);
    for (int i = 0; i < used; ++i) store_square<Out>(b, corner_of(b, first, line + i * LANES), sums[i]);
  }
}

template <class T, class Out>
void multiply_into(const Block b, const uint32_t* panels, uint32_t* spare_panel) {
  const Matrix& m = b.broadcast;
  const T* data = static_cast<const T*>(m.data);
  for (int64_t first = 0; first < m.lines; first += LANES) {
    const Word* lines[LANES];
    if (m.depth_stride == 1) {
      for (int j = 0; j < LANES; ++j)
        lines[j] = reinterpret_cast<const Word*>(data + least(first + j, m.lines - 1) * m.line_stride);
      multiply_lines<T, Out, 1>(b, lines, first, panels);
      continue;
    }
    if (first % kPanel == 0)
      pack<T>({data + first, least(kPanel, m.lines - first), 1, m.depth_stride}, b.depth, spare_panel);
    for (int j = 0; j < LANES; ++j) lines[j] = spare_panel + first % kPanel + j;
    multiply_lines<T, Out, kPanel>(b, lines, first, panels);
  }
}

template <class T>
void multiply(const Block& b, const uint32_t* panels, uint32_t* spare_panel) {
  (b.out_is_float32 ? multiply_into<T, float> : multiply_into<T, T>)(b, panels, spare_panel);
}

}  // namespace
