// Random weights, and a small network of odd sizes that makes every kernel call, both as a Program and in doubles.
#pragma once

#include <bit>
#include <memory>
#include <random>

#include "program.h"
#include "reference.h"

namespace foredraft::test {

using reference::Floats;
using reference::Row;
using reference::Rows;
using Indices = std::vector<Index>;
using Pages = std::vector<Indices>;  // for each page group

// One sequence's share of a batch. The slots before `length` are one text, and `parents` describes those after it.
struct Sequence {
  Pages pages;
  Indices tokens;
  Index length;
  Indices parents, want;
};

template <class T>
void extend(std::vector<T>& values, const std::vector<T>& more) {
  values.insert(values.end(), more.begin(), more.end());
}

inline bool rounds_to_bytes(Format format) { return format > Format::kFixed16; }
inline bool quantized(Format format) { return rounds_to_bytes(format) || format == Format::kFixed16; }

// Multiples of 1 / `divisor`, a power of two, with at most seven bits: every float format holds them exactly.
inline Floats random_values(std::mt19937& random, Index count, float divisor, float mean = 0) {
  Floats values(count);
  for (float& value : values) value = mean + float(int(random() % 255) - 127) / divisor;
  return values;
}

inline std::vector<uint16_t> narrow(const Floats& values, Format format) {
  std::vector<uint16_t> narrowed;
  for (float value : values) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t half = value == 0 ? 0 : (bits >> 16 & 0x8000) | ((bits & 0x7fffffff) - (112 << 23)) >> 13;
    narrowed.push_back(format == Format::kBf16 ? bits >> 16 : half);
  }
  return narrowed;
}

struct Weights {
  Weights(const std::shared_ptr<Runtime>& runtime, Format format, Index outputs, Index inputs, std::mt19937& random,
          float divisor = 512)
      : source(random_values(random, outputs * inputs, divisor)),
        matrix(std::make_shared<Matrix>(runtime, format, outputs, inputs)) {
    // In pieces that split panels. A quantised matrix takes each piece from another float format.
    for (Index first = 0, piece = 0, count; first < outputs; first += count, piece++) {
      count = std::min(outputs - first, 3 + 16 * piece);
      const Format from = quantized(format) ? Format(piece % 3) : format;
      const Floats rows(source.begin() + first * inputs, source.begin() + (first + count) * inputs);
      const std::vector<uint16_t> narrowed = narrow(rows, from);
      const void* data = from == Format::kF32 ? static_cast<const void*>(rows.data()) : narrowed.data();
      matrix->fill(first, count, from, static_cast<const std::byte*>(data),
                   rows.size() * (from == Format::kF32 ? 4 : 2));
    }
    Floats row(inputs);
    for (Index output = 0; output < outputs; output++) {
      runtime->kernels.read_output(matrix->view(), output, row.data());
      stored.emplace_back(row.begin(), row.end());
    }
  }

  Floats source;
  std::shared_ptr<Matrix> matrix;
  Rows stored;  // read back, so after quantisation
};

class Network {
 public:
  static constexpr Index kVocabulary = 67, kPositions = 80;

  Network(const std::shared_ptr<Runtime>& runtime, Format format)
      : runtime_(runtime), format_(format), memory_(std::make_shared<KvPages>(runtime)), program_(runtime, memory_) {
    for (Index window : {21, 0}) memory_->add_group(window);
    for (Index i = 0; i < kHeadDim / 2 - 3; i++) frequencies_.push_back(std::pow(0.7f, float(i)));
    for (Index layer = 0; layer < kLayers; layer++) {
      const bool plain = layer % 2;
      memory_->add_state(plain, kKvHeads, kHeadDim);
      layers_.push_back({plain, plain ? 0 : 21, Activation(layer), gain(kWidth), bias(plain ? kWidth : 0),
                         gain(kHeadDim), bias(kQueries + 2 * kKv), weights(kQueries + 2 * kKv, kWidth),
                         weights(kWidth, kQueries), weights(plain ? kInner : 2 * kInner, kWidth),
                         weights(kWidth, kInner)});
    }
    compile();
  }

  KvPages& memory() { return *memory_; }

  Pages new_pages() {
    Pages pages(2);
    for (Index i = 0; i < 6; i++) memory_->open(page_count_, i % 2), pages[i % 2].push_back(page_count_++);
    return pages;
  }

  void add_coarse_head() {
    program_.set_coarse_head(std::make_shared<Matrix>(runtime_, Format::kQ4K, kVocabulary, kWidth));
  }

  Floats run(const std::vector<Sequence>& sequences) {
    BatchArrays batch{{}, {}, {0}, {}, {}, {0}, {}, {0}};
    for (const Sequence& sequence : sequences) {
      for (Index row : sequence.want) batch.want.push_back(batch.tokens.size() + row);
      extend(batch.tokens, sequence.tokens), extend(batch.parents, sequence.parents);
      extend(batch.page_tables, sequence.pages[0]);
      batch.lengths.push_back(sequence.length);
      batch.row_starts.push_back(batch.tokens.size());
      batch.parent_starts.push_back(batch.parents.size());
      batch.page_starts.push_back(batch.page_tables.size());
    }
    for (const Sequence& sequence : sequences) extend(batch.page_tables, sequence.pages[1]);
    Floats logits(batch.want.size() * kVocabulary);
    program_.run(batch, logits.data(), logits.size());
    return logits;
  }

