// Rows times a packed matrix.
#pragma once

#include "block_tile.h"
#include "inputs.h"

namespace foredraft::FOREDRAFT_ISA {

// The rows, dealt evenly into as few bands as fit in registers. The first `longer` bands have one row more.
struct Bands {
  Index count, size, longer;

  Bands(Index rows, Index most) : count((rows + most - 1) / most), size(rows / count), longer(rows % count) {}
  Index first_row(Index band) const { return band * size + min(band, longer); }
  Index rows(Index band) const { return size + (band < longer); }
  Index holding(Index row) const { return row < longer * (size + 1) ? row / (size + 1) : (row - longer) / size; }
};

inline Index packed_row_bytes(const MatrixView& matrix) {
  return matrix.groups * visit(matrix.format, [](auto f) { return Index(sizeof(typename decltype(f)::Input)); });
}

// Packed rows are laid out [band][group][row in band], the order in which a tile reads them.
template <class Write>
FOREDRAFT_INLINE void write_row(const MatrixView& matrix, Index row, Index rows, std::byte* packed, Write write) {
  visit(matrix.format, [&](auto format) {
    using F = decltype(format);
    const Bands bands(rows, F::kMaxRows);
    const Index band = bands.holding(row), first = bands.first_row(band);
    auto* input = reinterpret_cast<typename F::Input*>(packed) + first * matrix.groups + (row - first);
    for (Index group = 0; group < matrix.groups; group++) write(format, group, input[group * bands.rows(band)]);
  });
}

inline void pack_row(const MatrixView& matrix, const float* in, Index row, Index rows, std::byte* packed) {
  write_row(matrix, row, rows, packed, [&]<class F>(F, Index group, typename F::Input& input) FOREDRAFT_LAMBDA {
    pack_input<F>(in + group * F::kDepth, matrix.inputs - group * F::kDepth, matrix.unit, input);
  });
}

inline void copy_row(const MatrixView& matrix, const std::byte* alone, Index row, Index rows, std::byte* packed) {
  write_row(matrix, row, rows, packed, [&](auto, Index group, auto& input) FOREDRAFT_LAMBDA {
    __builtin_memcpy(&input, alone + group * sizeof input, sizeof input);
  });
}

inline void write_outputs(const LinearJob& job, Index panel, const float* sums) {
  const Index end = min(job.weights.outputs, (panel + 1) * kPanel);
  for (Index output = panel * kPanel; output < end; output += kLanes, sums += kLanes) {
    const Index count = end - output;
    const Floats bias = job.bias ? load_some(job.bias + output, count) : Floats{};
    for (Index row = 0; row < job.rows; row++)
      store_some(job.out + row * job.out_stride + (output - job.first_output), load<Floats>(sums + row * kPanel) + bias,
                 count);
  }
}

// With several bands, a panel is taken in blocks that stay in the first-level cache. Each band prefetches its share
// of the next block, so a pass takes the longer of the memory and the arithmetic time rather than their sum.
template <class F>
void linear_panels(const LinearJob& job, Index first_panel, Index last_panel, float* sums) {
  constexpr Index kStreamAhead = kStreaming.ahead, kBlockBytes = (F::kBlockGroups == 1 ? 17 : 18) * 1024;
  const MatrixView& matrix = job.weights;
  const Bands bands(job.rows, F::kMaxRows);
  const Index block = bands.count == 1
                          ? matrix.groups
                          : max<Index>(kBlockBytes / F::kGroupBytes / F::kBlockGroups, 1) * F::kBlockGroups;
  const Index distance = (bands.count == 1 ? kStreamAhead : kBlockBytes + kStreamAhead / 2) / F::kPlanes;
  const Index ahead_step = (kCacheLine + bands.count - 1) / bands.count;
  const auto* inputs = reinterpret_cast<const typename F::Input*>(job.packed_rows);
  Bits codebook{};
  if constexpr (F::kKind == Kind::kBlocks) codebook = F::codebook(matrix);
  for (Index panel = first_panel; panel < last_panel; panel++) {
    for (Index i = 0; i < 2 * job.rows; i++) store(sums + i * kLanes, Floats{});
    for (Index group = 0; group < matrix.groups; group += block) {
      const GroupPlace at = F::locate(matrix, panel, group);
      const Index groups = min(block, matrix.groups - group), share = groups * F::kPlaneBytes / bands.count;
      for (Index band = 0; band < bands.count; band++) {
        const Index first = bands.first_row(band), rows = bands.rows(band);
        const uintptr_t ahead = reinterpret_cast<uintptr_t>(at.weights) + distance + band * share;
        multiply<F>({at.weights, inputs + first * matrix.groups + group * rows, groups, sums + first * kPanel, kPanel,
                     ahead, ahead_step, at.scales, at.plane_bytes, &codebook},
                    rows);
      }
    }
    write_outputs(job, panel, sums);
  }
}

inline void linear(const LinearJob& job, Index first_panel, Index last_panel, float* scratch) {
  visit(job.weights.format, [&](auto f) { linear_panels<decltype(f)>(job, first_panel, last_panel, scratch); });
}

}  // namespace foredraft::FOREDRAFT_ISA
