// Plain double-precision arithmetic, written for clarity, that the kernels are checked against.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels.h"

namespace reference {

using foredraft::Activation;
using foredraft::Index;
using Row = std::vector<double>;
using Rows = std::vector<Row>;
using Floats = std::vector<float>;

inline Row slice(const Row& row, Index first, Index count) {
  return {row.begin() + first, row.begin() + first + count};
}

inline double dot(const Row& a, const Row& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

inline Row add(Row a, const Row& b) {
  for (size_t i = 0; i < a.size(); i++) a[i] += b[i];
  return a;
}

inline Row linear(const Row& in, const Rows& weights, const Floats& bias) {
  Row out;
  for (size_t i = 0; i < weights.size(); i++) out.push_back(dot(in, weights[i]) + (bias.empty() ? 0 : bias[i]));
  return out;
}

inline Row normalize(Row row, const Floats& gain, const Floats& bias, bool centred, double epsilon) {
  const size_t size = gain.size();
  for (size_t first = 0; first < row.size(); first += size) {
    Row run = slice(row, first, size);
    const double mean = centred ? std::accumulate(run.begin(), run.end(), 0.0) / size : 0;
    for (double& value : run) value -= mean;
    const double deviation = std::sqrt(dot(run, run) / size + epsilon);
    for (size_t i = 0; i < size; i++) row[first + i] = run[i] / deviation * gain[i] + (bias.empty() ? 0 : bias[i]);
  }
  return row;
}

inline Row rotate(Row row, Index head_dim, const Floats& frequencies, Index position, double scale) {
  const size_t half = frequencies.size();
  for (size_t head = 0; head < row.size(); head += head_dim)
    for (size_t i = 0; i < half; i++) {
      const double angle = double(position) * frequencies[i], x = scale * row[head + i],
                   y = scale * row[head + half + i];
      row[head + i] = x * std::cos(angle) - y * std::sin(angle);
      row[head + half + i] = y * std::cos(angle) + x * std::sin(angle);
    }
  return row;
}

inline double activate(Activation activation, double x) {
  switch (activation) {
    case Activation::kSilu:
      return x / (1 + std::exp(-x));
    case Activation::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case Activation::kGeluErf:
      return x / 2 * (1 + std::erf(x / std::sqrt(2)));
    default:
      return std::max(x, 0.0);
  }
}

// The newest position's attention. `keys` and `values` have a row for each position so far.
inline Row attend(const Row& queries, const Rows& keys, const Rows& values, Index head_dim, Index window,
                  double scale) {
  const Index end = keys.size(), begin = window ? std::max<Index>(end - window, 0) : 0;
  const Index heads = queries.size() / head_dim, sharing = queries.size() / keys[0].size();
  Row out(queries.size());
  for (Index head = 0; head < heads; head++) {
    const Index column = head / sharing * head_dim;
    const Row query = slice(queries, head * head_dim, head_dim);
    Row weights;
    for (Index at = begin; at < end; at++)
      weights.push_back(std::exp(scale * dot(query, slice(keys[at], column, head_dim))));
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (Index at = begin; at < end; at++)
      for (Index i = 0; i < head_dim; i++)
        out[head * head_dim + i] += weights[at - begin] / total * values[at][column + i];
  }
  return out;
}

}  // namespace reference
