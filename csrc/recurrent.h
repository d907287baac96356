// The layers that carry a state from row to row. Both follow a batch's steps, which Batch in backends/executor.py
// describes, and take a few columns at a time through all of them, so that those stay in the first-level cache.
#pragma once

#include <vector>

#include "batch.h"

namespace foredraft {

// Where a layer keeps its state in a state page, and a row's inputs in a row page.
struct RecurrentPlace {
  Index state, row;
};

// A short causal convolution of each column on its own. Its state is the last few rows.
class Convolution {
 public:
  // `weights` has each column's taps together, oldest first.
  Convolution(Index width, const std::vector<float>& weights, std::vector<float> bias, Activation activation);

  Index width() const { return width_; }
  Index state_bytes() const { return blocks() * block_values() * sizeof(float); }
  Index row_bytes() const { return width_ * sizeof(float); }

  void run(Runtime& runtime, const Batch& batch, RecurrentPlace place, RowSpan<const float> in,
           RowSpan<float> out) const;

 private:
  static constexpr Index kColumns = 512;

  Index blocks() const { return (width_ + kColumns - 1) / kColumns; }
  Index block_values() const { return (taps_ - 1) * std::min(width_, kColumns); }

  Index width_, taps_;
  std::vector<float> weights_, bias_;  // the weights are by tap
  Activation activation_;
};

// Recur in models/graph.py describes these.
struct RecurrenceShape {
  Index key_heads, key_dim, heads, value_dim;
  bool tiled;
};

struct RecurrenceRows {
  RowSpan<const float> queries, keys, values, times, strengths;  // Mamba has no strengths
  RowSpan<float> out;
};

// The gated delta rule, or Mamba 2 if there are `skips`.
class Recurrence {
 public:
  Recurrence(RecurrenceShape shape, const std::vector<float>& log_rates, std::vector<float> time_bias,
             std::vector<float> skips);

  const RecurrenceShape& shape() const { return shape_; }
  bool corrects() const { return skips_.empty(); }
  Index key_width() const { return shape_.key_heads * shape_.key_dim; }
  Index value_width() const { return shape_.heads * shape_.value_dim; }
  Index state_bytes() const { return shape_.heads * blocks() * block_values() * sizeof(float); }
  Index row_bytes() const { return (key_width() + value_width() + 2 * shape_.heads) * sizeof(float); }

  void run(Runtime& runtime, const Batch& batch, RecurrentPlace place, const RecurrenceRows& rows) const;

 private:
  Index blocks() const { return (shape_.value_dim + kStateColumns - 1) / kStateColumns; }
  Index block_values() const { return shape_.key_dim * kStateColumns; }
  void save(const RecurrenceRows& rows, Index row, float* record) const;

  RecurrenceShape shape_;
  std::vector<float> rates_, time_bias_, skips_;
};

}  // namespace foredraft
