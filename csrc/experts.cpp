#include "experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "require.h"

namespace foredraft {
namespace {

constexpr Index kMaxExperts = 4096;

Index padded(Index outputs) { return (outputs + kGroup - 1) / kGroup * kGroup; }

}  // namespace

struct Experts::Plan {
  std::vector<Choice> choices;  // by row, then best first
  std::vector<Index> starts;    // of each expert's places, and the end of the last

  Index rows_of(Index expert) const { return starts[expert + 1] - starts[expert]; }
};

struct Experts::Product {
  const Projection& projection;
  const std::byte* packed;  // each expert's rows, packed together, from its first place on
  float* out;               // a row for each place
};

Experts::Experts(std::shared_ptr<Runtime> runtime, Routing routing, Projection gate, Projection up, Projection down,
                 Activation activation, Clamp clamp)
    : runtime_(std::move(runtime)),
      routing_(std::move(routing)),
      gate_(std::move(gate)),
      up_(std::move(up)),
      down_(std::move(down)),
      activation_(activation),
      clamp_(clamp) {
  const Index experts = routing_.experts;
  require(routing_.chosen >= 1 && routing_.chosen <= experts && experts <= kMaxExperts, "wrong number of experts");
  require(
      Index(routing_.factors.size()) == experts && (routing_.bias.empty() || Index(routing_.bias.size()) == experts),
      "each expert needs a factor, and a bias if any has one");
  for (const Projection* each : {&gate_, &up_, &down_})
    require(each->weights && each->weights->runtime() == runtime_.get(), "the matrix belongs to another runtime");
  for (const Projection* each : {&gate_, &up_, &down_}) {
    const Index inner = down_.weights->view().inputs, outputs = experts * padded(each == &down_ ? width() : inner);
    require(each->weights->view().outputs == outputs && (each == &down_ || each->weights->view().inputs == width()) &&
                (each->bias.empty() || Index(each->bias.size()) == outputs),
            "the experts' matrices do not fit together");
  }
}

// Ties go to the lower index. A NaN ranks first, so that it reaches the output.
void Experts::route(const float* scores, Choice* choices) const {
  const auto sigmoid = [](float score) { return 1 / (1 + std::exp(-score)); };
  Choice* const end = choices + routing_.chosen;
  Choice* filled = choices;
  for (Index expert = 0; expert < count(); expert++) {
    float rank = routing_.sigmoid ? sigmoid(scores[expert]) : scores[expert];
    if (!routing_.bias.empty()) rank += routing_.bias[expert];
    if (std::isnan(rank)) rank = INFINITY;
    if (filled == end && rank <= end[-1].weight) continue;
    Choice* at = filled == end ? end - 1 : filled++;
    for (; at > choices && at[-1].weight < rank; at--) *at = at[-1];
    *at = {expert, 0, rank};
  }

  const float best = scores[choices->expert];
  float total = routing_.sigmoid ? 1e-6f : 0;
  for (Choice* choice = choices; choice < end; choice++)
    total += choice->weight =
        routing_.sigmoid ? sigmoid(scores[choice->expert]) : std::exp(scores[choice->expert] - best);
  if (!routing_.normalized) {
    total = routing_.sigmoid;
    for (Index expert = 0; !routing_.sigmoid && expert < count(); expert++) total += std::exp(scores[expert] - best);
  }
  for (Choice* choice = choices; choice < end; choice++) choice->weight *= routing_.factors[choice->expert] / total;
}

Experts::Plan Experts::plan(RowSpan<const float> scores, Index rows) const {
  Plan plan{std::vector<Choice>(rows * routing_.chosen), std::vector<Index>(count() + 1)};
  runtime_->pool.run_ranges(rows, kValuesPerTask / 4 / count(), [&](Index first, Index last, Index) {
    for (Index row = first; row < last; row++) route(scores[row], &plan.choices[row * routing_.chosen]);
  });
  for (Choice& choice : plan.choices) choice.place = plan.starts[choice.expert + 1]++;
  std::partial_sum(plan.starts.begin(), plan.starts.end(), plan.starts.begin());
  for (Choice& choice : plan.choices) choice.place += plan.starts[choice.expert];
  return plan;
}

// Packs each row once, and copies it to every expert that it chose.
void Experts::spread(const Plan& plan, const MatrixView& matrix, RowSpan<const float> in, Index rows,
                     std::byte* packed) const {
  const Kernels& kernels = runtime_->kernels;
  const Index row_bytes = kernels.packed_row_bytes(matrix);
  runtime_->reserve_scratch(row_bytes);
  runtime_->pool.run_ranges(rows, kValuesPerTask / width(), [&](Index first, Index last, Index thread) {
    std::byte* alone = runtime_->scratch[thread].bytes();
    for (Index row = first; row < last; row++) {
      kernels.pack_row(matrix, in[row], 0, 1, alone);
      for (Index i = 0; i < routing_.chosen; i++) {
        const Choice& choice = plan.choices[row * routing_.chosen + i];
        const Index start = plan.starts[choice.expert];
        kernels.copy_row(matrix, alone, choice.place - start, plan.rows_of(choice.expert), packed + start * row_bytes);
      }
    }
  });
}

void Experts::multiply(const Plan& plan, std::initializer_list<Product> products) const {
  struct Task {
    const Product* product;
    Index expert, first_panel, last_panel;
  };
  const Kernels& kernels = runtime_->kernels;
  std::vector<Task> tasks;
  Index most_rows = 0;
  for (const Product& product : products) {
    const MatrixView& matrix = product.projection.weights->view();
    const Index panels = matrix.outputs / count() / kernels.panel_width;
    const Index step = std::max<Index>(kTaskBytes / matrix.panel_bytes, 1);
    for (Index expert = 0; expert < count(); expert++) {
      most_rows = std::max(most_rows, plan.rows_of(expert));
      for (Index panel = 0; plan.rows_of(expert) && panel < panels; panel += step)
        tasks.push_back({&product, expert, expert * panels + panel, expert * panels + std::min(panel + step, panels)});
    }
  }
  runtime_->reserve_scratch(most_rows * kernels.panel_width * sizeof(float));
  runtime_->pool.run(tasks.size(), [&](Index index, Index thread) {
    const Task& task = tasks[index];
    const Projection& projection = task.product->projection;
    const MatrixView& matrix = projection.weights->view();
    const Index start = plan.starts[task.expert], outputs = matrix.outputs / count();
    kernels.linear({matrix, projection.bias.empty() ? nullptr : projection.bias.data(),
                    task.product->packed + start * kernels.packed_row_bytes(matrix), plan.rows_of(task.expert),
                    task.product->out + start * outputs, outputs, task.expert * outputs},
                   task.first_panel, task.last_panel, runtime_->scratch[thread].floats());
  });
}

void Experts::run(RowSpan<const float> in, RowSpan<const float> scores, RowSpan<float> out, Index rows) const {
  if (rows == 0) return;
  const Kernels& kernels = runtime_->kernels;
  const MatrixView &gate = gate_.weights->view(), &up = up_.weights->view(), &down = down_.weights->view();
  const Plan plan = this->plan(scores, rows);
  const Index places = plan.choices.size(), inner = padded(down.inputs), outer = padded(width());
  const Index gate_bytes = kernels.packed_row_bytes(gate), up_bytes = kernels.packed_row_bytes(up);
  const Index down_bytes = kernels.packed_row_bytes(down);
  runtime_->packed_rows.reserve(places * std::max(gate_bytes + up_bytes, down_bytes));
  runtime_->expert_rows.reserve(places * std::max(2 * inner, outer) * sizeof(float));
  std::byte *const packed = runtime_->packed_rows.bytes(), *packed_for_up = packed;
  float *const results = runtime_->expert_rows.floats(), *const ups = results + places * inner;

  spread(plan, gate, in, rows, packed);
  if (up.format != gate.format || up.unit != gate.unit)
    spread(plan, up, in, rows, packed_for_up += places * gate_bytes);
  multiply(plan, {{gate_, packed, results}, {up_, packed_for_up, ups}});

  runtime_->pool.run_ranges(places, kValuesPerTask / 4 / inner, [&](Index first, Index last, Index) {
    for (Index index = first; index < last; index++) {
      const Choice& choice = plan.choices[index];
      float* row = results + choice.place * inner;
      if (clamp_.limit == 0) {
        kernels.activate(activation_, row, ups + choice.place * inner, down.inputs, row);
      } else {
        kernels.activate_clamped(clamp_, row, ups + choice.place * inner, down.inputs, row);
      }
      const Index start = plan.starts[choice.expert];
      kernels.pack_row(down, row, choice.place - start, plan.rows_of(choice.expert), packed + start * down_bytes);
    }
  });
  multiply(plan, {{down_, packed, results}});

  // A row adds its experts up in the order of its own choices, whatever the other rows chose.
  runtime_->pool.run_ranges(rows, 2 * kValuesPerTask / (routing_.chosen * width()),
                            [&](Index first, Index last, Index) {
                              for (Index index = first * routing_.chosen; index < last * routing_.chosen; index++) {
                                const Choice& choice = plan.choices[index];
                                float* sum = out[index / routing_.chosen];
                                kernels.scale(results + choice.place * outer, choice.weight,
                                              index % routing_.chosen ? sum : nullptr, width(), sum);
                              }
                            });
}

}  // namespace foredraft
