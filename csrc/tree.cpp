// The C entry points of the kernels in tree.h. They cut the work into jobs, and spread those over threads.
#include "tree.h"

#include <numeric>

#include "jobs.h"

namespace {

constexpr int64_t kMostShares = 8;  // of a key head's rows in the backward pass. Each has sums for every key

int64_t pitch_of(const States& states) { return ceil_div(states.dim, kPitchMultiple) * kPitchMultiple; }

// The memory of one call. It is linear in the tokens.
class Pass {
 public:
  const int64_t key_blocks, row_blocks;
  std::vector<KeyHead> heads;

  Pass(const TreeKernels& kernels, const Tree& p, int threads, bool is_backward)
      : key_blocks(ceil_div(p.tokens, kBlock)), row_blocks(ceil_div(p.tokens * p.group, kBlock)) {
    const int64_t key_pitch = pitch_of(p.key), value_pitch = pitch_of(p.value);
    const int64_t per_word = sizeof(uint32_t) / kernels.element_bytes;
    const auto copies = [&](int64_t pitch, bool plain, bool paired) -> Copies {
      const auto one = [&] { return for_each_key<uint32_t>(pitch / per_word); };
      if (per_word > 1) return {plain ? one() : nullptr, paired ? one() : nullptr};
      uint32_t* both = one();
      return {both, both};
    };
    for (int64_t index = 0; index < p.kv_heads; ++index) {
      const Copies keys = copies(key_pitch, true, is_backward);
      const Copies values = copies(value_pitch, is_backward, !is_backward);
      heads.push_back({index, key_pitch, value_pitch, keys, values, nullptr, nullptr});
    }
    scratch_words_ = kScratchBlocks * kBlock * std::max(key_pitch, value_pitch);
    scratch_ = owned(threads * scratch_words_);
    in_parallel(p.kv_heads * key_blocks, threads, [&](int64_t job, int thread) {
      kernels.copy_keys(p, heads[job % p.kv_heads], job / p.kv_heads, scratch(thread));
    });
  }

  uint32_t* scratch(int thread) const { return scratch_ + thread * scratch_words_; }

  template <class T>
  T* for_each_key(int64_t words) {
    return reinterpret_cast<T*>(owned(key_blocks * kBlock * words));
  }

 private:
  uint32_t* owned(int64_t words) { return memory_.emplace_back(allocate<uint32_t>(words)).get(); }

  std::vector<decltype(allocate<uint32_t>(0))> memory_;
  uint32_t* scratch_;
  int64_t scratch_words_;
};

void forward(const TreeKernels& kernels, const Tree& p, int threads) {
  const Pass pass(kernels, p, threads, false);
  in_parallel(p.kv_heads * pass.row_blocks, threads, [&](int64_t job, int thread) {
    kernels.forward(p, pass.heads[job / pass.row_blocks], job % pass.row_blocks, pass.scratch(thread));
  });
}

// A key head's blocks of rows are dealt out into shares, whose sums are added in order. So the gradients of the keys
// and values depend on the number of threads, but not on their timing.
void backward(const TreeKernels& kernels, const Tree& p, int threads) {
  Pass pass(kernels, p, threads, true);
  const int64_t even_count = threads / std::gcd<int64_t>(threads, p.kv_heads);  // gives each thread as many jobs
  const int64_t count = std::min({even_count, kMostShares, pass.row_blocks});
  std::vector<KeyHead> shares;
  for (int64_t job = 0; job < p.kv_heads * count; ++job) {
    KeyHead& share = shares.emplace_back(pass.heads[job / count]);
    share.grad_key = pass.for_each_key<float>(share.key_pitch);
    share.grad_value = pass.for_each_key<float>(share.value_pitch);
  }
  in_parallel(p.kv_heads * count, threads, [&](int64_t job, int thread) {
    const KeyHead& share = shares[job];
    std::fill_n(share.grad_key, pass.key_blocks * kBlock * share.key_pitch, 0.f);
    std::fill_n(share.grad_value, pass.key_blocks * kBlock * share.value_pitch, 0.f);
    for (int64_t block = job % count; block < pass.row_blocks; block += count)
      kernels.backward(p, share, block, pass.scratch(thread));
  });
  in_parallel(p.kv_heads * pass.key_blocks, threads, [&](int64_t job, int) {
    kernels.store_key_gradients(p, &shares[job % p.kv_heads * count], count, job / p.kv_heads);
  });
}

}  // namespace

// Each returns false if memory ran out. No size may be 0.
extern "C" bool arl_tree_forward(const TreeKernels* kernels, const Tree* problem, int threads) {
  return guarded(forward, kernels, problem, threads);
}

extern "C" bool arl_tree_backward(const TreeKernels* kernels, const Tree* problem, int threads) {
  return guarded(backward, kernels, problem, threads);
}
