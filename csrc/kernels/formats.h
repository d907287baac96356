// How each 16- and 32-bit format lays out one group of a panel: kDepth inputs by kPanel outputs, outputs across the
// lanes.
#pragma once

#include <type_traits>

#include "../simd/vector.h"

namespace foredraft::FOREDRAFT_ISA {

constexpr Index kPanel = 2 * kLanes;

// One value for each output of a panel.
struct Pair {
  Floats half[2];
};

// One group of one input row, as the tiles read it.
struct FloatInput {
  float values[kGroup];
};

enum class Kind { kFloats, kFixed, kBlocks };

struct GroupPlace {
  std::byte* weights;  // in the first plane
  std::byte* scales;
  Index plane_bytes;  // from one plane to the next
};

// A float format stores one line per input, which `widen` turns into a Pair.
template <class Stored>
struct FloatFormat {
  using Value = Stored;
  using Input = FloatInput;
  static constexpr Kind kKind = Kind::kFloats;
  static constexpr int kMaxRows = kFloatRows;
  static constexpr Index kDepth = kGroup, kBlockGroups = 1;
  static constexpr Index kLineBytes = kPanel * sizeof(Stored);
  static constexpr Index kGroupBytes = kGroup * kLineBytes;
  static constexpr Index kPlanes = 1, kPlaneBytes = kGroupBytes;
  static constexpr Index panel_bytes(Index groups) { return groups * kGroupBytes; }
  static constexpr Index place(Index output) { return output; }
  static FOREDRAFT_INLINE GroupPlace locate(const MatrixView& matrix, Index panel, Index group) {
    return {matrix.data + panel * matrix.panel_bytes + group * kGroupBytes, nullptr, 0};
  }
};

struct F32 : FloatFormat<float> {
  static FOREDRAFT_INLINE Pair widen(const std::byte* line) {
    return {{load<Floats>(line), load<Floats>(line + kVectorBytes)}};
  }
};

// A lane holds one output from each half, so that widening is a shift and a mask.
struct Bf16 : FloatFormat<uint16_t> {
  static constexpr Index place(Index output) { return output % kLanes * 2 + output / kLanes; }
  static FOREDRAFT_INLINE Pair widen(const std::byte* line) {
    const Bits bits = load<Bits>(line);
    return {{(Floats)(bits << 16), (Floats)(bits & 0xffff0000u)}};
  }
};

struct F16 : FloatFormat<uint16_t> {
  static FOREDRAFT_INLINE Pair widen(const std::byte* line) {
    return {{load_f16(line), load_f16(line + kLineBytes / 2)}};
  }
};

// Keys and values. Their scales are applied outside the product.
struct I16 : FloatFormat<int16_t> {
  static FOREDRAFT_INLINE Pair widen(const std::byte* line) {
    return {{load_i16(line), load_i16(line + kLineBytes / 2)}};
  }
};

// 16-bit floats aligned to a power of two that their group shares, which keeps all but the smallest exact. A group has
// a Bf16 line of scales, and steps. A step has a vector for each half of the panel, with two inputs' weights in each
// lane.
//
// Some cores read memory faster from a few places at once than from one. So the matrix is stored as equal planes, among
// which each group's steps are dealt, and then all the scales. The block formats do the same.
struct Fixed16 {
  struct Input {
    int16_t values[kFixed16Group];
    float scale;
  };
  static constexpr Kind kKind = Kind::kFixed;
  static constexpr int kMaxRows = kIntRows;
  static constexpr Index kDepth = kFixed16Group, kBlockGroups = 1, kSteps = kDepth / 2;
  static constexpr Index kPlanes = kStreaming.planes, kPlaneBytes = kDepth * kPanel * 2 / kPlanes;  // of one group
  static constexpr Index kGroupBytes = Bf16::kLineBytes + kPlanes * kPlaneBytes;
  // A group's weights and inputs are scaled to within these norms, so by Cauchy-Schwarz no sum of their products
  // overflows 32 bits, even after rounding has added up to sqrt(128) / 2 to each norm.
  static constexpr float kWeightNorm = 32750, kInputNorm = 65500;

  static constexpr Index panel_bytes(Index groups) { return groups * kGroupBytes; }
  static FOREDRAFT_INLINE GroupPlace locate(const MatrixView& matrix, Index panel, Index group) {
    const Index plane_bytes = (matrix.outputs + kPanel - 1) / kPanel * matrix.groups * kPlaneBytes;
    const Index index = panel * matrix.groups + group;
    return {matrix.data + index * kPlaneBytes, matrix.data + kPlanes * plane_bytes + index * Bf16::kLineBytes,
            plane_bytes};
  }
  static FOREDRAFT_INLINE Index step_offset(Index plane_bytes, Index step, Index half) {
    return step % kPlanes * plane_bytes + (step / kPlanes * 2 + half) * kVectorBytes;
  }
};

}  // namespace foredraft::FOREDRAFT_ISA
