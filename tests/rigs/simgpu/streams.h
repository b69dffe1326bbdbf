// The order of work on streams, and a check of every use of memory against it.
//
// Work is computed as it is queued, but counts as unfinished until the host has waited for it. Two
// uses of the same bytes, of which one writes, raise unless a wait puts one after the other. So a
// missing wait fails every time, however the threads are timed.

#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/InferenceMode.h>

#include <chrono>
#include <map>
#include <mutex>
#include <set>
#include <thread>

namespace streams {

using at::Tensor;
using c10::Stream;
using Time = std::chrono::steady_clock;
using Key = std::pair<c10::DeviceIndex, c10::StreamId>;

inline Key key(const Stream& stream) { return {stream.device_index(), stream.id()}; }

// An operator or a copy, at its place in a stream's queue.
struct Work { Key stream; int64_t number; const char* name; };

// A part of a card that does one thing at a time. The link has one copy engine for both
// directions, as under Windows.
enum Part { kCores, kLink };
using Unit = std::pair<c10::DeviceIndex, Part>;

// The work that comes before some point, as a vector clock: the last number on each stream.
struct Clock {
  std::map<Key, int64_t> last;
  Time::time_point busy_until;

  bool covers(const Work& work) const {
    const auto found = last.find(work.stream);
    return work.number <= (found == last.end() ? 0 : found->second);
  }
  void merge(const Clock& other) {
    for (auto& [stream, number] : other.last) last[stream] = std::max(last[stream], number);
    busy_until = std::max(busy_until, other.busy_until);
  }
};

// The bytes of a storage that a tensor covers.
struct Region {
  int64_t start, item;
  at::DimVector sizes, strides;

  static Region of(const Tensor& tensor) {
    const int64_t item = tensor.element_size();
    if (tensor.is_non_overlapping_and_dense())
      return {tensor.storage_offset() * item, tensor.numel() * item};
    return {tensor.storage_offset() * item, item, at::DimVector(tensor.sizes()),
            at::DimVector(tensor.strides())};
  }
  bool operator==(const Region&) const = default;
  int64_t end() const {
    int64_t end = start + item;
    for (size_t i = 0; i < sizes.size(); ++i) end += (sizes[i] - 1) * strides[i] * item;
    return end;
  }
  // Whether `visit` is true of the first address of some item.
  template <class Visit>
  bool any(const Visit& visit, int64_t offset = 0, size_t dim = 0) const {
    if (dim == sizes.size()) return visit(start + offset * item);
    for (int64_t i = 0; i < sizes[dim]; ++i)
      if (any(visit, offset + i * strides[dim], dim + 1)) return true;
    return false;
  }
  bool overlaps(const Region& other) const {
    if (end() <= other.start || other.end() <= start) return false;
    if (sizes.empty() && other.sizes.empty()) return true;
    std::vector<char> used(std::max(end(), other.end()));
    any([&](int64_t at) { return std::memset(&used[at], 1, item), false; });
    return other.any([&](int64_t at) { return std::memchr(&used[at], 1, other.item) != nullptr; });
  }
};

struct Access { Work work; Region region; bool writes; };

// One allocation on a device.
struct Memory {
  Key home;  // The stream that allocated it, which may use it again as soon as it is freed.
  std::set<Key> recorded;
  std::vector<Access> unfinished;
};

// A non-blocking copy. One to the host has yet to write `data` there. One from the host has read
// `data`, but on a real device might only read it now.
struct Copy { Work work; Tensor host, data; bool to_host; };

class Queues {
 public:
  Work enqueue(const Stream& stream, const char* name, Time::duration lasts = {},
               const std::vector<Unit>& units = {}) {
    std::lock_guard lock(mutex_);
    Clock& clock = queues_[key(stream)];
    if (lasts.count()) {
      const auto start = first_gap(units, std::max(clock.busy_until, Time::now()), lasts);
      clock.busy_until = start + lasts;
      for (auto& unit : units) bookings_[unit][clock.busy_until] = start;
    }
    return {key(stream), clock.last[key(stream)] = ++queued_, name};
  }

  Clock record(const Stream& stream) {
    std::lock_guard lock(mutex_);
    return queues_[key(stream)];
  }

  Clock record_device(c10::DeviceIndex index) {
    std::lock_guard lock(mutex_);
    Clock all;
    for (auto& [stream, clock] : queues_)
      if (stream.first == index) all.merge(clock);
    return all;
  }

  void wait(const Stream& stream, const Clock& event) {
    std::lock_guard lock(mutex_);
    queues_[key(stream)].merge(event);
  }

  // The host waits.
  void finish(const Clock& event) {
    std::this_thread::sleep_until(event.busy_until);
    land(event);
    std::lock_guard lock(mutex_);
    finished_.merge(event);
    std::erase_if(queues_, [&](auto& queue) {
      return std::ranges::all_of(
          queue.second.last, [&](auto& at) { return finished_.covers({at.first, at.second}); });
    });
  }

