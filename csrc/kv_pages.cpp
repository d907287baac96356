#include "kv_pages.h"

#include <cstring>
#include <utility>

#include "require.h"

namespace foredraft {
namespace {

constexpr Index kMaxCount = 4096;  // of states, of heads, and of dimensions in a head
constexpr Index kBlocksPerTask = 32;
constexpr Index kMaxLayerBytes = Index{1} << 32;
constexpr size_t kSpareStates = 1, kSpareRows = 16;

}  // namespace

Index KvPages::add_group(Index window) {
  const std::lock_guard lock(runtime_->busy);
  require(window >= 0 && pages_.empty() && !recurrent_, "cannot add that group");
  groups_.push_back({window, 0, {}});
  return groups() - 1;
}

Index KvPages::add_state(Index group, Index heads, Index head_dim) {
  const std::lock_guard lock(runtime_->busy);
  const Index offset = page_bytes(group);
  for (Index size : {heads, head_dim}) require(size >= 1 && size <= kMaxCount, "attention size out of range");
  require(Index(states_.size()) < kMaxCount && pages_.empty() && !recurrent_, "cannot add another state");
  const Index groups = (head_dim + kGroup - 1) / kGroup;
  const Index slot_bytes = 2 * (groups * kGroup * sizeof(int16_t) + sizeof(float));
  const KvShape shape{heads, head_dim, groups, kGroup * slot_bytes};
  for (Index head = 0; head < heads; head++)
    groups_[group].blocks.push_back({shape, offset + head * shape.block_bytes});
  groups_[group].page_bytes += heads * shape.block_bytes;
  states_.push_back({shape, group, offset});
  return states_.size() - 1;
}

std::pair<Index, Index> KvPages::add_recurrent(Index state_bytes, Index row_bytes) {
  const std::lock_guard lock(runtime_->busy);
  for (Index size : {state_bytes, row_bytes}) require(size >= 0 && size <= kMaxLayerBytes, "state size out of range");
  require(pages_.empty(), "cannot add another state");
  if (!std::exchange(recurrent_, true))
    for (size_t most_spare : {kSpareStates, kSpareRows}) groups_.push_back({0, 0, {}, most_spare});
  const auto extend = [&](Index group, Index size) {
    return std::exchange(groups_[group].page_bytes, page_bytes(group) + (size + 63) / 64 * 64);
  };
  return {extend(state_group(), state_bytes), extend(row_group(), row_bytes)};
}

void KvPages::open(Index page, Index group) {
  const std::lock_guard lock(runtime_->busy);
  require(page >= 0 && page < Index{1} << 24, "page number out of range");
  const Index size = page_bytes(group);
  std::vector<std::unique_ptr<Page>>& spare = groups_[group].spare;
  auto opened = spare.empty() ? std::make_unique<Page>(group, std::max<Index>(size, 1)) : std::move(spare.back());
  if (!spare.empty()) spare.pop_back();
  if (page >= Index(pages_.size())) pages_.resize(page + 1);
  pages_[page] = std::move(opened);
}

void KvPages::drop(Index page) {
  const std::lock_guard lock(runtime_->busy);
  Group& group = groups_[checked_page(page).group];
  if (group.spare.size() < group.most_spare) group.spare.push_back(std::move(pages_[page]));
  pages_[page].reset();
}

void KvPages::copy_page(Index source, Index target) {
  const std::lock_guard lock(runtime_->busy);
  const Page& from = checked_page(source);
  std::memmove(data(target, from.group), from.memory.bytes(), from.memory.size());
}

void KvPages::copy_slots(const std::vector<Index>& sources, const std::vector<Index>& targets) {
  const std::lock_guard lock(runtime_->busy);
  require(sources.size() == targets.size() && !sources.empty(), "each slot needs a target");
  const Index group = checked_page(sources[0] / kGroup).group;
  std::vector<std::byte*> from, to;
  for (size_t i = 0; i < sources.size(); i++) {
    require(sources[i] >= 0 && targets[i] >= 0 && sources[i] != targets[i], "cannot copy that slot");
    from.push_back(data(sources[i] / kGroup, group)), to.push_back(data(targets[i] / kGroup, group));
  }
  const std::vector<Block>& blocks = groups_[group].blocks;
  runtime_->pool.run_ranges(blocks.size(), kBlocksPerTask, [&](Index first, Index last, Index) {
    for (const Block* block = &blocks[first]; block < blocks.data() + last; block++)
      for (size_t i = 0; i < from.size(); i++)
        runtime_->kernels.copy_kv(block->shape, from[i] + block->offset, sources[i] % kGroup, to[i] + block->offset,
                                  targets[i] % kGroup);
  });
}

KvPages::State KvPages::state(Index index) const {
  require(index >= 0 && index < Index(states_.size()), "no such state");
  return states_[index];
}

std::byte* KvPages::data(Index page, Index group) const {
  require(checked_page(page).group == group, "a page belongs to another group");
  return pages_[page]->memory.bytes();
}

const KvPages::Group& KvPages::checked_group(Index group) const {
  require(group >= 0 && group < Index(groups_.size()), "no such group");
  return groups_[group];
}

const KvPages::Page& KvPages::checked_page(Index page) const {
  require(page >= 0 && page < Index(pages_.size()) && pages_[page], "no such page");
  return *pages_[page];
}

}  // namespace foredraft
