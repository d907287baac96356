#pragma once

#include <memory>
#include <vector>

#include "matrix.h"

namespace foredraft {

// How a row's scores choose its experts and weigh them. Routing in models/graph.py describes the fields.
struct Routing {
  Index experts, chosen;
  bool sigmoid, normalized;
  std::vector<float> bias;     // may be empty
  std::vector<float> factors;  // one for each expert
};

// One of the three projections of all the experts. Each expert's outputs are padded to a multiple of kGroup.
struct Projection {
  std::shared_ptr<Matrix> weights;
  std::vector<float> bias;  // padded in the same way, or empty
};

// A layer's mixture of gated MLPs. A pass reads each expert that any row chose once, for all the rows that chose it.
class Experts {
 public:
  // A `clamp` with a limit of 0 is none.
  Experts(std::shared_ptr<Runtime> runtime, Routing routing, Projection gate, Projection up, Projection down,
          Activation activation, Clamp clamp);

  const Runtime* runtime() const { return runtime_.get(); }
  Index count() const { return routing_.experts; }
  Index width() const { return gate_.weights->view().inputs; }

  // The caller holds the runtime.
  void run(RowSpan<const float> in, RowSpan<const float> scores, RowSpan<float> out, Index rows) const;

 private:
  struct Choice {
    Index expert, place;  // `place` is among all the pass's choices, sorted by expert
    float weight;
  };
  struct Plan;
  struct Product;

  void route(const float* scores, Choice* choices) const;
  Plan plan(RowSpan<const float> scores, Index rows) const;
  void spread(const Plan& plan, const MatrixView& matrix, RowSpan<const float> in, Index rows, std::byte* packed) const;
  void multiply(const Plan& plan, std::initializer_list<Product> products) const;

  std::shared_ptr<Runtime> runtime_;
  Routing routing_;
  Projection gate_, up_, down_;
  Activation activation_;
  Clamp clamp_;
};

}  // namespace foredraft