  // The logits of every position, end to end.
  Row expected(const Indices& tokens) const {
    using namespace reference;
    Row logits;
    std::vector<Rows> keys(kLayers), values(kLayers);
    for (size_t position = 0; position < tokens.size(); position++) {
      Row state = add(tokens_.stored[tokens[position]], positions_.stored[position]);
      for (Index i = 0; i < kLayers; i++) {
        const Layer& layer = layers_[i];
        const auto normed = [&] { return normalize(state, layer.gain, layer.bias, layer.plain, kEpsilon); };
        const Row qkv = linear(normed(), layer.qkv.stored, layer.qkv_bias);
        Row qk = normalize(slice(qkv, 0, kQueries + kKv), layer.head_gain, {}, false, kEpsilon);
        qk = reference::rotate(qk, kHeadDim, frequencies_, position, kRopeScale);
        keys[i].push_back(slice(qk, kQueries, kKv));
        values[i].push_back(slice(qkv, kQueries + kKv, kKv));
        const Row mixed = attend(slice(qk, 0, kQueries), keys[i], values[i], kHeadDim, layer.window, kScale);
        state = add(state, linear(mixed, layer.out.stored, layer.bias));
        const Row up = linear(normed(), layer.up.stored, {});
        Row hidden;
        for (Index j = 0; j < kInner; j++)
          hidden.push_back(activate(layer.activation, up[j]) * (layer.plain ? 1 : up[kInner + j]));
        for (double& value : hidden) value *= kFactors[std::min<size_t>(position / kPeriod, 2)];
        state = add(state, linear(hidden, layer.down.stored, {}));
      }
      const Row row = linear(normalize(state, final_gain_, {}, false, kEpsilon), tokens_.stored, {});
      for (double value : row) logits.push_back(kCap * std::tanh(value / kCap));
    }
    return logits;
  }

 private:
  static constexpr Index kLayers = 4, kWidth = 37, kInner = 21, kKvHeads = 2, kHeadDim = 34;
  static constexpr Index kKv = kKvHeads * kHeadDim, kQueries = 2 * kKv;
  static constexpr float kEpsilon = 1e-2f, kScale = 0.2f, kRopeScale = 0.9f, kCap = 30;
  static constexpr Index kPeriod = 20;
  const Floats kFactors{1, 0.5f, 0.75f};

  struct Layer {
    bool plain;  // layer norm and no gate, rather than RMS norm and a gate
    Index window;
    Activation activation;
    Floats gain, bias, head_gain, qkv_bias;
    Weights qkv, out, up, down;
  };

  Floats gain(Index size) { return random_values(random_, size, 512, 1); }
  Floats bias(Index size) { return random_values(random_, size, 512); }
  Weights weights(Index outputs, Index inputs, float divisor = 512) {
    return {runtime_, format_, outputs, inputs, random_, divisor};
  }
  Columns buffer(Index width) { return {program_.add_buffer(width), 0, width}; }

  void compile() {
    const Columns state = buffer(kWidth), normed = buffer(kWidth), qkv = buffer(kQueries + 2 * kKv);
    const Columns mixed = buffer(kQueries), both = buffer(2 * kInner), hidden = buffer(kInner);
    const Columns qk{qkv.buffer, 0, kQueries + kKv}, rotated = buffer(kQueries + kKv);
    program_.embed(tokens_.matrix, false, state);
    program_.embed(positions_.matrix, true, normed);
    program_.scale(normed, state, {1}, 1, state);
    for (Index i = 0; i < kLayers; i++) {
      const Layer& layer = layers_[i];
      const auto gate = layer.plain ? std::nullopt : std::optional(Columns{both.buffer, kInner, kInner});
      program_.normalize(state, normed, layer.gain.size(), layer.gain, layer.bias, layer.plain, kEpsilon);
      program_.linear(normed, qkv, layer.qkv.matrix, layer.qkv_bias);
      program_.normalize(qk, qk, layer.head_gain.size(), layer.head_gain, {}, false, kEpsilon);
      program_.rotate(qk, rotated, kHeadDim, frequencies_, kRopeScale);
      program_.store_kv({rotated.buffer, kQueries, kKv}, {qkv.buffer, kQueries + kKv, kKv}, i);
      if (i == kLayers - 1) program_.keep_wanted({rotated.buffer, state.buffer});
      program_.attend({rotated.buffer, 0, kQueries}, mixed, i, kScale);
      program_.linear(mixed, normed, layer.out.matrix, layer.bias);
      program_.scale(normed, state, {1}, 1, state);
      program_.normalize(state, normed, layer.gain.size(), layer.gain, layer.bias, layer.plain, kEpsilon);
      program_.linear(normed, {both.buffer, 0, gate ? 2 * kInner : kInner}, layer.up.matrix, {});
      program_.activate({both.buffer, 0, kInner}, hidden, layer.activation, gate);
      program_.linear(hidden, normed, layer.down.matrix, {});
      program_.scale(normed, state, kFactors, kPeriod, state);
    }
    program_.normalize(state, normed, final_gain_.size(), final_gain_, {}, false, kEpsilon);
    program_.set_head(normed, tokens_.matrix, kCap);
  }

  std::shared_ptr<Runtime> runtime_;
  Format format_;
  std::shared_ptr<KvPages> memory_;
  Index page_count_ = 0;
  Program program_;
  std::mt19937 random_{1};
  Weights tokens_ = weights(kVocabulary, kWidth, 64), positions_ = weights(kPositions, kWidth, 64);
  Floats final_gain_ = gain(kWidth), frequencies_;
  std::vector<Layer> layers_;
};

}  // namespace foredraft::test
