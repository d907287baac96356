// Rows times a packed matrix.
#pragma once

#include "tile.h"

namespace foredraft::FOREDRAFT_ISA {

// The rows, dealt evenly into as few bands as fit in registers. The first `longer` bands have one row more.
struct Bands {
  Index count, size, longer;

  Bands(Index rows, Index most) : count((rows + most - 1) / most), size(rows / count), longer(rows % count) {}
  Index first_row(Index band) const { return band * size + min(band, longer); }
  Index rows(Index band) const { return size + (band < longer); }
  Index holding(Index row) const { return row < longer * (size + 1) ? row / (size + 1) : (row - longer) / size; }
};

template <class F, Index Vectors>
FOREDRAFT_INLINE void quantize_input(const Floats (&values)[Vectors], typename F::Input& packed) {
  Floats peaks{}, poison{};
  for (const Floats& value : values) peaks = max(peaks, abs(value)), poison += value * 0.f;
  const float peak = max_lanes(peaks), unit = peak > 1e-30f ? 1 / peak : 0;
  constexpr bool kWide = sizeof(typename F::Value) == 2;
  float top = kWide ? 127 * 256 : 127;  // what the peak becomes; whatever is exact in 8 bits stays so in 16
  if constexpr (F::kBits == 16) {
    Floats squares{};
    for (const Floats& value : values) squares = multiply_add(value * unit, value * unit, squares);
    top = min(32767.f, kFixedInputNorm / __builtin_sqrtf(max(sum_lanes(squares), 1.f)));
  }
  Ints total{};
  for (Index i = 0; i < Vectors; i++) {
    const Ints rounded = round_within(values[i] * (unit * top), -top, top);
    total += rounded;
    if constexpr (kWide) {
      store(packed.values + i * kLanes, __builtin_convertvector(rounded, Shorts));
    } else {
      store(packed.values + i * kLanes, __builtin_convertvector(rounded, Bytes));
    }
  }
  packed.scale = peak / top + sum_lanes(poison);  // rounding must not hide a NaN
  packed.correction = F::kOffset ? -F::kOffset * int32_t(sum_lanes(to_floats(total))) : 0;
}

template <class F>
FOREDRAFT_INLINE void pack_input(const float* in, Index count, typename F::Input& packed) {
  Floats values[F::kDepth / kLanes];
  for (Index i = 0; i < F::kDepth; i += kLanes)
    values[i / kLanes] = count > i ? load_some(in + i, count - i) : Floats{};
  if constexpr (F::kQuantized) {
    quantize_input<F>(values, packed);
  } else {
    __builtin_memcpy(packed.values, values, sizeof values);
  }
}

inline Index packed_row_bytes(const MatrixView& matrix) {
  return matrix.groups * visit(matrix.format, [](auto f) { return Index(sizeof(typename decltype(f)::Input)); });
}

// Packed rows are laid out [band][group][row in band], the order in which a tile reads them.
inline void pack_row(const MatrixView& matrix, const float* in, Index row, Index rows, std::byte* packed) {
  visit(matrix.format, [&](auto format) {
    using F = decltype(format);
    const Bands bands(rows, F::kMaxRows);
    const Index band = bands.holding(row), first = bands.first_row(band);
    auto* input = reinterpret_cast<typename F::Input*>(packed) + first * matrix.groups + (row - first);
    for (Index group = 0; group < matrix.groups; group++)
      pack_input<F>(in + group * F::kDepth, matrix.inputs - group * F::kDepth, input[group * bands.rows(band)]);
  });
}

inline void write_outputs(const LinearJob& job, Index panel, const float* sums) {
  const Index end = min(job.weights.outputs, (panel + 1) * kPanel);
  for (Index output = panel * kPanel; output < end; output += kLanes, sums += kLanes) {
    const Index count = end - output;
    const Floats bias = job.bias ? load_some(job.bias + output, count) : Floats{};
    for (Index row = 0; row < job.rows; row++)
      store_some(job.out + row * job.out_stride + output, load<Floats>(sums + row * kPanel) + bias, count);
  }
}

// With several bands, a panel is taken in blocks that stay in the first-level cache. Each band prefetches its share
// of the next block, so a pass takes the longer of the memory and the arithmetic time rather than their sum.
template <class F>
void linear_panels(const LinearJob& job, Index first_panel, Index last_panel, float* sums) {
  constexpr Index kStreamAhead = kStreaming.ahead, kBlockBytes = 17 * 1024;
  const MatrixView& matrix = job.weights;
  const Bands bands(job.rows, F::kMaxRows);
  const Index block = bands.count == 1 ? matrix.groups : kBlockBytes / F::kGroupBytes;
  const Index distance = (bands.count == 1 ? kStreamAhead : kBlockBytes + kStreamAhead / 2) / F::kPlanes;
  const Index ahead_step = (kCacheLine + bands.count - 1) / bands.count;
  const auto* inputs = reinterpret_cast<const typename F::Input*>(job.packed_rows);
  for (Index panel = first_panel; panel < last_panel; panel++) {
    for (Index i = 0; i < 2 * job.rows; i++) store(sums + i * kLanes, Floats{});
    for (Index group = 0; group < matrix.groups; group += block) {
      const GroupPlace at = F::locate(matrix, panel, group);
      const Index groups = min(block, matrix.groups - group), share = groups * F::kPlaneBytes / bands.count;
      for (Index band = 0; band < bands.count; band++) {
        const Index first = bands.first_row(band), rows = bands.rows(band);
        const uintptr_t ahead = reinterpret_cast<uintptr_t>(at.weights) + distance + band * share;
        multiply<F>({at.weights, inputs + first * matrix.groups + group * rows, groups, sums + first * kPanel, kPanel,
                     ahead, ahead_step, at.scales, at.plane_bytes},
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
