#include "program.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "require.h"

namespace foredraft {
namespace {

const float* data_or_null(const std::vector<float>& values) { return values.empty() ? nullptr : values.data(); }

// The place of an ordinary row that would see the same slots.
RowPlace as_causal(RowPlace row, Sight sight) {
  if (sight == Sight::kEarlier) --(row.branch_size ? row.branch_size : row.chain);
  if (sight == Sight::kText || sight == Sight::kBlock) row.branch_size = 0;
  if (sight == Sight::kBlock) row.chain = row.end, row.slot = row.end - 1;
  row.position = row.chain + row.branch_size - 1;
  return row;
}

}  // namespace

Program::Program(std::shared_ptr<Runtime> runtime, std::shared_ptr<KvPages> pages)
    : runtime_(std::move(runtime)), kernels_(runtime_->kernels), pages_(std::move(pages)) {
  require(pages_ && pages_->runtime() == runtime_.get(), "the pages belong to another runtime");
}

void Program::check(Columns columns, Index width) const {
  require(columns.buffer >= 0 && columns.buffer < Index(buffers_.size()), "no such buffer");
  require(columns.width >= 1 && columns.offset >= 0 && columns.offset <= stride(columns) - columns.width,
          "the columns lie outside their buffer");
  require(columns.width == width, "the widths do not match");
}

void Program::check(const std::shared_ptr<Matrix>& matrix) const {
  require(matrix && matrix->runtime() == runtime_.get(), "the matrix belongs to another runtime");
}

void Program::check(RecurrentPlace place, Index state_bytes, Index row_bytes) const {
  const auto fits = [&](Index offset, Index size, Index group) {
    return offset >= 0 && offset % Index(sizeof(float)) == 0 && offset <= pages_->page_bytes(group) - size;
  };
  require(fits(place.state, state_bytes, pages_->state_group()) && fits(place.row, row_bytes, pages_->row_group()),
          "the state lies outside its page");
}

void Program::append(Call call) {
  const std::lock_guard lock(runtime_->busy);
  require(!head_, "the program is complete");
  calls_.push_back(std::move(call));
}

template <class Work>
void Program::for_rows(const Batch& batch, Index width, const Work& work) {
  runtime_->pool.run_ranges(batch.rows(), kValuesPerTask / std::max<Index>(width, 1),
                            [&](Index first, Index last, Index) {
                              for (Index row = first; row < last; row++) work(row);
                            });
}

Index Program::add_buffer(Index width) {
  require(width >= 1 && width <= kMaxWidth && !head_, "cannot add that buffer");
  buffers_.emplace_back(width);
  return buffers_.size() - 1;
}

void Program::embed(std::shared_ptr<Matrix> table, bool by_position, Columns out) {
  check(table), check(out, table->view().inputs);
  append([=, this](Batch& batch) {
    const auto entry = [&](Index row) { return by_position ? batch.places[row].position : batch.tokens[row]; };
    for (Index row = 0; row < batch.rows(); row++)
      require(entry(row) >= 0 && entry(row) < table->view().outputs, "token id or position out of range");
    for_rows(batch, kValuesPerTask, [&](Index row) { kernels_.read_output(table->view(), entry(row), at(out, row)); });
  });
}

void Program::normalize(Columns in, Columns out, Index size, std::vector<float> gain, std::vector<float> bias,
                        bool centred, float epsilon) {
  check(in, out.width), check(out, in.width);
  const Index period = gain.size();
  require(size >= 1 && period >= 1 && period % size == 0 && in.width % period == 0 &&
              (bias.empty() || bias.size() == gain.size()),
          "wrong size of norm");
  append([=, this](Batch& batch) {
    for_rows(batch, in.width, [&](Index row) {
      for (Index i = 0; i < in.width; i += size)
        kernels_.normalize(at(in, row) + i, &gain[i % period], bias.empty() ? nullptr : &bias[i % period], centred,
                           epsilon, size, at(out, row) + i);
    });
  });
}

void Program::linear(Columns in, Columns out, std::shared_ptr<Matrix> weights, std::vector<float> bias) {
  check(weights), check(in, weights->view().inputs), check(out, weights->view().outputs);
  require(bias.empty() || Index(bias.size()) == out.width, "wrong size of bias");
  append([=, this](Batch& batch) {
    weights->multiply(at(in, 0), stride(in), batch.rows(), data_or_null(bias), at(out, 0), stride(out));
  });
}

void Program::rotate(Columns in, Columns out, Index head_dim, std::vector<float> frequencies, float scale,
                     bool at_root) {
  check(in, out.width), check(out, in.width);
  const Index half = frequencies.size();
  require(half >= 1 && 2 * half <= head_dim && in.width % head_dim == 0 && !head_, "wrong number of frequencies");
  const auto same = std::find_if(rotations_.begin(), rotations_.end(), [&](const Rotation& rotation) {
    return rotation.frequencies == frequencies && rotation.scale == scale && rotation.at_root == at_root;
  });
  Rotation* rotation =
      same != rotations_.end() ? &*same : &rotations_.emplace_back(Rotation{frequencies, scale, at_root, {}});
  append([=, this](Batch& batch) {
    if (rotation->table.empty()) tabulate(*rotation, batch);
    for_rows(batch, in.width, [&](Index row) {
      const float* cosines = rotation->table.data() + 2 * row * half;
      for (Index i = 0; i < in.width; i += head_dim) {
        const float* head = at(in, row) + i;
        kernels_.rotate(head, cosines, cosines + half, half, at(out, row) + i);
        std::copy(head + 2 * half, head + head_dim, at(out, row) + i + 2 * half);
      }
    });
  });
}

void Program::tabulate(Rotation& rotation, const Batch& batch) {
  const Index half = rotation.frequencies.size();
  rotation.table.resize(batch.rows() * 2 * half);
  for (Index row = 0; row < batch.rows(); row++)
    for (Index i = 0; i < half; i++) {
      const RowPlace& place = batch.places[row];
      const float angle = float(rotation.at_root ? place.chain : place.position) * rotation.frequencies[i];
      rotation.table[2 * row * half + i] = std::cos(angle) * rotation.scale;
      rotation.table[(2 * row + 1) * half + i] = std::sin(angle) * rotation.scale;
    }
}

void Program::forget_rotations() {
  for (Rotation& rotation : rotations_) rotation.table.clear();
}

void Program::store_kv(Columns keys, Columns values, Index index) {
  const KvPages::State state = pages_->state(index);
  check(keys, state.shape.heads * state.shape.head_dim), check(values, keys.width);
  append([=, this](Batch& batch) {
    const KvShape& shape = state.shape;
    // By head, since neighbouring rows share cache lines. A small job stays on this thread.
    const Index grain = batch.rows() * keys.width < kValuesPerTask / 8 ? shape.heads : 1;
    runtime_->pool.run_ranges(shape.heads, grain, [&](Index first, Index last, Index) {
      for (Index head = first; head < last; head++)
        for (Index row = 0; row < batch.rows(); row++) {
          const Index slot = batch.places[row].slot, column = head * shape.head_dim;
          std::byte* page = batch.page_table(row, state.group)[slot / kGroup];
          kernels_.store_kv(shape, page + state.offset + head * shape.block_bytes, slot % kGroup,
                            at(keys, row) + column, at(values, row) + column);
        }
    });
  });
}

void Program::attend(Columns queries, Columns out, Index index, float scale, std::vector<float> sinks, Sight sight,
                     Index start) {
  const KvPages::State state = pages_->state(index);
  check(queries, out.width), check(out, queries.width);
  require(queries.width % (state.shape.heads * state.shape.head_dim) == 0,
          "the heads do not divide among the KV heads");
  require(sinks.empty() || Index(sinks.size()) == queries.width / state.shape.head_dim, "each head needs a sink");
  require((start == 0 || start == 1) && (sight == Sight::kCausal || pages_->window(state.group) != 1),
          "no row could see anything");
  append(
      [=, this](Batch& batch) { run_attention(batch, queries, out, state, scale, data_or_null(sinks), sight, start); });
}

// A task takes the heads that share a KV head, over several rows, so that it reads each page once for all of them.
void Program::run_attention(const Batch& batch, Columns queries, Columns out, const KvPages::State& state, float scale,
                            const float* sinks, Sight sight, Index start) {
  const KvShape& shape = state.shape;
  const Index heads = queries.width / (shape.heads * shape.head_dim);
  Index window = pages_->window(state.group);
  window -= window && (sight == Sight::kEarlier || sight == Sight::kText);  // the row itself counted
  std::vector<RowPlace> places = batch.places;
  for (RowPlace& place : places) place = as_causal(place, sight);
  struct QueryTile {
    Index row, first, count;
  };
  std::vector<QueryTile> tiles;
  Index pages = 0;
  for (Index begin = 0, end = 0; begin < batch.rows(); begin = end) {
    for (; end < batch.rows() && batch.places[end].table == batch.places[begin].table; end++)
      pages = std::max(pages, places[end].slot / kGroup + 1);
    const Index total = (end - begin) * heads, count = (total + kernels_.attention_tile - 1) / kernels_.attention_tile;
    for (Index i = 0; i < count; i++)
      tiles.push_back({begin, total * i / count, total * (i + 1) / count - total * i / count});
  }
  // Rounded up, so that a growing context seldom reallocates.
  runtime_->reserve_scratch(kernels_.attention_tile * (2 * shape.groups + (pages | 63)) * kGroup * sizeof(float));
  runtime_->pool.run(shape.heads * tiles.size(), [&](Index task, Index thread) {
    const Index head = task / tiles.size(), column = head * heads * shape.head_dim;
    const QueryTile& tile = tiles[task % tiles.size()];
    kernels_.attend({shape, batch.page_table(tile.row, state.group), state.offset + head * shape.block_bytes,
                     &places[tile.row], at(queries, tile.row) + column, stride(queries), at(out, tile.row) + column,
                     stride(out), heads, tile.first, tile.count, window, start, scale,
                     sinks ? sinks + head * heads : nullptr, runtime_->scratch[thread].floats()});
  });
}

void Program::mix_experts(Columns in, Columns scores, Columns out, std::shared_ptr<Experts> experts) {
  require(experts && experts->runtime() == runtime_.get(), "the experts belong to another runtime");
  check(in, experts->width()), check(scores, experts->count()), check(out, experts->width());
  append([=, this](Batch& batch) { experts->run(reading(in), reading(scores), writing(out), batch.rows()); });
}

void Program::convolve(Columns in, Columns out, Convolution convolution, RecurrentPlace place) {
  check(in, convolution.width()), check(out, in.width);
  check(place, convolution.state_bytes(), convolution.row_bytes());
  append([=, this](Batch& batch) { convolution.run(*runtime_, batch, place, reading(in), writing(out)); });
}

void Program::recur(Columns queries, Columns keys, Columns values, Columns times, std::optional<Columns> strengths,
                    Columns out, Recurrence recurrence, RecurrentPlace place) {
  check(queries, recurrence.key_width()), check(keys, queries.width);
  check(values, recurrence.value_width()), check(out, values.width);
  check(times, recurrence.shape().heads), check(strengths.value_or(times), times.width);
  require(strengths.has_value() == recurrence.corrects(), "the delta rule takes strengths, and Mamba takes skips");
  check(place, recurrence.state_bytes(), recurrence.row_bytes());
  append([=, this](Batch& batch) {
    recurrence.run(*runtime_, batch, place,
                   {reading(queries), reading(keys), reading(values), reading(times),
                    reading(strengths.value_or(times)), writing(out)});
  });
}

void Program::regroup(Columns in, Columns out, std::vector<Index> widths) {
  check(in, out.width), check(out, in.width);
  Index period = 0;
  for (Index width : widths) require(width >= 1 && width <= in.width, "run width out of range"), period += width;
  require(period >= 1 && in.width % period == 0 && in.buffer != out.buffer, "the runs do not fill the row");
  append([=, this](Batch& batch) {
    for_rows(batch, in.width / 4, [&](Index row) {
      float* to = at(out, row);
      for (Index offset = 0; Index width : widths) {
        for (Index i = offset; i < in.width; i += period) to = std::copy_n(at(in, row) + i, width, to);
        offset += width;
      }
    });
  });
}

void Program::activate(Columns in, Columns out, Activation activation, std::optional<Columns> gate) {
  check(in, gate && in.width == 1 ? 1 : out.width), check(out, out.width), check(gate.value_or(in), out.width);
  append([=, this](Batch& batch) {
    for_rows(batch, 2 * out.width, [&](Index row) {
      if (in.width == out.width)
        return kernels_.activate(activation, at(in, row), gate ? at(*gate, row) : nullptr, out.width, at(out, row));
      float factor;
      kernels_.activate(activation, at(in, row), nullptr, 1, &factor);
      kernels_.scale(at(*gate, row), factor, nullptr, out.width, at(out, row));
    });
  });
}

void Program::scale(Columns in, Columns out, std::vector<float> factors, Index period, std::optional<Columns> addend) {
  check(in, out.width), check(out, in.width), check(addend.value_or(in), in.width);
  require(!factors.empty() && period >= 1, "no factor, or no period");
  append([=, this](Batch& batch) {
    for_rows(batch, out.width, [&](Index row) {
      const float factor = factors[std::min<Index>(batch.places[row].position / period, factors.size() - 1)];
      kernels_.scale(at(in, row), factor, addend ? at(*addend, row) : nullptr, out.width, at(out, row));
    });
  });
}

void Program::keep_wanted(std::vector<Index> buffers) {
  for (Index buffer : buffers) check({buffer, 0, 1}, 1);
  append([=, this](Batch& batch) {
    if (Index(batch.want.size()) == batch.rows()) return;
    for (Index buffer : buffers) {
      const Columns all{buffer, 0, buffers_[buffer].width};
      for (Index row = 0; row < Index(batch.want.size()); row++)
        std::memmove(at(all, row), at(all, batch.want[row]), all.width * sizeof(float));
    }
    batch.keep_wanted();
    forget_rotations();
  });
}

void Program::set_head(Columns in, std::shared_ptr<Matrix> weights, float cap) {
  check(weights), check(in, weights->view().inputs);
  keep_wanted({in.buffer});
  head_input_ = in, cap_ = cap;
  head_ = std::move(weights);
}

void Program::set_coarse_head(std::shared_ptr<Matrix> weights) {
  check(weights);
  const std::lock_guard lock(runtime_->busy);
  require(head_ && weights->view().outputs == head_->view().outputs && weights->view().inputs == head_->view().inputs,
          "a coarse head must have the shape of the head");
  coarse_head_ = std::move(weights);
}

void Program::run(const BatchArrays& arrays, float* logits, Index size) {
  const std::lock_guard lock(runtime_->busy);
  require(head_ != nullptr, "the program has no head");
  Batch batch(arrays, *pages_);
  const Index vocabulary = head_->view().outputs;
  require(size == Index(batch.want.size()) * vocabulary, "wrong size of logits");
  if (batch.rows() == 0) return;
  for (Buffer& buffer : buffers_) buffer.memory.reserve(batch.rows() * buffer.width * sizeof(float));
  forget_rotations();
  for (const Call& call : calls_) call(batch);
  if (!arrays.shortlist.empty()) {
    require(cap_ == 0, "capped logits take no shortlist");
    return head_->multiply_some(at(head_input_, 0), stride(head_input_), batch.rows(), arrays.shortlist, logits);
  }
  const Matrix& head = coarse_head_ ? *coarse_head_ : *head_;
  head.multiply(at(head_input_, 0), stride(head_input_), batch.rows(), nullptr, logits, vocabulary);
  for (Index row = 0; coarse_head_ && row < batch.rows(); row++)
    head_->rescore(at(head_input_, row), logits + row * vocabulary);
  if (cap_ == 0) return;
  runtime_->pool.run_ranges(size, kValuesPerTask, [&](Index first, Index last, Index) {
    kernels_.soft_cap(logits + first, cap_, last - first);
  });
}

}  // namespace foredraft
