// The kernels of tree.h. setup.py compiles this file once per instruction set, with the macros that head_simd.cpp
// lists. It exports the table BUILD_float32, and with PAIRS also BUILD_bfloat16.
// A tile of scores has a line for each key, and the rows across the lanes, so softmax needs no horizontal sums.
//
// Use no standard templates here: the linker would share one copy between instruction sets.
#include "tree.h"

#include "tree_tiles_simd.h"

namespace {

// A run of keys within one block. Both numbers are multiples of kLines.
struct Keys {
  int64_t first, count;
};

// Which keys a block of rows sees.
class Sight {
 public:
  Sight(const Tree& p, const Rows& rows) : p_(p), first_token_(rows.token(0)), last_token_(rows.token(kBlock - 1)) {
    for (int64_t row = 0; row < kBlock; ++row) {
      const int32_t token = rows.token(row), position = p.positions[token];
      tokens_[row / LANES][row % LANES] = token;
      positions_[row / LANES][row % LANES] = position;
      if (position < lowest_position_) lowest_position_ = position;
      if (position > highest_position_) highest_position_ = position;
    }
  }

  // Calls visit(keys) for each block that the rows may see, without the unseen keys at either end of it.
  template <class Visit>
  void for_each_tile(Visit visit) const {
    for (int64_t block = 0; block * kBlock <= last_token_; ++block) {
      if (!may_see(p_.block_ends[block], p_.block_reach[block])) continue;
      int64_t first = block * kBlock, stop = least(first + kBlock, last_token_ + 1);
      while (first < stop && !may_see(p_.ends[first], p_.reach[first])) ++first;
      while (first < stop && !may_see(p_.ends[stop - 1], p_.reach[stop - 1])) --stop;
      if (first == stop) continue;
      first -= first % kLines;
      visit(Keys{first, parts_in(stop - first, kLines) * kLines});
    }
  }

  void hide_unseen(Keys keys, Line* scores) const {
    for (int64_t line = 0; line < keys.count; ++line) {
      const int32_t key = keys.first + line, end = p_.ends[key], reach = p_.reach[key];
      if (key <= first_token_ && last_token_ < end && highest_position_ < reach) continue;
      for (int i = 0; i < kAcross; ++i) {
        const Ints seen = (tokens_[i] >= key) & (tokens_[i] < end) & (positions_[i] < reach);
        scores[line][i] = seen ? scores[line][i] : Floats{} - __builtin_inff();
      }
    }
  }

 private:
  bool may_see(int32_t end, int32_t reach) const { return first_token_ < end && lowest_position_ < reach; }

  const Tree& p_;
  const int64_t first_token_, last_token_;
  int32_t lowest_position_ = INT32_MAX, highest_position_ = 0;
  Ints tokens_[kAcross], positions_[kAcross];
};

// exp(gap * scale), for a gap of at most 0. It is cheaper than `exponential`, and only as exact as T needs: its
// minimax polynomials are within 1e-7 for float32, and 1e-4 for bf16. NaN stays NaN.
template <class T>
inline Floats weight_of(Floats gap, float scale) {
  constexpr float kLog2E = 1.44269504f;
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves the nearest integer, biased, in the low bits
  const Floats power = gap * (scale * kLog2E);
  const Floats rounded = power + kRounder, r = power - (rounded - kRounder);
  Floats tail;
  if constexpr (kPerWord<T> == 1)
    tail = 0.693146978f + r * (0.24022242f + r * (0.0555073377f + r * (0.00967151753f + r * 0.00132647352f)));
  else
    tail = 0.693282966f + r * (0.242211129f + r * 0.0550087441f);
  return gap < kFloor / scale ? Floats{} : (1.f + r * tail) * (Floats)((Words)rounded << 23);
}

// A block of rows' part of Tree::softmax. Unlike a log-sum-exp, it loses nothing when the scores are large.
struct Softmax {
  Line highest, inverse_sum;
};

inline float* softmax_of(const Tree& p, const KeyHead& head, int64_t row_block) {
  return p.softmax + (head.index * parts_in(p.tokens * p.group, kBlock) + row_block) * 2 * kBlock;
}

// Hands out a thread's kScratchBlocks.
class Scratch {
 public:
  Scratch(const KeyHead& head, uint32_t* memory)
      : next_(memory), words_(kBlock * (head.key_pitch > head.value_pitch ? head.key_pitch : head.value_pitch)) {}