  bool query(const Clock& event) { return event.busy_until <= Time::now() && (finish(event), true); }

  void access(const Work& work, Memory& memory, const Tensor& tensor, bool writes) {
    if (tensor.numel() == 0) return;
    Access access{work, Region::of(tensor), writes};
    std::lock_guard lock(mutex_);
    std::erase_if(memory.unfinished, [&](const Access& earlier) {
      return finished_.covers(earlier.work) || (earlier.work.stream == work.stream &&
                                                earlier.writes <= writes &&
                                                earlier.region == access.region);
    });
    for (auto& earlier : memory.unfinished)
      if ((writes || earlier.writes) && !is_before(earlier.work, work.stream) &&
          earlier.region.overlaps(access.region))
        raise_race(work, earlier.work);
    memory.unfinished.push_back(std::move(access));
  }

  // As with torch's caching allocator, this may be memory that the stream has only just freed.
  Memory allocate(const Stream& stream, int64_t size) {
    const Key home = key(stream);
    std::lock_guard lock(mutex_);
    if (auto freed = freed_in_use_.extract(home))
      for (auto& work : freed.mapped())
        TORCH_CHECK(is_before(work, home), "simgpu: race: ", describe(work), " may still be using "
                    "a freed tensor, whose memory is now used again. It needs record_stream().");
    const Work latest{home, queues_[home].last[home], "the memory's last user"};
    return {home, {}, {{latest, {0, size}, /*writes=*/true}}};
  }

  void free(const Memory& memory) {
    std::lock_guard lock(mutex_);
    for (auto& access : memory.unfinished)
      if (!memory.recorded.contains(access.work.stream) && !is_before(access.work, memory.home))
        freed_in_use_[memory.home].push_back(access.work);
  }

  void record_stream(Memory& memory, const Stream& stream) {
    std::lock_guard lock(mutex_);
    memory.recorded.insert(key(stream));
  }

  // Checks a copy's use of host memory, and first lands the copies that it comes after.
  void access_host(const Work& work, const Tensor& host, bool writes) {
    Clock earlier;
    {
      std::lock_guard lock(mutex_);
      for (auto& copy : copies_) {
        if (!(writes || copy.to_host) || !copy.host.is_alias_of(host) ||
            !Region::of(copy.host).overlaps(Region::of(host))) continue;
        if (!is_before(copy.work, work.stream)) raise_race(work, copy.work);
        earlier.last[copy.work.stream] = copy.work.number;
      }
    }
    land(earlier);
  }

  // Returns whether a copy in the other direction may run at the same time.
  bool start(Copy copy) {
    std::lock_guard lock(mutex_);
    copies_.push_back(copy);
    return std::ranges::any_of(copies_, [&](auto& other) {
      return other.to_host != copy.to_host && other.work.stream.first == copy.work.stream.first &&
             !is_before(other.work, copy.work.stream);
    });
  }

 private:
  // Work that is still waiting for another card does not hold up other streams' work.
  Time::time_point first_gap(const std::vector<Unit>& units, Time::time_point start,
                             Time::duration lasts) {
    for (size_t i = 0; i < units.size();) {
      auto& booked = bookings_[units[i]];
      booked.erase(booked.begin(), booked.upper_bound(std::min(start, Time::now())));
      const auto next = booked.upper_bound(start);
      if (next == booked.end() || next->second >= start + lasts) ++i;
      else start = next->first, i = 0;
    }
    return start;
  }

  static std::string describe(const Work& work) {
    return c10::str(work.name, " on stream ", work.stream.second, " of cuda:",
                    int(work.stream.first));
  }

  static void raise_race(const Work& work, const Work& earlier) {
    TORCH_CHECK(false, "simgpu: race: ", describe(work), " has not waited for ", describe(earlier),
                ", which uses the same memory");
  }

  bool is_before(const Work& work, const Key& stream) {
    return work.stream == stream || finished_.covers(work) || queues_[stream].covers(work);
  }

  void land(const Clock& event) {
    std::vector<Copy> landing;  // Freed after the locks, since that can take the GIL.
    std::lock_guard one_thread(landing_);
    {
      std::lock_guard lock(mutex_);
      std::erase_if(copies_, [&](auto& copy) {
        return event.covers(copy.work) && (landing.push_back(copy), true);
      });
    }
    c10::InferenceMode no_tracking;
    for (auto& copy : landing) {
      if (copy.to_host) copy.host.copy_(copy.data);
      else TORCH_CHECK(!std::memcmp(copy.host.data_ptr(), copy.data.data_ptr(), copy.host.nbytes()),
                       "simgpu: host memory was overwritten while a copy out of it was in flight");
    }
  }

  std::mutex mutex_, landing_;
  int64_t queued_ = 0;
  std::map<Key, Clock> queues_;
  std::map<Unit, std::map<Time::time_point, Time::time_point>> bookings_;  // Starts, by end.
  Clock finished_;
  std::vector<Copy> copies_;
  std::map<Key, std::vector<Work>> freed_in_use_;
};

}  // namespace streams
