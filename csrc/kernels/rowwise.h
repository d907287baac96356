// The small operations on one row.
#pragma once

#include "formats.h"

namespace foredraft::FOREDRAFT_ISA {

inline void normalize(const float* in, const float* gain, const float* bias, bool centred, float epsilon, Index size,
                      float* out) {
  Floats sums{}, squares{}, lanes{};
  for (Index lane = 0; lane < kLanes; lane++) lanes[lane] = float(lane);
  for (Index i = 0; centred && i < size; i += kLanes) sums += load_some(in + i, size - i);
  const float mean = sum_lanes(sums) / float(size);
  for (Index i = 0; i < size; i += kLanes) {
    const Floats deviation = lanes < float(size - i) ? load_some(in + i, size - i) - mean : Floats{};
    squares = multiply_add(deviation, deviation, squares);
  }
  const float inverse = 1 / __builtin_sqrtf(sum_lanes(squares) / float(size) + epsilon);
  for (Index i = 0; i < size; i += kLanes) {
    const Floats value = (load_some(in + i, size - i) - mean) * inverse * load_some(gain + i, size - i);
    store_some(out + i, bias ? value + load_some(bias + i, size - i) : value, size - i);
  }
}

inline void panel_peaks(const float* in, Index size, float* out) {
  const Index whole = size / kPanel * kPanel;
  for (Index i = 0; i < whole; i += kPanel)
    *out++ = max_lanes(max(load<Floats>(in + i), load<Floats>(in + i + kLanes)));
  for (Index i = whole; i < size; i++) *out = i == whole ? in[i] : max(in[i], *out);
}

// Rotary position embedding, pairing dimension i with i + half.
inline void rotate(const float* in, const float* cosines, const float* sines, Index half, float* out) {
  for (Index i = 0; i < half; i += kLanes) {
    const Index count = half - i;
    const Floats x = load_some(in + i, count), y = load_some(in + half + i, count);
    const Floats cosine = load_some(cosines + i, count), sine = load_some(sines + i, count);
    store_some(out + i, x * cosine - y * sine, count);
    store_some(out + half + i, y * cosine + x * sine, count);
  }
}

inline void scale(const float* in, float factor, const float* addend, Index size, float* out) {
  for (Index i = 0; i < size; i += kLanes) {
    const Floats value = load_some(in + i, size - i) * factor;
    store_some(out + i, addend ? value + load_some(addend + i, size - i) : value, size - i);
  }
}

// Near zero the exponential form of tanh cancels its own digits, so a series takes over there.
inline void soft_cap(float* values, float cap, Index size) {
  for (Index i = 0; i < size; i += kLanes) {
    const Floats x = load_some(values + i, size - i) / cap, square = x * x;
    const Floats series = x * (1.f + square * (-1.f / 3 + square * (2.f / 15 - square * (17.f / 315))));
    store_some(values + i, cap * (square < 0.04f ? series : 1.f - 2.f / (1.f + exp(2.f * x))), size - i);
  }
}

FOREDRAFT_INLINE Floats apply(Activation activation, Floats x) {
  switch (activation) {
    case Activation::kSilu:
      return x / (1.f + exp(-x));
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is the logistic function of 2u
      return x / (1.f + exp(-1.59576912f * (x + 0.044715f * x * x * x)));
    case Activation::kGeluErf:
      for (Index lane = 0; lane < kLanes; lane++) x[lane] *= 0.5f + 0.5f * __builtin_erff(x[lane] * 0.707106781f);
      return x;
    case Activation::kSigmoid:
      return 1.f / (1.f + exp(-x));
    case Activation::kIdentity:
      return x;
    default:
      return max(Floats{}, x);
  }
}

inline void activate(Activation activation, const float* in, const float* factor, Index size, float* out) {
  for (Index i = 0; i < size; i += kLanes) {
    const Floats value = apply(activation, load_some(in + i, size - i));
    store_some(out + i, factor ? value * load_some(factor + i, size - i) : value, size - i);
  }
}

inline void activate_clamped(Clamp clamp, const float* in, const float* factor, Index size, float* out) {
  const Floats limit = splat(clamp.limit);
  for (Index i = 0; i < size; i += kLanes) {  // in this order, NaN passes through
    const Floats gate = min(limit, load_some(in + i, size - i)),
                 up = min(limit, max(-limit, load_some(factor + i, size - i)));
    store_some(out + i, gate / (1.f + exp(-clamp.slope * gate)) * (up + 1.f), size - i);
  }
}

}  // namespace foredraft::FOREDRAFT_ISA
