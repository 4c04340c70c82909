#include "cluster/output.h"

#include "base/bytes.h"

namespace covey::cluster {
namespace {

using store::Table;

constexpr std::size_t kBlobBytes = 256 * kKiB;
constexpr std::uint32_t kVersion = 1;

struct Extent {
  std::int64_t first = 0;
  std::int64_t end = 0;
  std::string label;
};

std::string key_of(const std::string& job, int number) { return cat("output/", job, "/", number); }

Extent read_extent(store::Store& store, const std::string& key) {
  const store::Value stored = store.get(Table::blobs, key);
  if (!stored) return {};
  Reader reader(*stored);
  if (reader.get<std::uint32_t>() > kVersion) fail("this job's output was stored by a newer Covey");
  Extent extent{reader.get<std::int64_t>(), reader.get<std::int64_t>(), reader.get_text()};
  if (extent.first < 0 || extent.end < extent.first || std::cmp_greater(extent.end - extent.first, kMaxOutputBlobs))
    fail("this job's output is damaged in the store");
  return extent;
}

}  // namespace

OutputWriter::OutputWriter(const std::string& job, const Task& task)
    : key_(key_of(job, task.number)), label_(task.label()) {}

void OutputWriter::add(int stream, std::string_view text) {
  constexpr double kProgressSeconds = 2;
  const std::scoped_lock lock(mutex_);
  if (text.ends_with('\r')) {
    if (!next_progress_.passed() || trim(text).empty()) return;
    next_progress_ = Deadline(kProgressSeconds);
  }
  lines_.push_back({.time = seconds_since_1970(), .stream = stream, .text = std::string(text)});
  for (waiting_bytes_ += sizeof(Line) + text.size(); waiting_bytes_ > 2 * kMaxOutputBytes; ++dropped_) {
    waiting_bytes_ -= sizeof(Line) + lines_.front().text.size();
    lines_.pop_front();
  }
}

void OutputWriter::flush(store::Store& store) {
  // A task that prints without pause must not keep its agent here.
  for (std::size_t round = 0; round <= 2 * kMaxOutputBytes / kBlobBytes; ++round) {
    if (unsent_.empty()) {
      const std::scoped_lock lock(mutex_);
      Writer blob;
      if (dropped_ > 0)
        blob.put(lines_.front().time)
            .put(2)
            .put_text(cat("covey: ", std::exchange(dropped_, 0), " lines are lost here\n"));
      for (; !lines_.empty() && blob.bytes().size() < kBlobBytes; lines_.pop_front()) {
        blob.put(lines_.front().time).put(lines_.front().stream).put_text(lines_.front().text);
        waiting_bytes_ -= sizeof(Line) + lines_.front().text.size();
      }
      unsent_ = blob.bytes();
    }
    if (unsent_.empty()) break;
    store.put(Table::blobs, cat(key_, "/", first_ + std::ssize(sizes_)), unsent_);
    is_announced_ = false;
    stored_bytes_ += sizes_.emplace_back(std::exchange(unsent_, {}).size());
    if (sizes_.back() < kBlobBytes) break;
  }
  for (; stored_bytes_ > kMaxOutputBytes || sizes_.size() > kMaxOutputBlobs; ++first_, sizes_.pop_front()) {
    store.put(Table::blobs, cat(key_, "/", first_), {});
    stored_bytes_ -= sizes_.front();
  }
  if (is_announced_) return;
  store.put(Table::blobs, key_,
            Writer().put(kVersion).put(first_).put(first_ + std::ssize(sizes_)).put_text(label_).bytes());
  is_announced_ = true;
}

std::vector<Line> OutputReader::read(store::Store& store, const Job& job) {
  OutputReader after = *this;  // It works on a copy, so that no line is lost if the store fails halfway.
  std::vector<Line> lines;
  for (int number = 0; number < job.starts; ++number) {
    if (after.is_complete_[number]) continue;
    const std::string key = key_of(job.id, number);
    const Extent extent = read_extent(store, key);
    std::int64_t& next = after.next_[number];
    if (next < extent.first) lines.push_back({0, 2, extent.label, "covey: its earlier output is no longer kept\n"});
    for (next = std::max(next, extent.first); next < extent.end; ++next) {
      const std::string blob = store.get(Table::blobs, cat(key, "/", next)).value_or("");
      for (Reader reader(blob); !reader.rest().empty();)
        lines.push_back({reader.get<double>(), reader.get<int>() == 1 ? 1 : 2, extent.label, reader.get_text()});
    }
    const auto task = std::ranges::find(job.tasks, number, &Task::number);
    after.is_complete_[number] = task == job.tasks.end() || !task->is_active();
  }
  for (const Event& event : job.events) {
    if (event.time > after.events_until_) lines.push_back({after.events_until_ = event.time, 2, "", event.text});
  }
  std::ranges::stable_sort(lines, {}, &Line::time);
  *this = std::move(after);
  return lines;
}

void remove_output(store::Store& store, const Job& job) {
  for (int number = 0; number < job.starts; ++number) {
    const std::string key = key_of(job.id, number);
    const Extent extent = read_extent(store, key);
    for (std::int64_t index = extent.first; index < extent.end; ++index)
      store.put(Table::blobs, cat(key, "/", index), {});
    store.put(Table::blobs, key, {});
  }
}

}  // namespace covey::cluster
