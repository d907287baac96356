// The boundary between generic code and the kernels, which are compiled once per instruction set.
// Plain data only: an inline function here would be compiled with wide instructions and could be linked into
// generic code.
#pragma once

#include <cstddef>
#include <cstdint>

namespace foredraft {

using Index = std::ptrdiff_t;

// Inputs come in groups of this many values: the unit of quantisation, of padding, and of positions in a KV page.
constexpr Index kGroup = 32;
constexpr Index kFixed16Group = 128;
// A recurrent state is stored in blocks of this many value columns, which do not depend on each other.
constexpr Index kStateColumns = 32;

// The float formats, 16-bit fixed point, and the block formats of kernels/blocks.h.
// clang-format off
enum class Format : int {
  kF32, kBf16, kF16, kFixed16,
  kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ8_0, kQ2K, kQ3K, kQ4K, kQ5K, kQ6K, kIq4Nl, kIq4Xs, kMxfp4, kCoded,
};
// clang-format on
enum class Activation : int { kSilu, kGeluTanh, kGeluErf, kRelu, kSigmoid, kIdentity };

// gpt-oss's activation: SiLU with a steeper `slope`, of a gate and a factor that are kept within `limit`.
struct Clamp {
  float slope, limit;
};

// A weight matrix in panels of `Kernels::panel_width` outputs, each laid out in the order that it is read.
struct MatrixView {
  std::byte* data;
  Format format;
  Index outputs, inputs, groups, panel_bytes;
  // Block formats only.
  float unit;  // a power of two that multiplies every weight
  int8_t codebook[16];
};

// Weights as a checkpoint holds them, one output a row.
struct SourceView {
  const std::byte* data;
  Format format;
  Index row_bytes, block_bytes;
  const float* importance;  // how much an error in each input's weights matters, if they are quantised
};

struct LinearJob {
  MatrixView weights;
  const float* bias;  // may be null
  const std::byte* packed_rows;
  Index rows;
  float* out;
  Index out_stride;
  Index first_output = 0;  // the one that goes first in a row of `out`
};

// A page holds, for each state and KV head, a block of kGroup positions: int16 keys, int16 values, then their scales.
struct KvShape {
  Index heads, head_dim, groups, block_bytes;
};

// A new row in a cache. Slots before `chain` are its unbranched history; `branch` lists its other ancestors' slots,
// rising, and ends with its own. So its position is chain + branch_size - 1.
struct RowPlace {
  Index table;  // where its sequence's page table starts
  Index chain;
  const Index* branch;
  Index branch_size;
  Index slot, position;
  Index end;  // of its sequence's slots
};

// A few queries of one sequence against one KV head. Query i is head (first + i) % heads of row (first + i) / heads.
struct AttentionJob {
  KvShape shape;
  std::byte* const* pages;
  Index block_offset;
  const RowPlace* places;
  const float* queries;
  Index query_stride;
  float* out;
  Index out_stride;
  Index heads, first, count;
  Index window;  // 0 for none
  Index start;   // the first position that has keys
  float scale;
  const float* sinks;  // for each of the `heads`, a score that takes weight and has no value; may be null
  float* scratch;      // count * (2 * groups + pages) * kGroup values
};

// `from` and `to` hold the last taps - 1 rows, and may be the same.
struct ConvolutionStep {
  const float* from;
  float* to;
  const float *row, *weights;
  Index weights_stride;
  const float* bias;
  Index taps, columns;
  Activation activation;
  float* out;
};

// One block of one head's state, as key_dim rows of kStateColumns. `from` and `to` may be the same.
struct RecurrenceStep {
  const float* from;
  float* to;
  const float *key, *value, *query;  // with no query there is no `out`
  Index key_dim, columns;
  float decay, strength;
  bool corrects;  // whether what the state already holds under this key is taken off the value
  float skip;
  float* out;
};

struct Kernels {
  const char* name;
  Index panel_width;
  bool fixed16_is_faster;  // than float arithmetic on 16-bit weights
  Index attention_tile;    // the most queries in an AttentionJob

  Index (*panel_bytes)(Format, Index groups);
  // Fills outputs [first, first + count) of one panel from the source's rows.
  void (*pack_weights)(const MatrixView&, const SourceView&, Index first, Index count);
  void (*read_output)(const MatrixView&, Index output, float* out);

  Index (*packed_row_bytes)(const MatrixView&);
  void (*pack_row)(const MatrixView&, const float* in, Index row, Index rows, std::byte* packed);
  // The same, from a row that was packed alone.
  void (*copy_row)(const MatrixView&, const std::byte* alone, Index row, Index rows, std::byte* packed);
  // `scratch` holds rows * panel_width values.
  void (*linear)(const LinearJob&, Index first_panel, Index last_panel, float* scratch);

  void (*store_kv)(const KvShape&, std::byte* block, Index position, const float* key, const float* value);
  void (*copy_kv)(const KvShape&, const std::byte* from, Index from_position, std::byte* to, Index to_position);
  void (*attend)(const AttentionJob&);

  // Layer norm if `centred`, else RMS norm. `bias` may be null.
  void (*normalize)(const float* in, const float* gain, const float* bias, bool centred, float epsilon, Index size,
                    float* out);
  // The largest value in each run of panel_width.
  void (*panel_peaks)(const float* in, Index size, float* out);
  void (*rotate)(const float* in, const float* cosines, const float* sines, Index half, float* out);
  // out = in * factor + addend, where `addend` may be null.
  void (*scale)(const float* in, float factor, const float* addend, Index size, float* out);
  // values = cap * tanh(values / cap)
  void (*soft_cap)(float* values, float cap, Index size);
  // out = activation(in) * factor, where `factor` may be null.
  void (*activate)(Activation, const float* in, const float* factor, Index size, float* out);
  void (*activate_clamped)(Clamp, const float* in, const float* factor, Index size, float* out);

  void (*convolve)(const ConvolutionStep&);
  void (*recur)(const RecurrenceStep&);
};

}  // namespace foredraft
