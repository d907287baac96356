// The tile for the block formats. A run's integer products are exact, and the float chain has one link for each run.
#pragma once

#include "blocks.h"
#include "tile.h"

namespace foredraft::FOREDRAFT_ISA {

// Of one run of one row: what multiplies its products, and its span's sum, which a minimum multiplies.
struct InputScales {
  Floats scale, sum;
};

// Adds one group's products to `sums`. link(sum, dot, input, run, half) gives a sum with a run's integer sum added.
template <class F, int Rows, class Link>
FOREDRAFT_INLINE void add_group(const std::byte* codes, Index plane_bytes, Bits codebook, uintptr_t ahead,
                                Index ahead_step, const typename F::Input* inputs, float* sums, Link link) {
  constexpr Index kRunSteps = kSteps / F::kRuns, kParts = F::kWideInputs ? 2 : 1;
  constexpr Index kFetches = F::kPlanes * ((F::kPlaneBytes + kCacheLine - 1) / kCacheLine);
  // Sums that start from a correction need more registers. So the longest bands go through a run in two turns, and its
  // unpacked weights are kept between them. On Zen 5, that saves up to a fifth.
  constexpr int kTurns = F::kOffset && F::kMaxRows > 8 && Rows > 6 ? 2 : 1;
  FOREDRAFT_UNROLL
  for (Index run = 0; run < F::kRuns; run++) {
    Ints weights[kRunSteps][kParts][2];
    FOREDRAFT_UNROLL
    for (int turn = 0; turn < kTurns; turn++) {
      const int first = Rows * turn / kTurns, last = Rows * (turn + 1) / kTurns;
      Ints dots[Rows][2];
      FOREDRAFT_UNROLL
      for (int row = first; row < last; row++)
        dots[row][0] = dots[row][1] = splat(F::kOffset ? inputs[row].corrections[run] : 0);
      FOREDRAFT_UNROLL
      for (Index step = run * kRunSteps; step < (run + 1) * kRunSteps; step++) {
        if (step % kTurns == turn)
          for (Index fetch = step * kFetches / kSteps; fetch < (step + 1) * kFetches / kSteps; fetch++)
            prefetch(ahead + fetch % F::kPlanes * plane_bytes + fetch / F::kPlanes * ahead_step);
        FOREDRAFT_UNROLL
        for (Index part = 0; part < kParts; part++) {
          const auto unpack = [&](Index half) FOREDRAFT_LAMBDA {
            const Bits bytes = F::step(codes, plane_bytes, step, half, codebook);
            return (Ints)(!F::kWideInputs ? bytes : part ? (Bits)((HalfBits)bytes >> 8) : bytes & 0x00ff00ffu);
          };
          const auto dot = F::kWideInputs ? dot_i16 : dot_bytes;
          auto& [left_weights, right_weights] = weights[step % kRunSteps][part];
          if (turn == 0) left_weights = unpack(0), right_weights = unpack(1), pin(left_weights), pin(right_weights);
          FOREDRAFT_UNROLL
          for (int row = first; row < last; row++) {
            const Ints input = splat(load<int32_t>(inputs[row].values + 4 * step + 2 * part));
            Ints left = dot(dots[row][0], left_weights, input), right = dot(dots[row][1], right_weights, input);
            pin(left), pin(right);
            dots[row][0] = left, dots[row][1] = right;
          }
        }
      }
      FOREDRAFT_UNROLL
      for (int row = first; row < last; row++) {
        const InputScales input{splat(inputs[row].scale), splat(inputs[row].sums[run * F::kSpans / F::kRuns])};
        FOREDRAFT_UNROLL
        for (int half = 0; half < 2; half++) {
          float* sum = sums + row * kPanel + half * kLanes;
          store(sum, link(load<Floats>(sum), dots[row][half], input, run, half));
        }
      }
      if constexpr (kTurns > 1) keep_in_memory(sums);
    }
  }
}

// Each span's scale and minimum are worked out first, and then the groups add straight to the sums.
template <class F, int Rows, class AddGroup>
FOREDRAFT_INLINE void add_block(const std::byte* header, Index groups, float* sums, AddGroup add) {
  Floats scales[F::kBlockGroups * F::kSpans][2], minimums[F::kBlockGroups * F::kSpans][2];
  FOREDRAFT_UNROLL
  for (Index half = 0; half < 2; half++) {
    const Floats scale = F::scale(header, half), minimum = F::kSpec.minimum ? F::minimum(header, half) : Floats{};
    FOREDRAFT_UNROLL
    for (Index span = 0; span < F::kBlockGroups * F::kSpans; span++) {
      scales[span][half] = F::kSpec.span ? F::subscale(header, span, half) * scale : scale;
      if constexpr (F::kSpec.minimum)
        minimums[span][half] = F::kSpec.span ? F::subminimum(header, span, half) * minimum : minimum;
    }
  }
  _Pragma("GCC unroll 1") for (Index group = 0; group < (F::kBlockGroups == 1 ? 1 : groups); group++) {
    // The registers are all needed for the integer sums.
    if constexpr (Rows > 2) keep_in_memory(sums);
    if constexpr (Rows > 2 && kNarrowByteSums) keep_in_memory(scales), keep_in_memory(minimums);
    add(group, sums, [&](Floats sum, Ints dot, InputScales input, Index run, Index half) FOREDRAFT_LAMBDA {
      const Index span = group * F::kSpans + run * F::kSpans / F::kRuns;
      if constexpr (F::kNarrowSums) dot = dot_i16(Ints{}, dot, splat(0x00010001));
      // One row gains nothing from having the scale early, and would wait for it.
      const Floats scale = Rows == 1 && !F::kSpec.span ? F::scale(header, half) : scales[span][half];
      sum = multiply_add(to_floats(dot) * scale, input.scale, sum);
      if constexpr (F::kSpec.minimum)
        if ((run + 1) * F::kSpans % F::kRuns == 0) sum = multiply_add(minimums[span][half], input.sum, sum);
      return sum;
    });
  }
}

// Narrow sums must be widened by a multiply anyway, and that applies a subscale for nothing.
template <class F, int Rows, class AddGroup>
FOREDRAFT_INLINE void add_narrow_block(const std::byte* header, Index groups, const typename F::Input* inputs,
                                       float* sums, AddGroup add) {
  Ints subscales[F::kBlockGroups * F::kSpans][2];
  FOREDRAFT_UNROLL
  for (Index span = 0; span < F::kBlockGroups * F::kSpans; span++) {
    FOREDRAFT_UNROLL
    for (Index half = 0; half < 2; half++)
      subscales[span][half] = twice_as_i16<F::kSpec.subscale_bits == 8>(F::subscales(header, span / 4, half), span % 4);
  }
  alignas(kVectorBytes) float unscaled[Rows * kPanel];
  FOREDRAFT_UNROLL
  for (Index i = 0; i < 2 * Rows; i++) store(unscaled + i * kLanes, Floats{});
  _Pragma("GCC unroll 1") for (Index group = 0; group < groups; group++) {
    if constexpr (Rows > 2) keep_in_memory(unscaled);
    add(group, unscaled, [&](Floats sum, Ints dot, InputScales input, Index run, Index half) FOREDRAFT_LAMBDA {
      const Ints subscale = subscales[group * F::kSpans + run * F::kSpans / F::kRuns][half];
      return multiply_add(to_floats(dot_i16(Ints{}, dot, subscale)), input.scale, sum);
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
    const auto add = [&](Index group, float* to, auto link) FOREDRAFT_LAMBDA {
      const size_t offset = (first + group) * F::kPlaneBytes;
      add_group<F, Rows>(codes + offset, plane_bytes, codebook, ahead + offset * ahead_step / kCacheLine, ahead_step,
                         inputs + group * Rows, to, link);
    };
    const Index count = min(groups - first, F::kBlockGroups);
    if constexpr (F::kNarrowSums && F::kSpec.span) {
      add_narrow_block<F, Rows>(header, count, inputs, sums, add);
    } else {
      add_block<F, Rows>(header, count, sums, add);
    }
    header += F::kHeaderBytes, inputs += count * Rows;
  }
}

}  // namespace foredraft::FOREDRAFT_ISA
