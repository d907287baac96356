#pragma once

#include <span>
#include <vector>

#include "kv_pages.h"

namespace foredraft {

// The arrays of a Batch in backends/executor.py, which describes them. Nothing about them has been checked.
struct BatchArrays {
  std::vector<Index> tokens, want, row_starts, lengths, parents, parent_starts, page_tables, page_starts;
  std::vector<Index> steps = {}, step_starts = {}, shortlist = {};
};

// Where a recurrent state is: in a page, or else at a level of scratch memory. Level -1 is the state before any row.
struct StateRef {
  std::byte* page;
  Index level;
};

struct Step {
  Index row;          // -1 for an earlier pass's, whose inputs are in `record`
  std::byte* record;  // null if this pass's row is not saved
  StateRef from, to;
};

// The rows of one pass, checked, each with the slots that it attends to.
struct Batch {
  Batch(const BatchArrays& arrays, const KvPages& pages);
  Batch(const Batch&) = delete;

  // Forgets the rows that are not wanted.
  void keep_wanted();
  Index rows() const { return Index(tokens.size()); }
  std::byte* const* page_table(Index row, Index group) const {
    return pages_.data() + group * table_width_ + places[row].table;
  }

  std::vector<Index> tokens;
  std::vector<RowPlace> places;
  std::vector<Index> want;
  std::vector<std::span<const Step>> steps;  // each sequence's
  Index levels = 0;

 private:
  void add_sequence(const BatchArrays& arrays, Index sequence, const KvPages& pages);
  void add_steps(const BatchArrays& arrays, const KvPages& pages);

  Index table_width_;
  std::vector<Step> steps_;
  std::vector<std::byte*> pages_;  // null where no row of this pass looks
  std::vector<std::vector<Index>> branches_;
};

}  // namespace foredraft
