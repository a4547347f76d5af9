// The simulated device's memory: host pages, handed out by the rules of torch's CUDA caching allocator for one stream.
//
// The allocator takes segments from the device, splits them into blocks, and keeps freed blocks for reuse. Only a
// segment that is free as a whole can be given back. So memory can run out while enough bytes are unused.
#pragma once

#include <c10/core/Allocator.h>
#include <sys/mman.h>

#include <map>
#include <mutex>
#include <set>

constexpr int64_t MiB = 1 << 20;
static const c10::Device GPU(c10::kCUDA, 0);

// device.py reads and writes these.
extern "C" {
int64_t sim_limit = 1024 * MiB;  // the most bytes in segments
int64_t sim_reserved;            // the bytes in segments
int64_t sim_allocated;           // the bytes in blocks that are in use
int64_t sim_peak;                // the most of those
int64_t sim_failures;            // how many requests were refused
int64_t sim_caching = 1;         // 0: each tensor has a segment of its own size, so that tiny models can run short
}

struct Block {
  int64_t size;
  char* segment;
  bool small;  // small and large blocks never share a segment
  bool used;
};
using Pool = std::set<std::pair<int64_t, char*>>;  // unused blocks, by size

// Never destroyed, since tensors may outlive static objects.
static auto& blocks = *new std::map<char*, Block>;
static auto* pools = new Pool[2];
static auto& pinned_buffers = *new std::set<const void*>;
static std::recursive_mutex lock;

static int64_t round_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

static int64_t segment_size(int64_t size) {
  if (!sim_caching) return size;
  if (size <= MiB) return 2 * MiB;
  return size < 10 * MiB ? 20 * MiB : round_up(size, 2 * MiB);
}

extern "C" void sim_empty_cache() {
  std::lock_guard held(lock);
  for (auto entry = blocks.begin(); entry != blocks.end();) {
    auto next = std::next(entry);
    auto [address, block] = *entry;
    bool whole_segment = address == block.segment && (next == blocks.end() || next->second.segment != address);
    if (whole_segment && !block.used) {
      pools[block.small].erase({block.size, address});
      munmap(address, block.size);
      sim_reserved -= block.size;
      blocks.erase(entry);
    }
    entry = next;
  }
}

static void free_block(void* address) {
  if (!address) return;
  std::lock_guard held(lock);
  auto entry = blocks.find(static_cast<char*>(address));
  entry->second.used = false;
  sim_allocated -= entry->second.size;
  c10::reportMemoryUsageToProfiler(address, -entry->second.size, sim_allocated, sim_reserved, GPU);

  Pool& pool = pools[entry->second.small];
  auto can_merge = [&](auto other) {
    return other != blocks.end() && !other->second.used && other->second.segment == entry->second.segment;
  };
  if (auto after = std::next(entry); can_merge(after)) {
    pool.erase({after->second.size, after->first});
    entry->second.size += after->second.size;
    blocks.erase(after);
  }
  if (entry != blocks.begin() && can_merge(std::prev(entry))) {
    auto before = std::prev(entry);
    pool.erase({before->second.size, before->first});
    before->second.size += entry->second.size;
    blocks.erase(entry);
    entry = before;
  }
  pool.insert({entry->second.size, entry->first});
  if (!sim_caching) sim_empty_cache();
}

static Pool::iterator add_segment(int64_t request, bool small) {
  int64_t size = segment_size(request);
  if (sim_reserved + size > sim_limit) sim_empty_cache();
  if (sim_reserved + size > sim_limit) {
    sim_failures++;
    TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", request, " bytes. Limit ",
                     sim_limit, ", allocated ", sim_allocated, ", reserved ", sim_reserved);
  }
  auto address = static_cast<char*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  blocks[address] = {size, address, small, false};
  sim_reserved += size;
  return pools[small].insert({size, address}).first;
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, nullptr, free_block, GPU};
    std::lock_guard held(lock);
    int64_t size = round_up(bytes, 512);
    bool small = size <= MiB;
    Pool& pool = pools[small];
    auto best_fit = sim_caching ? pool.lower_bound({size, nullptr}) : pool.end();
    if (best_fit == pool.end()) best_fit = add_segment(size, small);
    char* address = best_fit->second;
    pool.erase(best_fit);

    Block& block = blocks[address];
    int64_t rest = block.size - size;
    if (small ? rest >= 512 : rest > MiB) {  // a smaller remainder stays in the block, and counts as allocated
      blocks[address + size] = {rest, block.segment, small, false};
      pool.insert({rest, address + size});
      block.size = size;
    }
    block.used = true;
    sim_allocated += block.size;
    sim_peak = std::max(sim_peak, sim_allocated);
    c10::reportMemoryUsageToProfiler(address, block.size, sim_allocated, sim_reserved, GPU);
    return {address, address, free_block, GPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};

// Pinned memory is ordinary memory that is known by its address.
struct PinnedAllocator : c10::Allocator {
  static void free_buffer(void* address) {
    std::lock_guard held(lock);
    pinned_buffers.erase(address);
    free(address);
  }
  c10::DataPtr allocate(size_t bytes) override {
    std::lock_guard held(lock);
    void* address = aligned_alloc(64, round_up(bytes + 1, 64));
    pinned_buffers.insert(address);
    return {address, address, free_buffer, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};

static DeviceAllocator device_allocator;
static PinnedAllocator pinned_allocator;
