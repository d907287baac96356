#pragma once

#include <memory>
#include <vector>

#include "runtime.h"

namespace foredraft {

// The memory behind a model's KV caches. A page holds kGroup consecutive slots of every state in one group, and the
// states of a group have the same window. Python numbers the pages, and decides which of them make up a cache.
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

  void open(Index page, Index group);
  void drop(Index page);
  void copy_page(Index source, Index target);
  // In order, within one group. A slot is page * kGroup + its place in the page.
  void copy_slots(const std::vector<Index>& sources, const std::vector<Index>& targets);

  const Runtime* runtime() const { return runtime_.get(); }
  Index groups() const { return Index(groups_.size()); }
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

  struct Group {
    Index window, page_bytes;
    std::vector<Block> blocks;
  };

  struct Page {
    Page(Index group, Index bytes) : group(group), memory(bytes) {}
    Index group;
    Memory memory;
  };

  const Group& checked_group(Index group) const;
  const Page& checked_page(Index page) const;

  std::shared_ptr<Runtime> runtime_;
  std::vector<Group> groups_;
  std::vector<State> states_;
  std::vector<std::unique_ptr<Page>> pages_;
};

}  // namespace foredraft
