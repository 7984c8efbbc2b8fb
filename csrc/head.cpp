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

// Asks for huge pages under a buffer that is not yet touched. Small pages cost a fault every 4 KiB.
extern "C" void arl_prefer_huge_pages([[maybe_unused]] void* buffer, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t at = reinterpret_cast<uintptr_t>(buffer);
  const uintptr_t begin = (at + kHuge - 1) / kHuge * kHuge, end = (at + bytes) / kHuge * kHuge;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}
