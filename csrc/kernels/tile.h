// The inner loop of every product. Each output is one chain of multiply-adds over the inputs in order, continued from
// the sums in memory, so how rows, panels and groups are divided up can never change a bit of the result.
#pragma once

#include "formats.h"

namespace foredraft::FOREDRAFT_ISA {

constexpr Index kCacheLine = 64;

struct Tile {
  const std::byte* weights;
  const void* inputs;  // [group][row]
  Index groups;
  float* sums;  // [row][kPanel]
  Index sums_stride;
  // Prefetching advances by `ahead_step` for each cache line read. An integer, as it runs past the end of the weights.
  uintptr_t ahead;
  Index ahead_step;
  // Integer formats only. For them, `weights` and `ahead` are in the first plane.
  const std::byte* scales = nullptr;
  Index plane_bytes = 0;
  const void* codebook = nullptr;
};

FOREDRAFT_INLINE void prefetch(uintptr_t address) {
  constexpr int kLocality = kStreaming.locality;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLocality);
}

template <class F, int Rows>
void multiply_floats(const Tile& tile) {
  constexpr Index kLinesPerFetch = F::kLineBytes < kCacheLine ? kCacheLine / F::kLineBytes : 1;
  Floats sums[Rows][2];
  FOREDRAFT_UNROLL
  for (int row = 0; row < Rows; row++) {
    sums[row][0] = load<Floats>(tile.sums + row * tile.sums_stride);
    sums[row][1] = load<Floats>(tile.sums + row * tile.sums_stride + kLanes);
  }
  const std::byte* line = tile.weights;
  uintptr_t ahead = tile.ahead;
  const auto* inputs = static_cast<const FloatInput*>(tile.inputs);
  for (Index group = 0; group < tile.groups; group++, inputs += Rows) {
    _Pragma("GCC unroll 2") for (Index first = 0; first < kGroup; first += kLinesPerFetch) {
      for (Index byte = 0; byte < F::kLineBytes; byte += kCacheLine, ahead += tile.ahead_step) prefetch(ahead);
      FOREDRAFT_UNROLL
      for (Index i = 0; i < kLinesPerFetch; i++, line += F::kLineBytes) {
        const Pair weights = F::widen(line);
        FOREDRAFT_UNROLL
        for (int row = 0; row < Rows; row++) {
          const Floats input = splat(inputs[row].values[first + i]);
          Floats left = multiply_add(weights.half[0], input, sums[row][0]);
          Floats right = multiply_add(weights.half[1], input, sums[row][1]);
          pin(left), pin(right);
          sums[row][0] = left, sums[row][1] = right;
        }
      }
    }
  }
  FOREDRAFT_UNROLL
  for (int row = 0; row < Rows; row++) {
    store(tile.sums + row * tile.sums_stride, sums[row][0]);
    store(tile.sums + row * tile.sums_stride + kLanes, sums[row][1]);
  }
}

// A group's integer products are exact; the float chain has one link per group.
template <int Rows>
void multiply_fixed(const Tile& tile) {
  using F = Fixed16;
  constexpr Index kRun = 8, kRuns = F::kSteps / kRun;  // steps unrolled at a time
  constexpr Index kRunBytes = F::kPlaneBytes / kRuns,
                  kFetches = F::kPlanes * ((kRunBytes + kCacheLine - 1) / kCacheLine);
  constexpr Index kScalesAhead = 1024;
  const Index groups = tile.groups, stride = tile.sums_stride, ahead_step = tile.ahead_step, plane = tile.plane_bytes;
  float* const sums = tile.sums;
  const std::byte *steps = tile.weights, *scale_line = tile.scales;
  const auto* inputs = static_cast<const F::Input*>(tile.inputs);
  for (Index group = 0; group < groups; group++, inputs += Rows, scale_line += Bf16::kLineBytes) {
    prefetch(reinterpret_cast<uintptr_t>(scale_line) + kScalesAhead);
    Ints dots[Rows][2];
    FOREDRAFT_UNROLL
    for (int row = 0; row < Rows; row++) dots[row][0] = dots[row][1] = Ints{};
    _Pragma("GCC unroll 1") for (Index run = 0; run < kRuns; run++, steps += kRunBytes) {
      const uintptr_t ahead = tile.ahead + size_t((group * kRuns + run) * kRunBytes * ahead_step) / kCacheLine;
      FOREDRAFT_UNROLL
      for (Index i = 0; i < kRun; i++) {
        for (Index fetch = i * kFetches / kRun; fetch < (i + 1) * kFetches / kRun; fetch++)
          prefetch(ahead + fetch % F::kPlanes * plane + fetch / F::kPlanes * ahead_step);
        const Index step = run * kRun + i;
        Ints left_weights = load<Ints>(steps + F::step_offset(plane, i, 0));
        Ints right_weights = load<Ints>(steps + F::step_offset(plane, i, 1));
        pin(left_weights), pin(right_weights);
        FOREDRAFT_UNROLL
        for (int row = 0; row < Rows; row++) {
          const Ints input = splat(load<int32_t>(inputs[row].values + 2 * step));
          Ints left = dot_i16(dots[row][0], left_weights, input), right = dot_i16(dots[row][1], right_weights, input);
          pin(left), pin(right);
          dots[row][0] = left, dots[row][1] = right;
        }
      }
    }
    const Pair scales = Bf16::widen(scale_line);
    FOREDRAFT_UNROLL
    for (int row = 0; row < Rows; row++) {
      const Floats input_scale = splat(inputs[row].scale);
      FOREDRAFT_UNROLL
      for (int half = 0; half < 2; half++) {
        float* sum = sums + row * stride + half * kLanes;
        const Floats dot = to_floats(dots[row][half]);
        store(sum, multiply_add(dot, scales.half[half] * input_scale, load<Floats>(sum)));
      }
    }
  }
}

template <class F, int Rows>
void multiply_blocks(const Tile& tile);  // in block_tile.h

template <class F, int Rows = 1>
FOREDRAFT_INLINE void multiply(const Tile& tile, Index rows) {
  if constexpr (Rows < F::kMaxRows) {
    if (rows > Rows) return multiply<F, Rows + 1>(tile, rows);
  }
  if constexpr (F::kKind == Kind::kBlocks) {
    multiply_blocks<F, Rows>(tile);
  } else if constexpr (F::kKind == Kind::kFixed) {
    multiply_fixed<Rows>(tile);
  } else {
    multiply_floats<F, Rows>(tile);
  }
}

}  // namespace foredraft::FOREDRAFT_ISA
