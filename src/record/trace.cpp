#include "record/trace.h"

#include <cmath>

#include "record/json_line.h"

namespace covey::record {
namespace {

// A worker is a process of the trace, with two threads. Viewers want every thread's number to be its own.
std::size_t thread_of(std::size_t process, bool waits) { return 2 * process + (waits ? 1 : 0); }

}  // namespace

Trace::Trace(const std::filesystem::path& folder, std::string own_host)
    : file_(folder / kFile, std::ios::trunc, "\n]}\n"), own_host_(std::move(own_host)) {
  file_.add(R"({"displayTimeUnit": "ms", "traceEvents": [)");
}

Trace::Track& Trace::track_of(const std::string& worker) {
  const auto [found, is_new] = tracks_.try_emplace(worker, Track{tracks_.size() + 1});
  if (!is_new) return found->second;
  const std::size_t number = found->second.number;
  const auto name = [&](const char* what, bool waits, const std::string& text) {
    return as_line(
        {{"ph", "M"}, {"name", what}, {"pid", number}, {"tid", thread_of(number, waits)}, {"args", {{"name", text}}}});
  };
  file_.add(cat(number == 1 ? "\n" : ",\n", name("process_name", false, worker), ",\n",
                name("thread_name", false, "training"), ",\n", name("thread_name", true, "waits")));
  return found->second;
}

void Trace::add(const Note& note, double heard_at) {
  constexpr double kRoomForEarlierStarters = 0.1;
  // The note with the least delay so far gives the offset of another host's clock, to within the link's delay.
  const double seen = note.host == own_host_ ? 0 : heard_at - note.sent_at;
  double& offset = offsets_.try_emplace(note.host, seen).first->second;
  offset = std::min(offset, seen);
  if (note.spans.empty()) return;
  if (!origin_) origin_ = note.spans.front().began + offset - kRoomForEarlierStarters;
  Track& track = track_of(note.worker);
  const double earliest = track.end;
  const auto microseconds = [&](double moment) {
    return std::max(earliest, std::round(1e6 * (moment + offset - *origin_)));
  };
  for (const Span& span : note.spans) {
    track.end = std::max(track.end, microseconds(span.ended));
    file_.add(",\n" + as_line({{"ph", "X"},
                               {"name", span.name},
                               {"pid", track.number},
                               {"tid", thread_of(track.number, span.is_wait)},
                               {"ts", microseconds(span.began)},
                               {"dur", microseconds(span.ended) - microseconds(span.began)},
                               {"args", {{"step", span.step}}}}));
  }
}

}  // namespace covey::record
