// The kernels of layers.h. setup.py compiles this file once per instruction set, with the macros that head_simd.cpp
// lists. It exports the table BUILD_float32, and with PAIRS also BUILD_bfloat16.
//
// Use no standard templates here: the linker would share one copy between instruction sets.
#include "layers.h"

#include "decode_simd.h"
#include "product_simd.h"
#include "rowwise_simd.h"

namespace {

template <class T>
constexpr Kernels kKernels = {sizeof(T), pack<T>, multiply<T>, attend<T>, norm<T>, gate<T>, rotate<T>};

}  // namespace

#define JOINED(build, type) build##_##type
#define TABLE(build, type) JOINED(build, type)

extern "C" const Kernels TABLE(BUILD, float32) = kKernels<float>;
#ifdef PAIRS
extern "C" const Kernels TABLE(BUILD, bfloat16) = kKernels<Bfloat16>;
#endif