  template <class Item>
  Item* take() {
    Item* block = reinterpret_cast<Item*>(next_);
    next_ += words_;
    return block;
  }

 private:
  uint32_t* next_;
  const int64_t words_;
};

// tile[key] = the dot products of that key's, or value's, head with each of the rows.
template <class T>
inline void dot_with_rows(Copies copies, int64_t pitch, int64_t dim, Keys keys, const Line* rows, Line* tile) {
  const int64_t words = pitch / kPerWord<T>;
  const Broadcast left{copies.plain + keys.first * words, keys.count, words, 1};
  multiply<T>(left, *rows, kAcross, kAcross, dim, [=](int64_t key, int64_t i, Floats sum) { tile[key][i] = sum; });
}

// Sums the keys, or values, weighted by a tile of paired keys. Calls finish(entry of the head, vector of rows, sum).
template <class T, class Finish>
inline void sum_over_keys(Copies copies, int64_t pitch, int64_t dim, Keys keys, const Line* tile, Finish finish) {
  const Broadcast left{copies.paired + keys.first / kPerWord<T> * pitch, dim, 1, pitch};
  multiply<T>(left, *tile, kAcross, kAcross, keys.count, finish);
}

// Adds paired rows, weighted by a tile of [keys, kBlock] elements, to each key's sums.
template <class T>
inline void add_over_rows(const T* tile, const Floats* rows, int64_t pitch, int64_t dim, Keys keys, float* sums) {
  const int64_t vectors = pitch / LANES;
  Floats* to = reinterpret_cast<Floats*>(sums) + keys.first * vectors;
  multiply<T>({tile, keys.count, kBlock / kPerWord<T>, 1}, rows, vectors, parts_in(dim, LANES), kBlock,
              [=](int64_t key, int64_t i, Floats sum) { to[key * vectors + i] += sum; });
}

template <class T>
void copy_block(const States& states, const Rows& keys, int64_t pitch, Copies copies, uint32_t* scratch) {
  const int64_t offset = keys.first * pitch / kPerWord<T>;
  uint32_t* plain = copies.plain ? copies.plain + offset : scratch;
  gather<T>(states, keys, pitch, plain);
  if (copies.paired && copies.paired != copies.plain)
    pair_rows<T>(plain, pitch, reinterpret_cast<Floats*>(copies.paired + offset));
}

template <class T>
void copy_keys(const Tree& p, const KeyHead& head, int64_t key_block, uint32_t* scratch) {
  const Rows keys(p, head.index, 1, key_block);
  copy_block<T>(p.key, keys, head.key_pitch, head.keys, scratch);
  copy_block<T>(p.value, keys, head.value_pitch, head.values, scratch);
}

// A step of online softmax. The scores become weights, with paired keys. Earlier sums must be multiplied by `decay`.
template <class T>
inline void weigh(Line* tile, int64_t keys, float scale, Line& highest, Line& total, Line& decay) {
  Line top, sum = {};
  for (int i = 0; i < kAcross; ++i) top[i] = highest[i];
  for (int64_t key = 0; key < keys; ++key)
    for (int i = 0; i < kAcross; ++i) top[i] = tile[key][i] > top[i] ? tile[key][i] : top[i];
  for (int64_t word = 0; word < keys / kPerWord<T>; ++word) {
#pragma GCC unroll 4
    for (int i = 0; i < kAcross; ++i) {
      Floats weights[kPerWord<T>];
#pragma GCC unroll 2
      for (int j = 0; j < kPerWord<T>; ++j) {
        weights[j] = weight_of<T>(tile[word * kPerWord<T> + j][i] - top[i], scale);
        sum[i] += weights[j];
      }
      tile[word][i] = as_words<T>(weights);
    }
  }
  for (int i = 0; i < kAcross; ++i) {
    decay[i] = exponential((highest[i] - top[i]) * scale);
    total[i] = total[i] * decay[i] + sum[i];
    highest[i] = top[i];
  }
}

template <class T>
void forward(const Tree& p, const KeyHead& head, int64_t row_block, uint32_t* memory) {
  const Rows rows(p, head.index, p.group, row_block);
  const Sight sight(p, rows);
  Scratch scratch(head, memory);
  T* gathered = scratch.take<T>();
  Line* query = scratch.take<Line>();
  Line* out = scratch.take<Line>();
  gather<T>(p.query, rows, head.key_pitch, gathered);
  transpose_rows<T>(gathered, head.key_pitch, query);
  memset(out, 0, head.value_pitch * sizeof(Line));

  Softmax softmax;
  Line total = {};
  for (Floats& highest : softmax.highest) highest = Floats{} - __FLT_MAX__;  // finite, for rows that a tile hides
  sight.for_each_tile([&](Keys keys) {
    Line tile[kBlock], decay;
    dot_with_rows<T>(head.keys, head.key_pitch, p.key.dim, keys, query, tile);
    sight.hide_unseen(keys, tile);
    weigh<T>(tile, keys.count, p.scale, softmax.highest, total, decay);
    const auto add = [&decay, out](int64_t entry, int64_t i, Floats sum) {
      out[entry][i] = out[entry][i] * decay[i] + sum;
    };
    sum_over_keys<T>(head.values, head.value_pitch, p.value.dim, keys, tile, add);
  });
  for (int i = 0; i < kAcross; ++i) softmax.inverse_sum[i] = 1.f / total[i];
  memcpy(softmax_of(p, head, row_block), &softmax, sizeof softmax);
  scatter<T>(out, softmax.inverse_sum, rows, p.out);
}

// The tiles of the backward pass. The scores' gradients lack the scale, which is applied to their sums.
template <class T>
struct Tiles {
  Line scores[kBlock];
  Line grads[kBlock];  // of the weights, and then of the scores, with paired keys
  T rounded[2][kPerWord<T> == 1 ? 1 : kBlock * kBlock];

