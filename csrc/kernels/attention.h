// Attention over int16 pages, as two products on the linear layers' tile.
//
// A row's result does not depend on what else is in the pass. Each score is a chain of its own. Slots that the row
// cannot see get a weight of exactly zero, which leaves the chain over the values untouched, and ancestors come in
// position order. The softmax total goes to lanes by position, not by slot.
#pragma once

#include "linear.h"

namespace foredraft::FOREDRAFT_ISA {

// Offsets into a block. Keys are panels with positions across the lanes; values have dimensions across them.
struct BlockLayout {
  Index dims, values, key_scales, value_scales;

  explicit BlockLayout(const KvShape& shape)
      : dims(shape.groups * kGroup),
        values(dims * kGroup * 2),
        key_scales(2 * values),
        value_scales(key_scales + kGroup * 4) {}
  Index key(Index position, Index dim) const {
    return ((position / kPanel * dims + dim) * kPanel + position % kPanel) * 2;
  }
  Index value(Index position, Index dim) const {
    return values + ((dim / kPanel * kGroup + position) * kPanel + dim % kPanel) * 2;
  }
};

// Rounds a head to int16, hands each value to `put`, and returns the scale.
template <class Put>
FOREDRAFT_INLINE float quantize_head(const float* head, Index size, Put put) {
  Floats peaks{}, poison{};
  for (Index dim = 0; dim < size; dim += kLanes) {
    const Floats value = load_some(head + dim, size - dim);
    peaks = max(peaks, abs(value)), poison += value * 0.f;
  }
  const float peak = max_lanes(peaks), inverse = peak > 0 ? 32767 / peak : 0;
  for (Index dim = 0; dim < size; dim += kLanes) {
    const Ints rounded = round_within(load_some(head + dim, size - dim) * inverse, -32767, 32767);
    for (Index lane = 0; lane < kLanes; lane++) put(dim + lane, int16_t(rounded[lane]));
  }
  return peak / 32767 + sum_lanes(poison);  // rounding must not hide a NaN
}

inline void store_kv(const KvShape& shape, std::byte* block, Index position, const float* key, const float* value) {
  const BlockLayout at(shape);
  store(block + at.key_scales + 4 * position,
        quantize_head(key, shape.head_dim, [&](Index dim, int16_t q) { store(block + at.key(position, dim), q); }));
  store(block + at.value_scales + 4 * position,
        quantize_head(value, shape.head_dim, [&](Index dim, int16_t q) { store(block + at.value(position, dim), q); }));
}

inline void copy_kv(const KvShape& shape, const std::byte* from, Index source, std::byte* to, Index target) {
  const BlockLayout at(shape);
  for (Index dim = 0; dim < shape.head_dim; dim++)
    store(to + at.key(target, dim), load<int16_t>(from + at.key(source, dim)));
  for (Index dim = 0; dim < shape.head_dim; dim += kPanel)
    __builtin_memcpy(to + at.value(target, dim), from + at.value(source, dim), I16::kLineBytes);
  store(to + at.key_scales + 4 * target, load<float>(from + at.key_scales + 4 * source));
  store(to + at.value_scales + 4 * target, load<float>(from + at.value_scales + 4 * source));
}

class Attention {
 public:
  explicit Attention(const AttentionJob& job) : job_(job), at_(job.shape), groups_(job.shape.groups) {
    for (Index query = 0; query < job.count; query++) {
      const RowPlace& row = place(query);
      first_page_ = min(first_page_, first_visible(row) / kGroup);  // a slot is never below its position
      end_page_ = max(end_page_, row.slot / kGroup + 1);
    }
    queries_ = reinterpret_cast<FloatInput*>(job.scratch);
    sums_ = job.scratch + job.count * at_.dims;
    scores_ = sums_ + job.count * at_.dims;
  }

  void run() {
    pack_queries();
    for (Index page = first_page_; page < end_page_; page++) score_page(page);
    float totals[kFloatRows];
    for (Index query = 0; query < job_.count; query++) {
      mask(query);
      totals[query] = exponentiate(query);
    }
    __builtin_memset(sums_, 0, job_.count * at_.dims * sizeof(float));
    for (Index page = first_page_; page < end_page_; page++) mix_page(page);
    for (Index query = 0; query < job_.count; query++) write(query, totals[query]);
  }

 private:
  static constexpr float kHidden = -__builtin_inff();

  const RowPlace& place(Index query) const { return job_.places[(job_.first + query) / job_.heads]; }
  Index offset(Index query, Index row_stride) const {
    const Index index = job_.first + query;
    return index / job_.heads * row_stride + index % job_.heads * job_.shape.head_dim;
  }
  Index first_visible(const RowPlace& row) const {
    return job_.window ? max(row.position + 1 - job_.window, job_.start) : job_.start;
  }
  const std::byte* block(Index page) const { return job_.pages[page] + job_.block_offset; }
  // Laid out [page][query][slot], which is how the second product reads its inputs.
  float* score(Index query, Index slot) const {
    return scores_ + ((slot / kGroup - first_page_) * job_.count + query) * kGroup + slot % kGroup;
  }
  // The keys, then the values, form one stream: where it will be two pages on.
  uintptr_t ahead_of(Index page, bool in_values) const {
    const Index next = page + 2;
    if (next < end_page_) return reinterpret_cast<uintptr_t>(block(next) + (in_values ? at_.values : 0));
    return reinterpret_cast<uintptr_t>(block(min(first_page_ + next - end_page_, end_page_ - 1)) + at_.values);
  }

