#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "kernels.h"
#include "memory.h"
#include "thread_pool.h"

namespace foredraft {

// Below this many values, waking another thread costs more than it saves.
constexpr Index kValuesPerTask = 8 << 10;
// Of weights.
constexpr Index kTaskBytes = 64 << 10;

// Rows that lie `stride` values apart.
template <class Value>
struct RowSpan {
  Value* data;
  Index stride;

  Value* operator[](Index row) const { return data + row * stride; }
};

// The names of the instruction sets that this processor runs, fastest first.
std::vector<std::string> instruction_sets();

// The kernels and threads that a target and its drafts share.
struct Runtime {
  Runtime(const std::string& instruction_set, Index threads);

  // Gives every thread at least `size` bytes of its own.
  void reserve_scratch(Index size);

  const Kernels& kernels;
  ThreadPool pool;
  std::vector<Memory> scratch;
  Memory packed_rows, expert_rows;
  Arena weights;
  std::mutex busy;  // held for the whole of any call that uses the members above, or changes a model or a page
};

}  // namespace foredraft
