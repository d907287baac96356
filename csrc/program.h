#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "batch.h"
#include "experts.h"
#include "matrix.h"
#include "recurrent.h"

namespace foredraft {

// Columns [offset, offset + width) of every row of one of a program's buffers.
struct Columns {
  Index buffer, offset, width;
};

// Which rows a row attends to. models/graph.py describes each.
enum class Sight { kCausal, kEarlier, kText, kBlock };

// A forward pass, as a list of kernel calls over buffers that have one row per token. Python appends the calls once;
// each is checked then, so that running needs to check only the batch.
class Program {
 public:
  Program(std::shared_ptr<Runtime> runtime, std::shared_ptr<KvPages> pages);
  Program(const Program&) = delete;

  Index add_buffer(Index width);

  // Looks each row up by its token, or by its position.
  void embed(std::shared_ptr<Matrix> table, bool by_position, Columns out);
  // Normalises each run of `size` columns. The gain and bias repeat along the row. An empty bias is none.
  void normalize(Columns in, Columns out, Index size, std::vector<float> gain, std::vector<float> bias, bool centred,
                 float epsilon);
  void linear(Columns in, Columns out, std::shared_ptr<Matrix> weights, std::vector<float> bias);
  // Rotates the first 2 * frequencies.size() columns of each head by the row's position, and scales them.
  // With `at_root`, a tentative row takes the position of its tree's first.
  void rotate(Columns in, Columns out, Index head_dim, std::vector<float> frequencies, float scale,
              bool at_root = false);
  void store_kv(Columns keys, Columns values, Index state);
  // No row sees a position before `start`, which is 0 or 1. One that sees nothing gets zeros.
  void attend(Columns queries, Columns out, Index state, float scale, std::vector<float> sinks = {},
              Sight sight = Sight::kCausal, Index start = 0);
  void mix_experts(Columns in, Columns scores, Columns out, std::shared_ptr<Experts> experts);
  // Their states are at `place`, which KvPages::add_recurrent gave.
  void convolve(Columns in, Columns out, Convolution convolution, RecurrentPlace place);
  void recur(Columns queries, Columns keys, Columns values, Columns times, std::optional<Columns> strengths,
             Columns out, Recurrence recurrence, RecurrentPlace place);
  // `in` repeats runs of these widths. `out` gets all the first runs, then all the second, and so on.
  void regroup(Columns in, Columns out, std::vector<Index> widths);
  // out = activation(in) * gate. With a gate, `in` may be a single column.
  void activate(Columns in, Columns out, Activation activation, std::optional<Columns> gate);
  // out = in * factor + addend. Each factor holds for `period` positions, and the last for all that follow.
  void scale(Columns in, Columns out, std::vector<float> factors, Index period, std::optional<Columns> addend);
  // Drops the rows that nobody wants from these buffers, and from the rest of the pass.
  void keep_wanted(std::vector<Index> buffers);
  // The last call. Logits are soft-capped unless `cap` is 0.
  void set_head(Columns in, std::shared_ptr<Matrix> weights, float cap);
  // For drafts: a cheaper copy of the head scores every token, and the head itself only the likeliest.
  void set_coarse_head(std::shared_ptr<Matrix> weights);

  // Writes the wanted rows' logits, which must be `size` values in all. With a shortlist, it writes only those.
  void run(const BatchArrays& arrays, float* logits, Index size);

 private:
  struct Buffer {
    explicit Buffer(Index width) : width(width) {}
    Index width;
    Memory memory;
  };

  // The cosines, then the sines, for each row of the pass. Layers with the same frequencies share one.
  struct Rotation {
    std::vector<float> frequencies;
    float scale;
    bool at_root;
    std::vector<float> table;  // empty until this pass needs it
  };

  using Call = std::function<void(Batch&)>;

  void append(Call call);
  void check(Columns columns, Index width) const;
  void check(const std::shared_ptr<Matrix>& matrix) const;
  void check(RecurrentPlace place, Index state_bytes, Index row_bytes) const;
  RowSpan<const float> reading(Columns columns) const { return {at(columns, 0), stride(columns)}; }
  RowSpan<float> writing(Columns columns) const { return {at(columns, 0), stride(columns)}; }
  Index stride(Columns columns) const { return buffers_[columns.buffer].width; }
  float* at(Columns columns, Index row) const {
    return buffers_[columns.buffer].memory.floats() + row * stride(columns) + columns.offset;
  }
  template <class Work>
  void for_rows(const Batch& batch, Index width, const Work& work);
  void run_attention(const Batch& batch, Columns queries, Columns out, const KvPages::State& state, float scale,
                     const float* sinks, Sight sight, Index start);
  void tabulate(Rotation& rotation, const Batch& batch);
  void forget_rotations();

  std::shared_ptr<Runtime> runtime_;
  const Kernels& kernels_;
  std::shared_ptr<KvPages> pages_;
  std::deque<Buffer> buffers_;
  std::deque<Rotation> rotations_;
  std::vector<Call> calls_;
  Columns head_input_{};
  float cap_ = 0;
  std::shared_ptr<Matrix> head_, coarse_head_;
};

}  // namespace foredraft
