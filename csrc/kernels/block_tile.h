// The tile for the block formats. A run's integer products are exact, and the float chain has one link for each run.
#pragma once

#include "blocks.h"
#include "tile.h"

namespace foredraft::FOREDRAFT_ISA {

// Adds one group's products to `sums`. weigh(dot, run, half) turns a run's integer sum into floats.
template <class F, int Rows, class Weigh>
FOREDRAFT_INLINE void add_group(const std::byte* codes, Index plane_bytes, Bits codebook, uintptr_t ahead,
                                Index ahead_step, const typename F::Input* inputs, float* sums, Weigh weigh) {
  constexpr Index kRunSteps = kSteps / F::kRuns, kParts = F::kWideInputs ? 2 : 1;
  constexpr Index kFetches = F::kPlanes * ((F::kPlaneBytes + kCacheLine - 1) / kCacheLine);
  FOREDRAFT_UNROLL
  for (Index run = 0; run < F::kRuns; run++) {
    Ints dots[Rows][2];
    FOREDRAFT_UNROLL
    for (int row = 0; row < Rows; row++)
      dots[row][0] = dots[row][1] = splat(F::kOffset ? inputs[row].corrections[run] : 0);
    FOREDRAFT_UNROLL
    for (Index step = run * kRunSteps; step < (run + 1) * kRunSteps; step++) {
      for (Index fetch = step * kFetches / kSteps; fetch < (step + 1) * kFetches / kSteps; fetch++)
        prefetch(ahead + fetch % F::kPlanes * plane_bytes + fetch / F::kPlanes * ahead_step);
      FOREDRAFT_UNROLL
      for (Index part = 0; part < kParts; part++) {
        const auto weights = [&](Index half) FOREDRAFT_LAMBDA {
          const Bits bytes = F::step(codes, plane_bytes, step, half, codebook);
          return (Ints)(!F::kWideInputs ? bytes : part ? (Bits)((HalfBits)bytes >> 8) : bytes & 0x00ff00ffu);
        };
        const auto dot = F::kWideInputs ? dot_i16 : dot_bytes;
        Ints left_weights = weights(0), right_weights = weights(1);
        pin(left_weights), pin(right_weights);
        FOREDRAFT_UNROLL
        for (int row = 0; row < Rows; row++) {
          const Ints input = splat(load<int32_t>(inputs[row].values + 4 * step + 2 * part));
          Ints left = dot(dots[row][0], left_weights, input), right = dot(dots[row][1], right_weights, input);
          pin(left), pin(right);
          dots[row][0] = left, dots[row][1] = right;
        }
      }
    }
    FOREDRAFT_UNROLL
    for (int row = 0; row < Rows; row++) {
      const Floats input_scale = splat(inputs[row].scale);
      FOREDRAFT_UNROLL
      for (int half = 0; half < 2; half++) {
        float* sum = sums + row * kPanel + half * kLanes;
        store(sum, multiply_add(weigh(dots[row][half], run, half), input_scale, load<Floats>(sum)));
      }
    }
  }
}

// A block of one group.
template <class F, int Rows, class AddGroup>
FOREDRAFT_INLINE void add_small_block(const std::byte* header, const typename F::Input* inputs, float* sums,
                                      AddGroup add) {
  add(0, sums, [&](Ints dot, Index, Index half) FOREDRAFT_LAMBDA {
    return to_floats(F::kNarrowSums ? dot_i16(Ints{}, dot, splat(0x00010001)) : dot) * F::scale(header, half);
  });
  FOREDRAFT_UNROLL
  for (Index half = 0; half < (F::kSpec.minimum ? 2 : 0); half++) {
    const Floats minimum = F::minimum(header, half);
    FOREDRAFT_UNROLL
    for (int row = 0; row < Rows; row++) {
      float* sum = sums + row * kPanel + half * kLanes;
      store(sum, multiply_add(minimum, splat(inputs[row].sums[0]), load<Floats>(sum)));
    }
  }
}

// A block with subscales. Narrow sums must be widened by a multiply anyway, and that applies the subscale for nothing.
template <class F, int Rows, class AddGroup>
FOREDRAFT_INLINE void add_large_block(const std::byte* header, Index groups, const typename F::Input* inputs,
                                      float* sums, AddGroup add) {
  std::conditional_t<F::kNarrowSums, Ints, Floats> subscales[F::kBlockGroups * F::kSpans][2];
  FOREDRAFT_UNROLL
  for (Index span = 0; span < F::kBlockGroups * F::kSpans; span++) {
    FOREDRAFT_UNROLL
    for (Index half = 0; half < 2; half++) {
      if constexpr (F::kNarrowSums) {
        subscales[span][half] =
            twice_as_i16<F::kSpec.subscale_bits == 8>(F::subscales(header, span / 4, half), span % 4);
      } else {
        subscales[span][half] = F::subscale(header, span, half);
      }
    }
  }
  alignas(kVectorBytes) float unscaled[Rows * kPanel];
  FOREDRAFT_UNROLL
  for (Index i = 0; i < 2 * Rows; i++) store(unscaled + i * kLanes, Floats{});
  _Pragma("GCC unroll 1") for (Index group = 0; group < groups; group++) {
    if constexpr (Rows > 2) keep_in_memory(unscaled);  // the registers are all needed for the integer sums
    add(group, unscaled, [&](Ints dot, Index run, Index half) FOREDRAFT_LAMBDA {
      const auto subscale = subscales[group * F::kSpans + run * F::kSpans / F::kRuns][half];
      if constexpr (F::kNarrowSums) {
        return to_floats(dot_i16(Ints{}, dot, subscale));
      } else {
        return to_floats(dot) * subscale;
      }
    });
  }

  Floats totals[Rows][2];
  FOREDRAFT_UNROLL
  for (int row = 0; row < Rows; row++) {
    FOREDRAFT_UNROLL
    for (Index half = 0; half < 2; half++) {
      const Index at = row * kPanel + half * kLanes;
      totals[row][half] = multiply_add(load<Floats>(unscaled + at), F::scale(header, half), load<Floats>(sums + at));
    }
  }
  FOREDRAFT_UNROLL
  for (Index span = 0; span < (F::kSpec.minimum ? F::kBlockGroups * F::kSpans : 0); span++) {
    if (span / F::kSpans == groups) break;
    const Floats left = F::subminimum(header, span, 0) * F::minimum(header, 0);
    const Floats right = F::subminimum(header, span, 1) * F::minimum(header, 1);
    FOREDRAFT_UNROLL
    for (int row = 0; row < Rows; row++) {
      const Floats sum = splat(inputs[span / F::kSpans * Rows + row].sums[span % F::kSpans]);
      totals[row][0] = multiply_add(left, sum, totals[row][0]),
      totals[row][1] = multiply_add(right, sum, totals[row][1]);
    }
  }
  FOREDRAFT_UNROLL
  for (int row = 0; row < Rows; row++)
    store(sums + row * kPanel, totals[row][0]), store(sums + row * kPanel + kLanes, totals[row][1]);
}

template <class F, int Rows>
void multiply_blocks(const Tile& tile) {
  constexpr Index kHeadersAhead = 1024;
  const Index groups = tile.groups, ahead_step = tile.ahead_step, plane_bytes = tile.plane_bytes;
  const Bits codebook = F::kSpec.codebook_peak ? load<Bits>(tile.codebook) : Bits{};
  const std::byte *const codes = tile.weights, *header = tile.scales;
  const uintptr_t ahead = tile.ahead;
  float* const sums = tile.sums;
  const auto* inputs = static_cast<const typename F::Input*>(tile.inputs);
  for (Index first = 0; first < groups; first += F::kBlockGroups) {
    FOREDRAFT_UNROLL
    for (Index byte = 0; byte < F::kHeaderBytes; byte += kCacheLine)
      prefetch(reinterpret_cast<uintptr_t>(header) + kHeadersAhead + byte);
    const auto add = [&](Index group, float* to, auto weigh) FOREDRAFT_LAMBDA {
      const size_t offset = (first + group) * F::kPlaneBytes;
      add_group<F, Rows>(codes + offset, plane_bytes, codebook, ahead + offset * ahead_step / kCacheLine, ahead_step,
                         inputs + group * Rows, to, weigh);
    };
    if constexpr (F::kBlockGroups == 1) {
      add_small_block<F, Rows>(header, inputs, sums, add);
    } else {
      add_large_block<F, Rows>(header, min(groups - first, F::kBlockGroups), inputs, sums, add);
    }
    header += F::kHeaderBytes, inputs += min(groups - first, F::kBlockGroups) * Rows;
  }
}

}  // namespace foredraft::FOREDRAFT_ISA
