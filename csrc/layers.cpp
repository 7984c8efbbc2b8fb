// The C entry points of the kernels in layers.h. They cut the work into jobs, and spread those over threads.
#include "layers.h"

#include "jobs.h"

namespace {

constexpr int64_t kWordBytes = 4;
constexpr int64_t kBlockWords = 1 << 17;  // of panels that stay in L2 while the broadcast matrix passes by
// The words summed at a time. Less depth makes room for more panels, which a costly broadcast matrix needs.
constexpr int64_t kDepthInPlace = 2048, kDepthCopied = 256;

int64_t round_up(int64_t size, int64_t multiple) { return ceil_div(size, multiple) * multiple; }

// The size of equal parts that are at most `limit`, which is a multiple of `multiple`.
int64_t even_part(int64_t total, int64_t limit, int64_t multiple) {
  return round_up(ceil_div(total, ceil_div(total, limit)), multiple);
}

Matrix part_of(Matrix whole, int64_t first_line, int64_t most_lines, int64_t first_depth, int64_t element_bytes) {
  const int64_t offset = first_line * whole.line_stride + first_depth * whole.depth_stride;
  whole.data = static_cast<const char*>(whole.data) + offset * element_bytes;
  whole.lines = std::min(most_lines, whole.lines - first_line);
  return whole;
}

void multiply(const Kernels& kernels, const Product& p, int threads) {
  // In a layer's forward pass this packs the tokens, and reads the weight where it is.
  const bool transposed = p.right.depth_stride == 1;
  const Matrix& broadcast = transposed ? p.right : p.left;
  const Matrix& packed = transposed ? p.left : p.right;
  const int64_t bytes = kernels.element_bytes, per_word = kWordBytes / bytes;
  const int64_t out_bytes = p.out_is_float32 ? sizeof(float) : bytes;

  int64_t words = ceil_div(p.depth, per_word);
  if (p.out_is_float32)  // bf16 would round the partial sums
    words = even_part(words, broadcast.depth_stride == 1 ? kDepthInPlace : kDepthCopied, 1);
  const int64_t most_lines = std::max(kMostPanel, kBlockWords / words / kMostPanel * kMostPanel);
  const int64_t block_lines = even_part(packed.lines, most_lines, kMostPanel);
  const int64_t blocks = ceil_div(packed.lines, block_lines);
  // Few bands, since each packs its block anew, and a thread fetches ahead only within its own.
  const int64_t wanted_bands = blocks % threads == 0 ? 1 : threads;
  const int64_t band_lines = round_up(ceil_div(broadcast.lines, wanted_bands), kMostPanel);
  const int64_t bands = ceil_div(broadcast.lines, band_lines);

  const int64_t scratch_words = (block_lines + kMostPanel) * words;
  const auto scratch = allocate<uint32_t>(threads * scratch_words);
  in_parallel(blocks * bands, threads, [&](int64_t job, int thread) {
    const int64_t first_packed = job / bands * block_lines, first_broadcast = job % bands * band_lines;
    const int64_t row = transposed ? first_packed : first_broadcast, col = transposed ? first_broadcast : first_packed;
    uint32_t* panels = &scratch[thread * scratch_words];
    for (int64_t done = 0; done < p.depth; done += words * per_word) {
      const Block block{part_of(broadcast, first_broadcast, band_lines, done, bytes),
                        part_of(packed, first_packed, block_lines, done, bytes),
                        static_cast<char*>(p.out) + (row * p.right.lines + col) * out_bytes,
                        p.right.lines,
                        std::min(words * per_word, p.depth - done),
                        p.out_is_float32 != 0,
                        p.adds || done > 0,
                        transposed};
      kernels.pack(block.packed, block.depth, panels);
      kernels.multiply(block, panels, panels + block_lines * words);
    }
  });
}

void attend(const Kernels& kernels, const Attention& p, int threads) {
  const int64_t each = p.heads / p.kv_heads * p.pitch;
  const auto scores = allocate<float>(threads * each);
  in_parallel(p.tokens * p.kv_heads, threads, [&](int64_t job, int thread) {
    kernels.attend(p, job % p.tokens, job / p.tokens, &scores[thread * each]);
  });
}

template <auto kernel, class Problem>
void in_bands(const Kernels& kernels, const Problem& p, int threads) {
  in_parallel(ceil_div(p.rows, kBandRows), threads, [&](int64_t band, int) {
    (kernels.*kernel)(p, band * kBandRows, std::min(band * kBandRows + kBandRows, p.rows));
  });
}

}  // namespace

// Each returns false if memory ran out. No size may be 0.
extern "C" bool arl_multiply(const Kernels* kernels, const Product* problem, int threads) {
  return guarded(multiply, kernels, problem, threads);
}

extern "C" bool arl_attend(const Kernels* kernels, const Attention* problem, int threads) {
  return guarded(attend, kernels, problem, threads);
}

extern "C" bool arl_norm(const Kernels* kernels, const Norm* problem, int threads) {
  return guarded(in_bands<&Kernels::norm, Norm>, kernels, problem, threads);
}

extern "C" bool arl_gate(const Kernels* kernels, const Gate* problem, int threads) {
  return guarded(in_bands<&Kernels::gate, Gate>, kernels, problem, threads);
}

extern "C" bool arl_rotate(const Kernels* kernels, const Rotation* problem, int threads) {
  return guarded(in_bands<&Kernels::rotate, Rotation>, kernels, problem, threads);
}

extern "C" bool arl_is_amd() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}
