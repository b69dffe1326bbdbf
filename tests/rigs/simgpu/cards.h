// The installed cards: which of them this process sees, what each has, and what has been used.

#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <filesystem>
#include <mutex>
#include <sstream>

namespace cards {

using c10::DeviceIndex;

constexpr int kMaxDevices = 16;

inline bool is_set(const char* variable, const std::string& value) {
  const char* found = std::getenv(variable);
  return found && found == value;
}

// ---- Which exist ----

inline bool forked_after_use = false;

// Physical ids by ordinal. As in the CUDA runtime, CUDA_VISIBLE_DEVICES is read once, on first
// use; the list ends at the first invalid entry, and a repeated entry hides every device.
inline const std::vector<int>& visible() {
  static const auto& ids = *[] {
    pthread_atfork(nullptr, nullptr, [] { forked_after_use = true; });
    const char* count = std::getenv("SIMGPU_COUNT");
    const int installed = std::min(count ? std::atoi(count) : 0, kMaxDevices);
    const char* mask = std::getenv("CUDA_VISIBLE_DEVICES");
    auto* found = new std::vector<int>;
    for (int id = 0; !mask && id < installed; ++id) found->push_back(id);
    std::istringstream entries(mask ? mask : "");
    for (std::string entry; std::getline(entries, entry, ',');) {
      int id;
      if (!(std::istringstream(entry) >> id) || id < 0 || id >= installed) break;
      if (std::count(found->begin(), found->end(), id)) return found->clear(), found;
      found->push_back(id);
    }
    // CUDA puts the fastest card first, and of unlike ones that is the last on the bus.
    if (is_set("SIMGPU_CARDS", "unlike") && !is_set("CUDA_DEVICE_ORDER", "PCI_BUS_ID"))
      for (int& id : *found) id = installed - 1 - id;
    return found;
  }();
  return ids;
}

// A rate of zero is no limit.
struct Card { double bytes, operations_per_second, link_bytes_per_second; };

inline const Card& card(DeviceIndex index) {
  static const auto& installed = *[] {
    auto* found = new std::vector<Card>;
    std::istringstream numbers(std::getenv("SIMGPU_SPECIFICATIONS"));
    for (Card c; numbers >> c.bytes >> c.operations_per_second >> c.link_bytes_per_second;)
      found->push_back(c);
    return found;
  }();
  return installed.at(visible()[index]);
}

inline std::chrono::nanoseconds time_for(double amount, double per_second) {
  return std::chrono::nanoseconds(per_second ? int64_t(amount / per_second * 1e9) : 0);
}

// ---- Counters, by physical id. simgpu/__init__.py reads this layout. ----

enum Counter {
  kOps, kHostToDevice, kDeviceToHost, kPeerCopies, kDuplexCopies, kSyncs, kBytes, kReserved,
  kSpilled, kBytesSent, kBytesReceived, kContexts, kCounters
};
using Row = std::atomic<int64_t>[kCounters];

// Mapped to a file when SIMGPU_STATS names a folder, so the counts outlive a killed process.
// The file is locked for as long as its process lives.
inline Row* counters() {
  static Row* table = [] {
    constexpr size_t size = sizeof(Row) * kMaxDevices;
    int fd = -1;
    if (const char* folder = std::getenv("SIMGPU_STATS")) {
      const auto path = c10::str(folder, "/", getpid(), ".counters");
      fd = open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC, 0644);
      TORCH_CHECK(fd >= 0 && ftruncate(fd, size) == 0, "simgpu: cannot write ", path);
      flock(fd, LOCK_EX);
    }
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                        fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, fd, 0);
    if (fd >= 0) close(fd);  // The mapping keeps the lock.
    return static_cast<Row*>(memory);
  }();
  return table;
}

inline std::atomic<int64_t>& counter(DeviceIndex index, Counter which) {
  return counters()[visible()[index]][which];
}

inline void count(DeviceIndex index, Counter which, int64_t amount = 1) {
  if (!forked_after_use) counter(index, which) += amount;
}

// ---- Contexts ----

inline std::atomic<bool> has_context[kMaxDevices];

// Adds this thread's Python stack to PID.contexts, in the folder of the counters. It needs no GIL.
inline void note_who_opens(DeviceIndex index) {
  const auto dump = reinterpret_cast<void (*)(int, void*)>(dlsym(RTLD_DEFAULT, "_Py_DumpTraceback"));
  const auto this_thread =
      reinterpret_cast<void* (*)()>(dlsym(RTLD_DEFAULT, "PyGILState_GetThisThreadState"));
  const char* folder = std::getenv("SIMGPU_STATS");
  if (!folder || !dump) return;
  const auto path = c10::str(folder, "/", getpid(), ".contexts");
  const int fd = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0644);
  dprintf(fd, "GPU %d was opened by:\n", visible()[index]);
  if (void* thread = this_thread()) dump(fd, thread);
  close(fd);
}

inline void open_context(DeviceIndex index) {
  if (has_context[index].exchange(true)) return;
  count(index, kContexts);
  note_who_opens(index);
}

// ---- Memory ----

// What all live processes hold of a card. Without SIMGPU_STATS, only this one is known.
inline int64_t bytes_in_use(int physical) {
  const auto held = [](const Row& row) { return row[kReserved] - row[kSpilled]; };
  const char* folder = std::getenv("SIMGPU_STATS");
  if (!folder) return held(counters()[physical]);
  int64_t total = 0;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const int fd = open(entry.path().c_str(), O_RDONLY);
    Row row;
    const bool is_alive = flock(fd, LOCK_SH | LOCK_NB) != 0;
    if (is_alive && pread(fd, row, sizeof(row), physical * sizeof(row)) > 0) total += held(row);
    close(fd);
  }
  return total;
}

// As with torch's caching allocator, a process keeps what it has freed until empty_cache().
inline void take_memory(DeviceIndex index, int64_t size) {
  static auto& mutex = *new std::mutex;
  std::lock_guard lock(mutex);
  const int64_t more = counter(index, kBytes) + size - counter(index, kReserved);
  if (more > 0) {
    const int64_t total = card(index).bytes, free = total - bytes_in_use(visible()[index]);
    TORCH_CHECK_WITH(OutOfMemoryError, more <= free || is_set("SIMGPU_WHEN_FULL", "spills"),
                     "CUDA out of memory. Tried to allocate ", size, " bytes. GPU ", int(index),
                     " has a total capacity of ", total, " bytes of which ", free,
                     " bytes is free.");
    count(index, kReserved, more);
    count(index, kSpilled, std::clamp<int64_t>(more - free, 0, more));
  }
  count(index, kBytes, size);
}

inline void empty_cache() {
  for (DeviceIndex index = 0; index < std::ssize(visible()); ++index) {
    const int64_t cached = counter(index, kReserved) - counter(index, kBytes);
    count(index, kReserved, -cached);
    count(index, kSpilled, -std::min<int64_t>(cached, counter(index, kSpilled)));
  }
}

}  // namespace cards