  void pack_queries() {
    for (Index query = 0; query < job_.count; query++)
      for (Index group = 0; group < groups_; group++)
        pack_input<I16>(job_.queries + offset(query, job_.query_stride) + group * kGroup,
                        job_.shape.head_dim - group * kGroup, 1, queries_[group * job_.count + query]);
  }

  void score_page(Index page) {
    float* scores = score(0, page * kGroup);
    for (Index i = 0; i < job_.count * kGroup; i += kLanes) store(scores + i, Floats{});
    if (page + 2 < end_page_)
      for (Index byte = at_.key_scales; byte < job_.shape.block_bytes; byte += kCacheLine)
        __builtin_prefetch(block(page + 2) + byte);
    for (Index first = 0; first < kGroup; first += kPanel) {
      const Index keys = at_.key(first, 0);
      multiply<I16>(
          {block(page) + keys, queries_, groups_, scores + first, kGroup, ahead_of(page, false) + keys, kCacheLine},
          job_.count);
    }
    for (Index first = 0; first < kGroup; first += kLanes) {
      const Floats scale = load<Floats>(block(page) + at_.key_scales + 4 * first) * job_.scale;
      for (float* s = scores + first; s < scores + job_.count * kGroup; s += kGroup) store(s, load<Floats>(s) * scale);
    }
  }

  void mask(Index query) {
    const RowPlace& row = place(query);
    const Index visible = first_visible(row), begin = first_page_ * kGroup;
    for (Index slot = begin; slot < min(visible, row.chain); slot++) *score(query, slot) = kHidden;
    Index next = max(visible - row.chain, Index{0});
    for (Index slot = max(row.chain, begin); slot < end_page_ * kGroup; slot++) {
      if (next < row.branch_size && row.branch[next] == slot) {
        next++;
      } else {
        *score(query, slot) = kHidden;
      }
    }
  }

  // Turns scores into weights for the stored values, and returns the softmax total.
  float exponentiate(Index query) {
    const RowPlace& row = place(query);
    const Index begin = first_page_ * kGroup, end = end_page_ * kGroup, whole = row.chain / kLanes * kLanes;
    Floats peaks = splat(kHidden), totals{};
    for (Index slot = begin; slot < end; slot += kLanes) peaks = max(peaks, load<Floats>(score(query, slot)));
    const float sink = job_.sinks ? job_.sinks[(job_.first + query) % job_.heads] : kHidden;
    const float peak = max(sink, max_lanes(peaks));
    for (Index slot = begin; slot < end; slot += kLanes) {
      const Floats weights = exp(hide_negligible(load<Floats>(score(query, slot)) - peak));
      store(score(query, slot), weights);
      if (slot < whole) totals += weights;
    }
    for (Index position = max(whole, first_visible(row)); position <= row.position; position++)
      totals[position % kLanes] += *score(query, position < row.chain ? position : row.branch[position - row.chain]);
    for (Index slot = begin; slot < end; slot += kLanes) {
      const Floats weights = load<Floats>(score(query, slot));
      const Floats scales = load<Floats>(block(slot / kGroup) + at_.value_scales + slot % kGroup * 4);
      store(score(query, slot), weights == 0.f ? Floats{} : weights * scales);  // a hidden slot's scale may be NaN
    }
    return job_.sinks ? sum_lanes(totals) + exp(splat(sink - peak))[0] : sum_lanes(totals);
  }

  // Weights below e^-60 add nothing to a float sum, but would become slow denormals once scaled.
  static FOREDRAFT_INLINE Floats hide_negligible(Floats gap) { return gap < -60.f ? splat(kHidden) : gap; }

  void mix_page(Index page) {
    for (Index dim = 0; dim < job_.shape.head_dim; dim += kPanel) {
      const Index values = at_.value(0, dim);
      multiply<I16>({block(page) + values, score(0, page * kGroup), 1, sums_ + dim, at_.dims,
                     ahead_of(page, true) + values - at_.values, kCacheLine},
                    job_.count);
    }
  }

  void write(Index query, float total) {
    float* out = job_.out + offset(query, job_.out_stride);
    const bool sees_any = place(query).position >= job_.start;
    for (Index dim = 0; dim < job_.shape.head_dim; dim += kLanes)
      store_some(out + dim, sees_any ? load<Floats>(sums_ + query * at_.dims + dim) / total : Floats{},
                 job_.shape.head_dim - dim);
  }

  const AttentionJob& job_;
  const BlockLayout at_;
  const Index groups_;
  Index first_page_ = PTRDIFF_MAX, end_page_ = 0;
  FloatInput* queries_;
  float *sums_, *scores_;
};

inline void attend(const AttentionJob& job) { Attention(job).run(); }

}  // namespace foredraft::FOREDRAFT_ISA
