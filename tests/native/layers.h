// Experts and recurrent layers against plain arithmetic, through a program of their own.
#pragma once

#include "network.h"

namespace foredraft::test {

// An embedding, a convolution, a recurrence and a mixture of experts, with the identity as its head.
class Layers {
 public:
  static constexpr Index kTokens = 20, kKeyDim = 5, kHeads = 2, kValueDim = 35, kWidth = kHeads * kValueDim;
  static constexpr Index kTaps = 3, kExperts = 4, kChosen = 2, kInner = 21;

  Layers(const std::shared_ptr<Runtime>& runtime, bool mamba)
      : mamba_(mamba),
        table_(runtime, Format::kF32, kTokens, kWidth, random_, 64),
        gate_(runtime, Format::kF32, kExperts * kGroup, kWidth, random_),
        up_(runtime, Format::kBf16, kExperts * kGroup, kWidth, random_),
        down_(runtime, Format::kF32, kExperts * 3 * kGroup, kInner, random_),
        taps_(random_values(random_, kWidth * kTaps, 128)),
        pages_(std::make_shared<KvPages>(runtime)),
        program_(runtime, pages_) {
    const Convolution convolution(kWidth, taps_, {}, Activation::kSilu);
    const Recurrence recurrence({1, kKeyDim, kHeads, kValueDim, false}, {-1, 0}, {0.5, 0},
                                mamba ? Floats{2, 3} : Floats{});
    pages_->add_group(0);
    const auto [state, row] = pages_->add_recurrent(convolution.state_bytes(), convolution.row_bytes());
    const auto [next_state, next_row] = pages_->add_recurrent(recurrence.state_bytes(), recurrence.row_bytes());
    for (Index page = 0; page < 2 + kTokens; page++) pages_->open(page, std::min<Index>(page, 2));

    const auto buffer = [&] { return Columns{program_.add_buffer(kWidth), 0, kWidth}; };
    const auto some = [](Columns all, Index offset, Index width) { return Columns{all.buffer, offset, width}; };
    const Columns embedded = buffer(), x = buffer(), mixed = buffer(), out = buffer();
    program_.embed(table_.matrix, false, embedded);
    program_.convolve(embedded, x, convolution, {state, row});
    program_.recur(some(x, 0, kKeyDim), some(x, kKeyDim, kKeyDim), x, some(x, 20, kHeads),
                   mamba ? std::nullopt : std::optional(some(x, 30, kHeads)), mixed, recurrence,
                   {next_state, next_row});
    program_.mix_experts(mixed, some(embedded, 0, kExperts), out,
                         std::make_shared<Experts>(
                             runtime, Routing{kExperts, kChosen, false, true, {}, Floats(kExperts, 1)},
                             Projection{gate_.matrix, {}}, Projection{up_.matrix, {}}, Projection{down_.matrix, {}},
                             Activation::kSilu, Clamp{mamba ? 1.7f : 0, mamba ? 0.5f : 0}));
    Floats identity(kWidth * kWidth);
    for (Index i = 0; i < kWidth; i++) identity[i * kWidth + i] = 1;
    auto head = std::make_shared<Matrix>(runtime, Format::kF32, kWidth, kWidth);
    head->fill(0, kWidth, Format::kF32, reinterpret_cast<const std::byte*>(identity.data()), identity.size() * 4);
    program_.set_head(out, head, 0);
  }

  // Tokens [first, last), whose inputs are saved. The earlier ones are replayed from theirs.
  Floats run(Index first, Index last) {
    BatchArrays arrays{{}, {}, {0, last - first}, {last}, {}, {0, 0}, {0}, {0, 1}, {}, {0, last}};
    for (Index token = 0; token < last; token++) {
      if (token >= first) arrays.tokens.push_back(token), arrays.want.push_back(token - first);
      const auto place = [](Index after) { return after < 0 ? -1 : after % 3 ? -1 - after % 3 : 1; };
      extend(arrays.steps, {std::max<Index>(token - first, -1), 2 + token, place(token - 1), place(token)});
    }
    Floats out((last - first) * kWidth);
    program_.run(arrays, out.data(), out.size());
    return out;
  }

  Row expected() const {
    using namespace reference;
    Row all;
    Rows state(kWidth, Row(kKeyDim));
    for (Index token = 0; token < kTokens; token++) {
      Row x(kWidth), mixed;
      for (Index i = 0; i < kWidth; i++) {
        for (Index back = 0; back < kTaps && back <= token; back++)
          x[i] += taps_[(i + 1) * kTaps - 1 - back] * table_.stored[token - back][i];
        x[i] = activate(Activation::kSilu, x[i]);
      }
      const Row query = slice(x, 0, kKeyDim), key = slice(x, kKeyDim, kKeyDim);
      for (Index i = 0; i < kWidth; i++) {
        const Index head = i / kValueDim;
        const double time = std::log1p(std::exp(x[20 + head] + (head ? 0 : 0.5)));
        for (double& entry : state[i]) entry *= std::exp(-std::exp(head - 1.0) * time);
        const double written = mamba_ ? x[i] * time : (x[i] - dot(key, state[i])) / (1 + std::exp(-x[30 + head]));
        for (Index k = 0; k < kKeyDim; k++) state[i][k] += key[k] * written;
        mixed.push_back(dot(query, state[i]) + (mamba_ ? (2 + head) * x[i] : 0));
      }
      extend(all, mix(mixed, slice(table_.stored[token], 0, kExperts)));
    }
    return all;
  }

 private:
  Row mix(const Row& x, const Row& scores) const {
    using namespace reference;
    Indices order(kExperts);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](Index a, Index b) { return scores[a] > scores[b]; });
    const Row gates = linear(x, gate_.stored, {}), ups = linear(x, up_.stored, {});
    Row out(kWidth);
    for (Index expert : {order[0], order[1]}) {
      Row inner;
      for (Index i = expert * kGroup; i < expert * kGroup + kInner; i++) {
        const double gate = std::min(gates[i], 0.5);
        inner.push_back(mamba_ ? gate / (1 + std::exp(-1.7 * gate)) * (std::clamp(ups[i], -0.5, 0.5) + 1)
                               : activate(Activation::kSilu, gates[i]) * ups[i]);
      }
      const double weight = std::exp(scores[expert]) / (std::exp(scores[order[0]]) + std::exp(scores[order[1]]));
      for (Index i = 0; i < kWidth; i++) out[i] += weight * dot(inner, down_.stored[expert * 3 * kGroup + i]);
    }
    return out;
  }

  bool mamba_;
  std::mt19937 random_{6};
  Weights table_, gate_, up_, down_;
  Floats taps_;
  std::shared_ptr<KvPages> pages_;
  Program program_;
};

}  // namespace foredraft::test
