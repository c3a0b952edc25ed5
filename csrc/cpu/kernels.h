// All kernels, for one instruction set. The including file defines:
//   FASTTOK_ISA      the namespace
//   FASTTOK_TARGET   the compiler's name for the instructions, unless they are the baseline
//   FASTTOK_LANES    floats in a vector
//   FASTTOK_VECTORS  vectors across a tile
//   FASTTOK_FMA      a * b + c
//   FASTTOK_MAX      a > b ? a : b

// Everything shared comes before the target is switched. Otherwise the linker could give code that
// runs on any processor a copy of an inline function with the wider instructions in it.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "../rotation.h"
#include "forms.h"
#include "kernel.h"

#define FASTTOK_INLINE_LAMBDA __attribute__((always_inline))
#define FASTTOK_INLINE inline FASTTOK_INLINE_LAMBDA
#define FASTTOK_PRAGMA_TEXT(text) _Pragma(#text)
#define FASTTOK_PRAGMA(text) FASTTOK_PRAGMA_TEXT(text)
#define FASTTOK_UNROLL FASTTOK_PRAGMA(GCC unroll 16)
#define FASTTOK_EACH(i) FASTTOK_UNROLL for (int i = 0; i < kCount; ++i)

#if defined(FASTTOK_TARGET) && defined(__clang__)
FASTTOK_PRAGMA(clang attribute push(__attribute__((target(FASTTOK_TARGET))), apply_to = function))
#elif defined(FASTTOK_TARGET)
FASTTOK_PRAGMA(GCC target(FASTTOK_TARGET))
#endif

namespace fasttok::cpu::FASTTOK_ISA {
namespace {

constexpr int kLanes = FASTTOK_LANES, kVectors = FASTTOK_VECTORS;

// clang-format off
#include "simd.h"
#include "microkernel.h"
#include "transforms.h"
#include "epilogue.h"
#include "packed.h"
#include "product.h"
#include "prologue.h"
#include "conv.h"
#include "recurrence.h"
#include "attention.h"
#include "framewise.h"
// clang-format on

template <class OpKernel, class OpKind>
Kernel* make_if(const Plan& plan, const Op& op, ThreadPool& pool) {
  const OpKind* kind = std::get_if<OpKind>(&op);
  return kind ? new OpKernel(plan, *kind, pool) : nullptr;
}

}  // namespace

std::unique_ptr<Kernel> make_kernel(const Plan& plan, const Op& op, ThreadPool& pool) {
  for (auto make : {make_if<ProductKernel, Product>, make_if<NormKernel, Norm>,
                    make_if<AttentionKernel, Attention>, make_if<UpsampleKernel, Upsample>,
                    make_if<PickKernel, Pick>, make_if<GatherKernel, Gather>,
                    make_if<ConvKernel, Conv>, make_if<RecurrenceKernel, Recurrence>}) {
    if (Kernel* kernel = make(plan, op, pool)) return std::unique_ptr<Kernel>(kernel);
  }
  throw std::invalid_argument("the CPU engine has no kernel for an operation of the plan");
}

}  // namespace fasttok::cpu::FASTTOK_ISA

#if defined(FASTTOK_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