  // As [keys, kBlock] elements. Float32 ones stay in place.
  T* weights() { return kPerWord<T> == 1 ? reinterpret_cast<T*>(scores) : rounded[0]; }
  T* grad_scores() { return kPerWord<T> == 1 ? reinterpret_cast<T*>(grads) : rounded[1]; }

  void differentiate(int64_t keys, float scale, const Softmax& softmax, const Line& mean_grad) {
    for (int64_t word = 0; word < keys / kPerWord<T>; ++word) {
#pragma GCC unroll 4
      for (int i = 0; i < kAcross; ++i) {
        Floats grad[kPerWord<T>];
#pragma GCC unroll 2
        for (int j = 0; j < kPerWord<T>; ++j) {
          const int64_t key = word * kPerWord<T> + j;
          const Floats weight = weight_of<T>(scores[key][i] - softmax.highest[i], scale) * softmax.inverse_sum[i];
          grad[j] = weight * (grads[key][i] - mean_grad[i]);
          write(weights() + key * kBlock + i * LANES, weight);
          if (kPerWord<T> > 1) write(grad_scores() + key * kBlock + i * LANES, grad[j]);
        }
        grads[word][i] = as_words<T>(grad);
      }
    }
  }
};

// A block of rows, in the two layouts that the backward pass multiplies.
template <class T>
struct BothLayouts {
  Line* transposed;
  Floats* paired;

