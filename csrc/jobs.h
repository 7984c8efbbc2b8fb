// What the libraries' entry points share: scratch memory, and threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <system_error>
#include <thread>
#include <vector>

// The OpenMP runtime that torch loaded, or null. Its threads are already waiting, and new ones would compete with them.
extern "C" __attribute__((weak)) void GOMP_parallel(void (*)(void*), void*, unsigned threads, unsigned flags);

namespace {

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T>
auto allocate(int64_t count) {
  void* memory = std::aligned_alloc(64, ceil_div(count * sizeof(T) + 1, 64) * 64);
  if (!memory) throw std::bad_alloc();
  return std::unique_ptr<T[], void (*)(void*)>(static_cast<T*>(memory), std::free);
}

// Calls work(job, thread) once for each job.
template <class Work>
void in_parallel(int64_t jobs, int threads, Work work) {
  std::atomic<int64_t> next{0};
  const auto drain = [&](int thread) {
    for (int64_t job; (job = next++) < jobs;) work(job, thread);
  };
  if (threads > 1 && jobs > 1 && GOMP_parallel) {
    std::atomic<int> seats{0};
    auto join = [&] { drain(seats++); };
    GOMP_parallel([](void* call) { (*static_cast<decltype(join)*>(call))(); }, &join, threads, 0);
    return;
  }
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    for (int thread = 1; thread < std::min<int64_t>(threads, jobs); ++thread) helpers.emplace_back(drain, thread);
  } catch (const std::system_error&) {  // at the process's thread limit, those that started do all the jobs
  }
  drain(0);
  for (std::thread& helper : helpers) helper.join();
}

// Returns false if memory ran out.
template <class Build, class Arguments>
bool guarded(void (*work)(const Build&, const Arguments&, int), const Build* build, const Arguments* p, int threads) {
  try {
    work(*build, *p, threads);
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

}  // namespace
