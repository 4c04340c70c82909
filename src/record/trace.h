#pragma once

#include "record/growing_file.h"
#include "record/note.h"

namespace covey::record {

/// One timeline of all workers, in Chrome's trace event format, which Perfetto opens.
class Trace {
 public:
  static constexpr const char* kFile = "trace.json";

  Trace(const std::filesystem::path& folder, std::string own_host);

  /// `heard_at` is when the note arrived, on this host's clock.
  void add(const Note& note, double heard_at);
  void flush() { file_.flush(); }

 private:
  struct Track {
    std::size_t number = 0;
    double end = 0;
  };

  Track& track_of(const std::string& worker);

  GrowingFile file_;
  std::string own_host_;
  std::optional<double> origin_;
  std::map<std::string, Track> tracks_;
  std::map<std::string, double> offsets_;  // The offset of each host's clock from this one's.
};

}  // namespace covey::record
