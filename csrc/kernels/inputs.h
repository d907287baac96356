// One group of one input row, in the form that a format's tile reads.
#pragma once

#include "blocks.h"

namespace foredraft::FOREDRAFT_ISA {

// The largest magnitude, or NaN if any value is not finite: rounding must not hide one.
template <Index Vectors>
FOREDRAFT_INLINE float peak_of(const Floats (&values)[Vectors]) {
  Ints peaks{};
  for (const Floats& value : values) peaks = max(peaks, (Ints)abs(value));  // as integers, NaN is the largest
  const int32_t bits = fold(peaks, [](auto a, auto b) { return max(a, b); });
  const float peak = load<float>(&bits);
  return peak + peak * 0.f;
}

inline void pack_fixed(const Floats (&values)[kFixed16Group / kLanes], Fixed16::Input& packed) {
  const float peak = peak_of(values), unit = peak > 1e-30f ? 1 / peak : 0;
  Floats squares{};
  for (const Floats& value : values) squares = multiply_add(value * unit, value * unit, squares);
  const float top = min(32767.f, Fixed16::kInputNorm / __builtin_sqrtf(max(sum_lanes(squares), 1.f)));
  for (Index i = 0; i < kFixed16Group / kLanes; i++)
    store(packed.values + i * kLanes,
          __builtin_convertvector(round_within(values[i] * (unit * top), -top, top), Shorts));
  packed.scale = peak / top;
}

template <class F>
FOREDRAFT_INLINE void pack_for_blocks(const Floats (&values)[kGroup / kLanes], float unit, typename F::Input& packed) {
  constexpr float kTop = F::kWideInputs ? 127 * 256 : 127;  // whatever is exact in 8 bits stays so in 16
  const float peak = peak_of(values), factor = peak > 1e-30f ? kTop / peak : 0;
  packed.scale = peak * (unit / kTop);
  Ints totals[F::kRuns] = {};
  FOREDRAFT_UNROLL
  for (Index i = 0; i < kGroup / kLanes; i++) {
    const Ints rounded = round_within(values[i] * factor, -kTop, kTop);
    totals[i * kLanes * F::kRuns / kGroup] += rounded;
    if constexpr (F::kWideInputs) {
      store_as_i16_pairs(packed.values + i * kLanes, rounded);
    } else {
      store_as_i8(packed.values + i * kLanes, rounded);
    }
  }
  int32_t sums[F::kSpans] = {};
  FOREDRAFT_UNROLL
  for (Index run = 0; run < F::kRuns; run++) {
    // A narrow sum's halves take each step's first two products and its last two. They may wrap round and come back.
    const auto four = fold_to_four(totals[run], [](auto a, auto b) { return a + b; });
    const int32_t first = four[0] + four[1], last = four[2] + four[3];
    const uint32_t halves = uint16_t(-F::kOffset * first) | uint32_t(-F::kOffset * last) << 16;
    packed.corrections[run] = F::kNarrowSums ? int32_t(halves) : -F::kOffset * (first + last);
    sums[run * F::kSpans / F::kRuns] += first + last;
  }
  for (Index span = 0; span < F::kSpans; span++) packed.sums[span] = float(sums[span]) * packed.scale;
}

// `count` values are left in the row. `unit` is the matrix's.
template <class F>
FOREDRAFT_INLINE void pack_input(const float* in, Index count, float unit, typename F::Input& packed) {
  Floats values[F::kDepth / kLanes];
  FOREDRAFT_UNROLL
  for (Index i = 0; i < F::kDepth; i += kLanes)
    values[i / kLanes] = count >= F::kDepth ? load<Floats>(in + i)
                         : count > i        ? load_some(in + i, count - i)
                                            : Floats{};
  if constexpr (F::kKind == Kind::kBlocks) {
    pack_for_blocks<F>(values, unit, packed);
  } else if constexpr (F::kKind == Kind::kFixed) {
    pack_fixed(values, packed);
  } else {
    __builtin_memcpy(packed.values, values, sizeof values);
  }
}

}  // namespace foredraft::FOREDRAFT_ISA
