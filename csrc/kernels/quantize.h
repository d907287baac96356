// Rounding float weights to a block format, one output in each lane.
#pragma once

#include "blocks.h"

namespace foredraft::FOREDRAFT_ISA {

FOREDRAFT_INLINE Floats reciprocal_or_zero(Floats value) { return abs(value) > 1e-30f ? 1.f / value : Floats{}; }

// Rounds to the nearest f16 in place, and returns its bits. What is too large becomes NaN.
FOREDRAFT_INLINE Bits round_to_f16(Floats& value) {
  const Bits sign = (Bits)value >> 16 & 0x8000, rounded = ((Bits)(abs(value) * 0x1p-112f) + 0x1000) >> 13;
  const Bits bits = (rounded < 0x7c00 ? rounded : Bits{} + 0x7e00) | sign;
  const Shorts narrowed = __builtin_convertvector(bits, Shorts);
  value = load_f16(&narrowed);
  return bits;
}

// Weights are about scale * code - minimum.
struct Fit {
  Floats scale, minimum, error;

  FOREDRAFT_INLINE void keep_if_better(const Fit& other) {
    const Ints better = other.error < error;
    scale = better ? other.scale : scale, minimum = better ? other.minimum : minimum;
    error = better ? other.error : error;
  }
};

template <class F>
FOREDRAFT_INLINE Ints nearest_code(Floats value, Floats inverse_scale, Floats shift) {
  return round_within(multiply_add(value, inverse_scale, shift), -F::kSpec.zero,
                      (1 << F::kSpec.bits) - 1 - F::kSpec.zero);
}

// The sums from which the squared error of any scale and minimum follows, once the codes are chosen.
template <class F>
struct Moments {
  static constexpr Index kSize = F::kSpec.span;
  const Floats* values;
  const float* importance;
  Floats weighted[kSize], total{}, value{}, code, code_square, product;

  FOREDRAFT_INLINE Moments(const Floats* values, const float* importance) : values(values), importance(importance) {
    for (Index i = 0; i < kSize; i++)
      weighted[i] = values[i] * importance[i], total += importance[i], value += weighted[i];
  }

  FOREDRAFT_INLINE void round_with(Floats scale, Floats minimum) {
    const Floats inverse = reciprocal_or_zero(scale), shift = minimum * inverse;
    code = code_square = product = Floats{};
    _Pragma("GCC unroll 4") for (Index i = 0; i < kSize; i++) {
      const Floats rounded = to_floats(nearest_code<F>(values[i], inverse, shift)), counted = rounded * importance[i];
      code += counted, code_square = multiply_add(counted, rounded, code_square);
      product = multiply_add(rounded, weighted[i], product);
    }
  }

  // Less the values' own squares, which are the same for every fit.
  FOREDRAFT_INLINE Fit judged(Floats scale, Floats minimum) const {
    return {scale, minimum,
            scale * (scale * code_square - 2.f * product) + minimum * (minimum * total + 2.f * (value - scale * code))};
  }

