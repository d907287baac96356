#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime.h"

namespace foredraft {

// The most values in a row, and rows in a matrix: small enough that no product of sizes overflows.
constexpr Index kMaxWidth = Index{1} << 24;

struct SourceBlock {
  Index values, bytes;
};

// How a checkpoint stores a format. kernels/gguf.h reads these blocks.
SourceBlock source_block(Format format);

// A weight matrix, packed for one runtime's kernels. It starts as zeros and is filled a few rows at a time.
class Matrix {
 public:
  // Block formats take a `unit`, and some a `codebook`: see MatrixView.
  Matrix(std::shared_ptr<Runtime> runtime, Format format, Index outputs, Index inputs, float unit = 1,
         const std::vector<int>& codebook = {});

  // Packs `count` contiguous rows of `size` bytes in all, which are in the matrix's format or are floats to round to
  // it. Rounding takes most care of the inputs with the greatest `importance`, if that is not empty.
  void fill(Index first_output, Index count, Format source_format, const std::byte* source, Index size,
            std::span<const float> importance = {});

  // out = in x weights + bias. The caller holds the runtime.
  void multiply(const float* in, Index in_stride, Index rows, const float* bias, float* out, Index out_stride) const;

  // As `multiply`, but only for these runs of kGroup outputs, which must rise. A row of `out` has room for all outputs.
  void multiply_some(const float* in, Index in_stride, Index rows, std::span<const Index> runs, float* out) const;

  // `out` holds an estimate of one row x weights. Replaces it with the true product around its largest values.
  void rescore(const float* in, float* out) const;

  const Runtime* runtime() const { return runtime_.get(); }
  const MatrixView& view() const { return view_; }
  Index bytes() const { return panels_ * view_.panel_bytes; }

 private:
  LinearJob prepare(const float* in, Index in_stride, Index rows, float* out, Index out_stride) const;

  std::shared_ptr<Runtime> runtime_;
  MatrixView view_;
  Index panels_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace foredraft
