// One row of a convolution or a recurrence. A prompt, a draft and a replay all take these same steps, so their bits
// agree.
#pragma once

#include "rowwise.h"

namespace foredraft::FOREDRAFT_ISA {

inline void convolve(const ConvolutionStep& step) {
  const Index size = step.columns, last = step.taps - 1;
  for (Index i = 0; i < size; i += kLanes) {
    Floats sum = load_some(step.bias + i, size - i);
    for (Index tap = 0; tap <= last; tap++) {
      const Floats value = load_some(tap < last ? step.from + tap * size + i : step.row + i, size - i);
      sum = multiply_add(load_some(step.weights + tap * step.weights_stride + i, size - i), value, sum);
      if (tap > 0) store_some(step.to + (tap - 1) * size + i, value, size - i);
    }
    store_some(step.out + i, apply(step.activation, sum), size - i);
  }
}

inline void recur(const RecurrenceStep& step) {
  constexpr Index kVectors = kStateColumns / kLanes;
  const auto columns = [&](const float* from, Index vector) FOREDRAFT_LAMBDA {
    return vector * kLanes < step.columns ? load_some(from + vector * kLanes, step.columns - vector * kLanes)
                                          : Floats{};
  };
  const float *const from = step.from, *const key = step.key, *const query = step.query ? step.query : key;
  float* const to = step.to;
  const Index key_dim = step.key_dim;
  const Floats decay = splat(step.decay);

  Floats recalled[kVectors] = {}, written[kVectors], read[kVectors] = {};
  for (Index i = 0; i < (step.corrects ? key_dim : 0); i++) {
    FOREDRAFT_UNROLL
    for (Index v = 0; v < kVectors; v++)
      recalled[v] = multiply_add(load<Floats>(from + i * kStateColumns + v * kLanes), splat(key[i]), recalled[v]);
  }
  FOREDRAFT_UNROLL
  for (Index v = 0; v < kVectors; v++) written[v] = (columns(step.value, v) - recalled[v] * decay) * step.strength;
  for (Index i = 0; i < key_dim; i++) {
    const Floats key_part = splat(key[i]), query_part = splat(query[i]);
    FOREDRAFT_UNROLL
    for (Index v = 0; v < kVectors; v++) {
      const Index at = i * kStateColumns + v * kLanes;
      const Floats state = multiply_add(key_part, written[v], load<Floats>(from + at) * decay);
      store(to + at, state);
      read[v] = multiply_add(query_part, state, read[v]);
    }
  }
  FOREDRAFT_UNROLL
  for (Index v = 0; v < kVectors; v++)
    if (step.out && v * kLanes < step.columns)
      store_some(step.out + v * kLanes, read[v] + columns(step.value, v) * step.skip, step.columns - v * kLanes);
}

}  // namespace foredraft::FOREDRAFT_ISA
