#include "matrix.h"

#include <algorithm>
#include <numeric>

#include "require.h"

namespace foredraft {
namespace {

constexpr Index kParallelPackValues = 16 << 10;
constexpr Index kRescoredPanels = 64;

bool is_one_of(Format format, std::initializer_list<Format> formats) {
  return std::find(formats.begin(), formats.end(), format) != formats.end();
}

}  // namespace

SourceBlock source_block(Format format) {
  // clang-format off
  switch (format) {
    case Format::kF32: return {1, 4};
    case Format::kQ4_0: case Format::kIq4Nl: return {32, 18};
    case Format::kQ4_1: return {32, 20};
    case Format::kQ5_0: return {32, 22};
    case Format::kQ5_1: return {32, 24};
    case Format::kQ8_0: return {32, 34};
    case Format::kMxfp4: return {32, 17};
    case Format::kQ2K: return {256, 84};
    case Format::kQ3K: return {256, 110};
    case Format::kQ4K: return {256, 144};
    case Format::kQ5K: return {256, 176};
    case Format::kQ6K: return {256, 210};
    case Format::kIq4Xs: return {256, 136};
    case Format::kCoded: return {256, 274};
    default: return {1, 2};
  }
  // clang-format on
}

Matrix::Matrix(std::shared_ptr<Runtime> runtime, Format format, Index outputs, Index inputs, float unit,
               const std::vector<int>& codebook)
    : runtime_(std::move(runtime)) {
  require(outputs >= 1 && outputs <= kMaxWidth && inputs >= 1 && inputs <= kMaxWidth, "matrix size out of range");
  require(codebook.size() <= sizeof view_.codebook, "the codebook is too long");
  const Kernels& kernels = runtime_->kernels;
  const Index depth = format == Format::kFixed16 ? kFixed16Group : kGroup;
  const Index groups = (inputs + depth - 1) / depth, panel_bytes = kernels.panel_bytes(format, groups);
  panels_ = (outputs + kernels.panel_width - 1) / kernels.panel_width;
  const std::lock_guard lock(runtime_->busy);
  memory_ = runtime_->weights.allocate(panels_ * panel_bytes);
  view_ = {memory_.get(), format, outputs, inputs, groups, panel_bytes, unit, {}};
  std::copy(codebook.begin(), codebook.end(), view_.codebook);

  // Filling goes through one huge page at a time, which would leave all the page faults to one thread.
  runtime_->pool.run_ranges(bytes(), kHugePage, [&](Index first, Index, Index) { view_.data[first] = {}; });
}

void Matrix::fill(Index first_output, Index count, Format source_format, const std::byte* source, Index size,
                  std::span<const float> importance) {
  using enum Format;
  const bool rounds =
      is_one_of(source_format, {kF32, kBf16, kF16}) && is_one_of(view_.format, {kFixed16, kQ8_0, kQ4K, kQ5K, kQ6K});
  require(rounds || (source_format == view_.format && source_format != kFixed16),
          "the rows are not in a format that this matrix takes");
  require(first_output >= 0 && count >= 1 && count <= view_.outputs && first_output <= view_.outputs - count,
          "the rows lie outside the matrix");
  const SourceBlock block = source_block(source_format);
  const Index row_bytes = view_.inputs / block.values * block.bytes;
  require(view_.inputs % block.values == 0 && size == count * row_bytes, "the rows are not as wide as the matrix");
  require(importance.empty() || Index(importance.size()) == view_.inputs, "wrong size of importance");
  std::vector<float> padded(view_.inputs + kGroup, 1);
  std::copy(importance.begin(), importance.end(), padded.begin());

  const std::lock_guard lock(runtime_->busy);
  const Index width = runtime_->kernels.panel_width, first_panel = first_output / width, end = first_output + count;
  runtime_->pool.run((end - 1) / width - first_panel + 1, [&](Index task, Index) {
    const Index panel = first_panel + task, first = std::max(first_output, panel * width);
    const SourceView rows{source + (first - first_output) * row_bytes, source_format, row_bytes, block.bytes,
                          padded.data()};
    runtime_->kernels.pack_weights(view_, rows, first, std::min(end, (panel + 1) * width) - first);
  });
}

LinearJob Matrix::prepare(const float* in, Index in_stride, Index rows, float* out, Index out_stride) const {
  Runtime& runtime = *runtime_;
  runtime.packed_rows.reserve(rows * runtime.kernels.packed_row_bytes(view_));
  runtime.reserve_scratch(rows * runtime.kernels.panel_width * sizeof(float));
  runtime.pool.run_ranges(rows, kParallelPackValues / view_.inputs, [&](Index first, Index last, Index) {
    for (Index row = first; row < last; row++)
      runtime.kernels.pack_row(view_, in + row * in_stride, row, rows, runtime.packed_rows.bytes());
  });
  return {view_, nullptr, runtime.packed_rows.bytes(), rows, out, out_stride};
}

void Matrix::multiply(const float* in, Index in_stride, Index rows, const float* bias, float* out,
                      Index out_stride) const {
  if (rows == 0) return;
  LinearJob job = prepare(in, in_stride, rows, out, out_stride);
  job.bias = bias;
  runtime_->pool.run_ranges(panels_, kTaskBytes / view_.panel_bytes, [&](Index first, Index last, Index thread) {
    runtime_->kernels.linear(job, first, last, runtime_->scratch[thread].floats());
  });
}

void Matrix::multiply_some(const float* in, Index in_stride, Index rows, std::span<const Index> runs,
                           float* out) const {
  for (size_t i = 0; i < runs.size(); i++)
    require(runs[i] > (i ? runs[i - 1] : -1) && runs[i] <= (view_.outputs - 1) / kGroup,
            "the runs must rise and lie within the matrix");
  if (rows == 0) return;
  const LinearJob job = prepare(in, in_stride, rows, out, view_.outputs);
  const Index panels = kGroup / runtime_->kernels.panel_width;
  runtime_->pool.run_ranges(runs.size(), kTaskBytes / (panels * view_.panel_bytes),
                            [&](Index first, Index last, Index thread) {
                              for (Index run : runs.subspan(first, last - first))
                                runtime_->kernels.linear(job, run * panels, std::min((run + 1) * panels, panels_),
                                                         runtime_->scratch[thread].floats());
                            });
}

void Matrix::rescore(const float* in, float* out) const {
  std::vector<float> peaks(panels_);
  runtime_->kernels.panel_peaks(out, view_.outputs, peaks.data());
  std::replace_if(peaks.begin(), peaks.end(), [](float peak) { return peak != peak; }, 0.f);  // NaN cannot be sorted
  std::vector<Index> order(panels_);
  std::iota(order.begin(), order.end(), 0);
  const Index count = std::min(panels_, kRescoredPanels);
  std::partial_sort(order.begin(), order.begin() + count, order.end(),
                    [&](Index a, Index b) { return peaks[a] > peaks[b]; });

  const LinearJob job = prepare(in, 0, 1, out, 0);
  runtime_->pool.run(count, [&](Index task, Index thread) {
    runtime_->kernels.linear(job, order[task], order[task] + 1, runtime_->scratch[thread].floats());
  });
}

}  // namespace foredraft
