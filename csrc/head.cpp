// The library's C entry points: choose an instruction set, and spread the work over threads.
#include "head.h"

#include <sys/mman.h>

#include <algorithm>
#include <string_view>
#include <vector>

#include "jobs.h"

extern "C" const Build arl_portable, arl_avx2, arl_avx512, arl_avx512_bf16;

namespace {

// Jobs do not depend on the thread count, so neither do the results.
constexpr int64_t kJobCols = 8 * kBlockCols, kJobRows = 8 * kRowAlign;
constexpr int64_t kJobWidth = 4 * kPanelAlign;

void forward(const Build& build, const Problem& p, int threads) {
  const int64_t words = build.words_per_row(p), stats = 3 * p.pitch;
  const int64_t slices = ceil_div(p.vocab, kJobCols), bands = ceil_div(p.pitch, kJobRows);
  const auto packed = allocate<uint32_t>(p.pitch * words);
  const auto scratch = allocate<uint32_t>(threads * kBlockCols * words);
  const auto partials = allocate<float>(slices * stats);

  in_parallel(p.pitch / kRowAlign, threads, [&](int64_t job, int) { build.pack(p, job * kRowAlign, packed.get()); });
  in_parallel(slices * bands, threads, [&](int64_t job, int thread) {
    const int64_t slice = job % slices, row = job / slices * kJobRows, col = slice * kJobCols;
    const Job part{row, std::min(row + kJobRows, p.pitch), col, std::min(col + kJobCols, p.vocab),
                   &partials[slice * stats]};
    build.run(p, part, packed.get(), &scratch[thread * kBlockCols * words]);
  });

  std::vector<double> merged(partials.get(), partials.get() + stats);
  for (int64_t slice = 1; slice < slices; ++slice) {
    const float* partial = &partials[slice * stats];
    for (int64_t i = 0; i < p.pitch; ++i) merged[i] = std::max<double>(merged[i], partial[i]);
    for (int64_t i = p.pitch; i < stats; ++i) merged[i] += partial[i];
  }
  std::copy(merged.begin(), merged.end(), p.sums);
}

auto zeros(int64_t count) {
  auto words = allocate<uint32_t>(count);
  std::fill_n(words.get(), count, 0);
  return words;
}

void backward(const Build& build, const Backward& p, int threads) {
  const int64_t each = build.values_per_word(p);
  const int64_t padded_width = ceil_div(p.width, kPanelAlign) * kPanelAlign;
  const int64_t token_blocks = ceil_div(p.pitch, kBlockCols);
  const auto hidden = zeros(padded_width * p.pitch / each);
  const auto weight = zeros(padded_width * kSlabCols / each);
  const auto by_column = zeros(kSlabCols * (p.pitch / each + kSkew));
  const auto by_token = zeros(token_blocks * kBlockCols * kSlabCols / each);
  Slab slab{0, 0, hidden.get(), weight.get(), by_column.get(), by_token.get()};
  if (p.grad_weight)
    in_parallel(p.pitch / kRowAlign, threads, [&](int64_t job, int) { build.pack_hidden(p, slab, job * kRowAlign); });

  const int64_t bands = ceil_div(p.width, kJobWidth);
  const int64_t hidden_blocks = p.grad_hidden ? ceil_div(p.rows, kBlockCols) : 0;
  for (; slab.col < p.vocab; slab.col += kSlabCols) {
    slab.cols = std::min(kSlabCols, p.vocab - slab.col);
    const int64_t blocks = ceil_div(slab.cols, kBlockCols);
    in_parallel(blocks, threads, [&](int64_t job, int) { build.pack_block(p, slab, job * kBlockCols); });

    const int64_t weight_jobs = p.grad_weight ? blocks * bands : 0;
    in_parallel(weight_jobs + hidden_blocks * bands, threads, [&](int64_t job, int) {
      const bool for_weight = job < weight_jobs;
      const int64_t place = for_weight ? job : job - weight_jobs;
      const int64_t count = for_weight ? blocks : hidden_blocks;
      const int64_t begin = place / count * kJobWidth;
      const auto multiply = for_weight ? build.weight_gradient : build.hidden_gradient;
      multiply(p, slab, place % count * kBlockCols, begin, std::min(begin + kJobWidth, p.width));
    });
  }
}

// Applies to the whole huge pages within a buffer.
[[maybe_unused]] void advise(void* buffer, int64_t bytes, int advice) {
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t at = reinterpret_cast<uintptr_t>(buffer);
  const uintptr_t begin = (at + kHuge - 1) / kHuge * kHuge, end = (at + bytes) / kHuge * kHuge;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, advice);
}

}  // namespace

// The named build, or null if this CPU cannot run it.
extern "C" const Build* arl_build(const char* name) {
  const std::string_view wanted = name;
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (wanted == "avx512_bf16" && avx512 && __builtin_cpu_supports("avx512bf16")) return &arl_avx512_bf16;
  if (wanted == "avx512" && avx512) return &arl_avx512;
  if (wanted == "avx2" && avx2) return &arl_avx2;
#endif
  return wanted == "portable" ? &arl_portable : nullptr;
}

// Each needs at least one row and one column.
extern "C" bool arl_head_forward(const Build* build, const Problem* problem, int threads) {
  return guarded(forward, build, problem, threads);
}

extern "C" bool arl_head_backward(const Build* build, const Backward* problem, int threads) {
  return guarded(backward, build, problem, threads);
}

// Asks for huge pages under a buffer that is not yet touched. Small pages cost a fault every 4 KiB.
extern "C" void arl_prefer_huge_pages([[maybe_unused]] void* buffer, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  advise(buffer, bytes, MADV_HUGEPAGE);
#endif
}

// Lets the system take a buffer's pages if memory runs short. Until it does, writing to them again costs no fault.
extern "C" void arl_offer_pages([[maybe_unused]] void* buffer, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_FREE
  advise(buffer, bytes, MADV_FREE);
#endif
}