  // By least squares. A minimum cannot be negative.
  FOREDRAFT_INLINE Fit best_for_codes() const {
    const Floats plain = product * reciprocal_or_zero(code_square);
    if constexpr (!F::kSpec.minimum) return judged(plain, Floats{});
    const Floats scale = (total * product - code * value) * reciprocal_or_zero(total * code_square - code * code);
    const Floats minimum = (scale * code - value) * reciprocal_or_zero(total);
    const Ints usable = (minimum > 0) & (scale >= 0);
    return judged(usable ? scale : plain, usable ? minimum : Floats{});
  }
};

// Tries a few grids that clip the span's ends more or less, each refitted to the codes that it gives.
template <class F>
FOREDRAFT_INLINE Fit fit_span(Moments<F>& moments) {
  Floats low{}, high{};
  for (Index i = 0; i < F::kSpec.span; i++) low = min(low, moments.values[i]), high = max(high, moments.values[i]);
  Fit best{{}, {}, splat(__builtin_inff())};
  const auto attempt = [&](Floats scale, Floats minimum) FOREDRAFT_LAMBDA {
    moments.round_with(scale, minimum);
    best.keep_if_better(moments.best_for_codes());
  };
  if constexpr (F::kSpec.minimum) {
    constexpr float kClipped[][2] = {{0, 0}, {0.4f, 0}, {0, 0.4f}, {0.4f, 0.4f}, {-0.2f, 0.2f}, {0.2f, -0.2f}};
    for (const auto& [below, above] : kClipped) {
      const Floats scale = (high - low) / ((1 << F::kSpec.bits) - 1 + below + above);
      attempt(scale, -low - below * scale);
    }
  } else {
    constexpr float kBeyond[] = {0, -0.6f, 0.4f};
    for (float beyond : kBeyond) attempt((high > -low ? high : low) / (-F::kSpec.zero - beyond), Floats{});
  }
  return best;
}

template <class F>
FOREDRAFT_INLINE void write_codes(const Floats* values, Index count, Floats scale, Floats minimum, Bits* steps) {
  const Floats inverse = reciprocal_or_zero(scale), shift = minimum * inverse;
  for (Index step = 0; step < count / 4; step++) {
    steps[step] = Bits{};
    for (uint32_t i = 0; i < 4; i++)
      steps[step] |= ((Bits)(nearest_code<F>(values[4 * step + i], inverse, shift) + F::kOffset) & 0xff) << 8 * i;
  }
}

inline void quantize(const Floats (&values)[kGroup], const float*, Index, Block<Q8_0>& block) {
  Floats peak{}, poison{};
  for (const Floats& value : values) peak = max(peak, abs(value)), poison += value * 0.f;
  Floats scale = peak / 127.f + poison;
  block.scale = round_to_f16(scale);
  write_codes<Q8_0>(values, kGroup, scale, Floats{}, block.codes[0]);
}

// Only the first `groups` are read and written.
template <class F>
void quantize(const Floats (&values)[8 * kGroup], const float* importance, Index groups, Block<F>& block) {
  constexpr Index kSpan = F::kSpec.span;
  constexpr float kTop = F::kSpec.minimum ? 63 : 127, kBottom = F::kSpec.minimum ? 0 : -127;
  const Index spans = groups * F::kSpans;
  Fit fits[8 * F::kSpans];
  Floats scale{}, minimum{}, poison{};
  for (Index span = 0; span < spans; span++) {
    Moments<F> moments(values + span * kSpan, importance + span * kSpan);
    fits[span] = fit_span(moments);
    scale = max(scale, abs(fits[span].scale)), minimum = max(minimum, fits[span].minimum);
    poison += moments.value * 0.f;
  }
  scale = scale / kTop + poison, minimum /= kTop;
  block.scale = round_to_f16(scale), block.minimum = round_to_f16(minimum) ^ 0x8000;

  for (Bits& subscales : block.subscales) subscales = Bits{};
  const Floats inverse_scale = reciprocal_or_zero(scale), inverse_minimum = reciprocal_or_zero(minimum);
  for (Index span = 0; span < spans; span++) {
    const Fit& fit = fits[span];
    const Ints subscale = round_within(fit.scale * inverse_scale, kBottom, kTop);
    const Floats rounded = to_floats(subscale) * scale;
    const uint32_t shift = span % 4 * 8;
    block.subscales[span / 4] |= ((Bits)subscale & 0xff) << shift;
    Ints subminimum{};
    if constexpr (F::kSpec.minimum) {
      // Rounding the scale would move the whole grid. This keeps the point that stands for zero where it was.
      const Floats moved = fit.minimum * (fit.scale > 1e-30f && rounded > 0 ? rounded / fit.scale : splat(1.f));
      subminimum = round_within(moved * inverse_minimum, 0, kTop);
      block.subscales[F::kSubscaleVectors + span / 4] |= (Bits)subminimum << shift;
    }
    write_codes<F>(values + span * kSpan, kSpan, rounded, to_floats(subminimum) * minimum,
                   block.codes[span / F::kSpans] + span % F::kSpans * kSpan / 4);
  }
}

}  // namespace foredraft::FOREDRAFT_ISA
