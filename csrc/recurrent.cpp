#include "recurrent.h"

#include <algorithm>
#include <cmath>

#include "require.h"

namespace foredraft {
namespace {

constexpr Index kMaxTaps = 64, kMaxSize = 4096;

// One block of a layer's state, wherever a step says that it is. Scratch holds a block of zeros, then the levels.
struct StateBlock {
  Index offset, values;
  float* scratch;

  float* at(const StateRef& state) const {
    return state.page ? reinterpret_cast<float*>(state.page) + offset : scratch + (state.level + 1) * values;
  }
  void clear_zeros() const { std::fill_n(scratch, values, 0.f); }
};

float* record_of(const Step& step, RecurrentPlace place) { return reinterpret_cast<float*>(step.record + place.row); }

}  // namespace

Convolution::Convolution(Index width, const std::vector<float>& weights, std::vector<float> bias, Activation activation)
    : width_(width),
      taps_(weights.size() / std::max<Index>(width, 1)),
      weights_(weights.size()),
      bias_(std::move(bias)),
      activation_(activation) {
  require(taps_ >= 1 && taps_ <= kMaxTaps && taps_ * width == Index(weights.size()), "wrong size of convolution");
  require(bias_.empty() || Index(bias_.size()) == width, "wrong size of bias");
  bias_.resize(width);
  for (Index i = 0; i < taps_ * width; i++) weights_[i % taps_ * width + i / taps_] = weights[i];
}

void Convolution::run(Runtime& runtime, const Batch& batch, RecurrentPlace place, RowSpan<const float> in,
                      RowSpan<float> out) const {
  runtime.reserve_scratch(((batch.levels + 1) * block_values() + kColumns) * sizeof(float));
  runtime.pool.run(batch.steps.size() * blocks(), [&](Index task, Index thread) {
    const Index block = task % blocks(), first = block * kColumns, columns = std::min(kColumns, width_ - first);
    float* unwanted = runtime.scratch[thread].floats();
    const StateBlock state{place.state / Index(sizeof(float)) + block * block_values(), block_values(),
                           unwanted + kColumns};
    state.clear_zeros();
    for (const Step& step : batch.steps[task / blocks()]) {
      const float* row = (step.row < 0 ? record_of(step, place) : in[step.row]) + first;
      if (step.row >= 0 && step.record) std::copy_n(row, columns, record_of(step, place) + first);
      runtime.kernels.convolve({state.at(step.from), state.at(step.to), row, &weights_[first], width_, &bias_[first],
                                taps_, columns, activation_, step.row < 0 ? unwanted : out[step.row] + first});
    }
  });
}

Recurrence::Recurrence(RecurrenceShape shape, const std::vector<float>& log_rates, std::vector<float> time_bias,
                       std::vector<float> skips)
    : shape_(shape), time_bias_(std::move(time_bias)), skips_(std::move(skips)) {
  for (Index size : {shape.key_heads, shape.key_dim, shape.heads, shape.value_dim})
    require(size >= 1 && size <= kMaxSize, "recurrence size out of range");
  require(shape.heads % shape.key_heads == 0, "the heads do not divide among the key heads");
  const size_t heads = shape.heads;
  require(log_rates.size() == heads && time_bias_.size() == heads && (skips_.empty() || skips_.size() == heads),
          "each head needs its own constants");
  for (float log_rate : log_rates) rates_.push_back(std::exp(log_rate));
}

// A record holds the keys, the values, and then each head's decay and strength.
void Recurrence::save(const RecurrenceRows& rows, Index row, float* record) const {
  record = std::copy_n(rows.values[row], value_width(), std::copy_n(rows.keys[row], key_width(), record));
  for (Index head = 0; head < shape_.heads; head++) {
    const float raw = rows.times[row][head] + time_bias_[head], time = raw > 20 ? raw : std::log1p(std::exp(raw));
    const float exponent = -rates_[head] * time;
    *record++ = exponent < -60 ? 0 : std::exp(exponent);  // less would only make slow denormals
    *record++ = corrects() ? 1 / (1 + std::exp(-rows.strengths[row][head])) : time;
  }
}

void Recurrence::run(Runtime& runtime, const Batch& batch, RecurrentPlace place, const RecurrenceRows& rows) const {
  // A row that is committed at once has no page, so its record lasts only for this layer.
  runtime.packed_rows.reserve(batch.rows() * row_bytes());
  const auto record = [&](const Step& step) {
    return step.record ? record_of(step, place) : runtime.packed_rows.floats() + step.row * row_bytes() / sizeof(float);
  };
  for (const std::span<const Step> steps : batch.steps)
    runtime.pool.run_ranges(steps.size(), 4, [&](Index first, Index last, Index) {
      for (const Step& step : steps.subspan(first, last - first))
        if (step.row >= 0) save(rows, step.row, record(step));
    });

  runtime.reserve_scratch((batch.levels + 1) * block_values() * sizeof(float));
  runtime.pool.run(batch.steps.size() * shape_.heads, [&](Index task, Index thread) {
    const Index head = task % shape_.heads, sharing = shape_.heads / shape_.key_heads;
    const Index key = (shape_.tiled ? head % shape_.key_heads : head / sharing) * shape_.key_dim;
    for (Index block = 0; block < blocks(); block++) {
      const StateBlock state{place.state / Index(sizeof(float)) + (head * blocks() + block) * block_values(),
                             block_values(), runtime.scratch[thread].floats()};
      const Index first = block * kStateColumns, value = head * shape_.value_dim + first;
      for (const Step& step : batch.steps[task / shape_.heads]) {
        if (!step.from.page && step.from.level < 0) state.clear_zeros();
        const float *inputs = record(step), *gates = inputs + key_width() + value_width() + 2 * head;
        runtime.kernels.recur({state.at(step.from), state.at(step.to), inputs + key, inputs + key_width() + value,
                               step.row < 0 ? nullptr : rows.queries[step.row] + key, shape_.key_dim,
                               std::min(kStateColumns, shape_.value_dim - first), gates[0], gates[1], corrects(),
                               corrects() ? 0 : skips_[head], step.row < 0 ? nullptr : rows.out[step.row] + value});
      }
    }
  });
}

}  // namespace foredraft
