#pragma once

#include <memory>
#include <vector>

#include "runtime.h"

namespace foredraft {

// The memory behind a model's KV caches. A page holds kGroup consecutive slots of every state in one group, and the
// states of a group have the same window. Python numbers the pages, and decides which of them make up a cache.
//
// A model with recurrent layers has two more groups, numbered after those. A state page holds all those layers' states,
// and a row page what one tentative row gave them.
class KvPages {
 public:
  // The keys and values of one layer: a block for each head, from `offset` in a page of its group.
  struct State {
    KvShape shape;
    Index group, offset;
  };

  explicit KvPages(std::shared_ptr<Runtime> runtime) : runtime_(std::move(runtime)) {}
  KvPages(const KvPages&) = delete;

  // Both return the new index, and come before the first page. A window of 0 is none.
  Index add_group(Index window);
  Index add_state(Index group, Index heads, Index head_dim);

  // Makes room for one recurrent layer, after the last call of those two. Returns its offsets in both kinds of page.
  std::pair<Index, Index> add_recurrent(Index state_bytes, Index row_bytes);

  void open(Index page, Index group);
  void drop(Index page);
  void copy_page(Index source, Index target);
  // In order, within one group. A slot is page * kGroup + its place in the page.
  void copy_slots(const std::vector<Index>& sources, const std::vector<Index>& targets);

  const Runtime* runtime() const { return runtime_.get(); }
  // Those that have a page table.
  Index groups() const { return Index(groups_.size()) - 2 * recurrent_; }
  Index state_group() const { return groups(); }
  Index row_group() const { return groups() + 1; }
  Index window(Index group) const { return checked_group(group).window; }
  Index page_bytes(Index group) const { return checked_group(group).page_bytes; }
  State state(Index index) const;
  // The caller holds the runtime.
  std::byte* data(Index page, Index group) const;

 private:
  struct Block {
    KvShape shape;
    Index offset;
  };

  struct Page {
    Page(Index group, Index bytes) : group(group), memory(bytes) {}
    Index group;
    Memory memory;
  };

  struct Group {
    Index window, page_bytes;
    std::vector<Block> blocks;
    size_t most_spare = 0;
    std::vector<std::unique_ptr<Page>> spare = {};  // kept, as fresh memory costs a page fault for every 4 KiB
  };

  const Group& checked_group(Index group) const;
  const Page& checked_page(Index page) const;

  std::shared_ptr<Runtime> runtime_;
  std::vector<Group> groups_;
  bool recurrent_ = false;
  std::vector<State> states_;
  std::vector<std::unique_ptr<Page>> pages_;
};

}  // namespace foredraft