  BothLayouts(const States& states, const Rows& rows, int64_t pitch, T* gathered, Scratch& scratch)
      : transposed(scratch.take<Line>()), paired(scratch.take<Floats>()) {
    gather<T>(states, rows, pitch, gathered);
    transpose_rows<T>(gathered, pitch, transposed);
    pair_rows<T>(gathered, pitch, paired);
  }
};

template <class T>
void backward(const Tree& p, const KeyHead& head, int64_t row_block, uint32_t* memory) {
  const Rows rows(p, head.index, p.group, row_block);
  const Sight sight(p, rows);
  const Softmax softmax = load<Softmax>(softmax_of(p, head, row_block));
  Scratch scratch(head, memory);
  T* gathered = scratch.take<T>();
  const BothLayouts<T> query(p.query, rows, head.key_pitch, gathered, scratch);
  const BothLayouts<T> grad_out(p.grad_out, rows, head.value_pitch, gathered, scratch);

  Line* out = scratch.take<Line>();
  gather<T>(p.out, rows, head.value_pitch, gathered);
  transpose_rows<T>(gathered, head.value_pitch, out);
  Line mean_grad = {};  // of a row's weights, under those weights
  for (int64_t word = 0; word < parts_in(p.value.dim, kPerWord<T>); ++word)
    for (int i = 0; i < kAcross; ++i)
      mean_grad[i] = add_products<T>(mean_grad[i], grad_out.transposed[word][i], out[word][i]);

  Line* grad_query = out;  // which is no longer needed
  memset(grad_query, 0, head.key_pitch * sizeof(Line));
  sight.for_each_tile([&](Keys keys) {
    Tiles<T> tiles;
    dot_with_rows<T>(head.keys, head.key_pitch, p.key.dim, keys, query.transposed, tiles.scores);
    sight.hide_unseen(keys, tiles.scores);
    dot_with_rows<T>(head.values, head.value_pitch, p.value.dim, keys, grad_out.transposed, tiles.grads);
    tiles.differentiate(keys.count, p.scale, softmax, mean_grad);
    add_over_rows<T>(tiles.weights(), grad_out.paired, head.value_pitch, p.value.dim, keys, head.grad_value);
    add_over_rows<T>(tiles.grad_scores(), query.paired, head.key_pitch, p.key.dim, keys, head.grad_key);
    sum_over_keys<T>(head.keys, head.key_pitch, p.key.dim, keys, tiles.grads,
                     [=](int64_t entry, int64_t i, Floats sum) { grad_query[entry][i] += sum; });
  });
  Line scales;
  for (Floats& scale : scales) scale = Floats{} + p.scale;
  scatter<T>(grad_query, scales, rows, p.grad_query);
}

template <class T>
void store_key_gradients(const Tree& p, const KeyHead* shares, int64_t count, int64_t key_block) {
  const Rows keys(p, shares->index, 1, key_block);
  const auto store = [&](float* KeyHead::*sums, int64_t pitch, float factor, const States& states) {
    for (int64_t key = 0; key < keys.count; ++key) {
      T* to = keys.in<T>(states, key);
      for (int64_t entry = 0; entry < states.dim; entry += LANES) {
        Floats total = {};
        for (int64_t i = 0; i < count; ++i) total += read(shares[i].*sums + (keys.first + key) * pitch + entry);
        write(to + entry, total * factor, states.dim - entry);
      }
    }
  };
  store(&KeyHead::grad_key, shares->key_pitch, p.scale, p.grad_key);
  store(&KeyHead::grad_value, shares->value_pitch, 1.f, p.grad_value);
}

template <class T>
constexpr TreeKernels kKernels = {sizeof(T), copy_keys<T>, forward<T>, backward<T>, store_key_gradients<T>};

}  // namespace

#define JOINED(build, type) build##_##type
#define TABLE(build, type) JOINED(build, type)

extern "C" const TreeKernels TABLE(BUILD, float32) = kKernels<float>;
#ifdef PAIRS
extern "C" const TreeKernels TABLE(BUILD, bfloat16) = kKernels<Bfloat16>;
#endif
