#include "batch.h"

#include <algorithm>

#include "require.h"

namespace foredraft {
namespace {

constexpr Index kMaxRows = 1 << 16;
constexpr Index kMaxLevels = 4096;

// Whether `starts` cuts `total` items into one run for each sequence.
bool divides(const std::vector<Index>& starts, size_t sequences, size_t total) {
  return starts.size() == sequences + 1 && starts.front() == 0 && starts.back() == Index(total) &&
         std::is_sorted(starts.begin(), starts.end());
}

}  // namespace

Batch::Batch(const BatchArrays& arrays, const KvPages& pages)
    : tokens(arrays.tokens),
      want(arrays.want),
      table_width_(arrays.page_tables.size() / std::max<Index>(pages.groups(), 1)),
      pages_(arrays.page_tables.size()) {
  const size_t sequences = arrays.lengths.size();
  require(rows() <= kMaxRows, "too many rows in one pass");
  require(divides(arrays.row_starts, sequences, tokens.size()) &&
              divides(arrays.parent_starts, sequences, arrays.parents.size()) &&
              divides(arrays.page_starts, sequences, table_width_) &&
              table_width_ * pages.groups() == Index(pages_.size()),
          "the arrays do not describe the same sequences");
  Index previous = -1;
  for (Index row : want) {
    require(row > previous && row < rows(), "wanted rows must rise and lie within the pass");
    previous = row;
  }
  for (size_t sequence = 0; sequence < sequences; sequence++) add_sequence(arrays, sequence, pages);
  if (!arrays.steps.empty()) add_steps(arrays, pages);
}

void Batch::add_steps(const BatchArrays& arrays, const KvPages& pages) {
  require(arrays.steps.size() % 4 == 0 && divides(arrays.step_starts, arrays.lengths.size(), arrays.steps.size() / 4),
          "the steps do not describe the same sequences");
  const auto state = [&](Index code) -> StateRef {
    if (code >= 0) return {pages.data(code, pages.state_group()), 0};
    require(code >= -kMaxLevels - 1, "scratch level out of range");
    levels = std::max(levels, -1 - code);
    return {nullptr, -2 - code};
  };
  for (const Index* step = arrays.steps.data(); step < arrays.steps.data() + arrays.steps.size(); step += 4) {
    require(step[0] >= -1 && step[0] < rows() && (step[0] >= 0 || step[1] >= 0) && step[3] != -1,
            "a step needs inputs, and a place for its state");
    steps_.push_back(
        {step[0], step[1] < 0 ? nullptr : pages.data(step[1], pages.row_group()), state(step[2]), state(step[3])});
  }
  for (size_t i = 0; i < arrays.lengths.size(); i++)
    steps.emplace_back(steps_.data() + arrays.step_starts[i], steps_.data() + arrays.step_starts[i + 1]);
}

void Batch::add_sequence(const BatchArrays& arrays, Index sequence, const KvPages& pages) {
  const auto count = [&](const std::vector<Index>& starts) { return starts[sequence + 1] - starts[sequence]; };
  const Index new_rows = count(arrays.row_starts), tree = count(arrays.parent_starts);
  const Index length = arrays.lengths[sequence], table = arrays.page_starts[sequence];
  require(length >= 0 && length <= count(arrays.page_starts) * kGroup - tree, "the pages do not hold the rows");
  const Index end = length + tree;
  require(new_rows <= end, "more rows than slots");
  const Index* parents = arrays.parents.data() + arrays.parent_starts[sequence];
  for (Index node = 0; node < tree; node++)
    require(parents[node] >= -1 && parents[node] < node, "a parent must come before its child");

  Index lowest = length;  // a tentative row may look back as far as the first of its tree does
  for (Index slot = end - new_rows; slot < end; slot++) {
    std::vector<Index>& branch = branches_.emplace_back();
    for (Index node = slot - length; node >= 0; node = parents[node]) branch.push_back(length + node);
    std::reverse(branch.begin(), branch.end());
    const Index chain = std::min(slot + 1, length), depth = branch.size();
    places.push_back({table, chain, branch.data(), depth, slot, chain + depth - 1, end});
    lowest = std::min(lowest, places.back().position);
  }
  for (Index group = 0; new_rows && group < pages.groups(); group++) {
    const Index window = pages.window(group), first = window ? std::max<Index>(lowest + 1 - window, 0) : 0;
    for (Index page = first / kGroup; page * kGroup < end; page++) {
      const Index entry = group * table_width_ + table + page;
      pages_[entry] = pages.data(arrays.page_tables[entry], group);
    }
  }
}

void Batch::keep_wanted() {
  steps.clear();  // their rows are gone
  for (size_t row = 0; row < want.size(); row++) {
    tokens[row] = tokens[want[row]];
    places[row] = places[want[row]];
    want[row] = row;
  }
  tokens.resize(want.size());
  places.resize(want.size());
}

}  // namespace foredraft
