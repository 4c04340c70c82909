#include "record/journal.h"

#include <cmath>

#include "base/log.h"
#include "base/outputs.h"
#include "base/parallel.h"
#include "plan/words.h"
#include "record/json_line.h"
#include "record/tensorboard.h"
#include "record/trace.h"

namespace covey::record {
namespace {

double seconds_since_1970() { return Seconds(std::chrono::system_clock::now().time_since_epoch()).count(); }

Json line_of(const char* kind) { return {{"kind", kind}, {"time", seconds_since_1970()}}; }

Json line_of(const char* kind, const Json& rest) {
  Json line = line_of(kind);
  line.update(rest);
  return line;
}

}  // namespace

struct Journal::Files {
  void add(const Json& line) {
    if (lines) lines->add(as_line(line) + "\n");
  }

  void add_gathered(const std::string& worker) {
    const Note note = std::exchange(gathered[worker], {});
    if (note.effort.seconds() == 0 && note.traffic.empty()) return;
    Json traffic = Json::array();
    for (const auto& [link, bytes] : note.traffic)
      traffic.push_back({{"from", link.first}, {"to", link.second}, {"bytes", bytes}});
    add(line_of("effort", {{"worker", worker},
                           {"steps", note.effort.steps},
                           {"compute", note.effort.compute},
                           {"transfer", note.effort.transfer},
                           {"waiting", note.effort.waiting},
                           {"peak_memory", note.peak_memory},
                           {"traffic", traffic}}));
  }

  void flush() {
    if (lines) lines->flush();
    if (events) events->flush();
    if (trace) trace->flush();
  }

  std::optional<GrowingFile> lines;
  std::optional<TensorBoard> events;
  std::optional<Trace> trace;
  std::map<std::string, Note> gathered;  // By worker, since its last line.
  Clock::time_point began = Clock::now();
};

Journal::Journal(std::filesystem::path folder, bool traces, bool outlives_peers)
    : folder_(std::move(folder)), traces_(traces), outlives_peers_(outlives_peers), files_(std::make_unique<Files>()) {
  thread_ = start_background_thread([this] { run(); });
}

Journal::~Journal() {
  settle("", false);
  {
    const std::scoped_lock lock(mutex_);
    ends_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Journal::start(std::int64_t step, const std::string& strategy, const std::vector<std::string>& workers) {
  const Json line =
      line_of("start", {{"version", kVersion}, {"step", step}, {"strategy", strategy}, {"workers", workers}});
  const Task open = [=, this](Files& files) {
    std::filesystem::create_directories(folder_);
    report_output(folder_);
    const bool has_lines = std::filesystem::exists(folder_ / kFile);
    files.lines.emplace(folder_ / kFile, std::ios::app);
    if (has_lines) files.lines->add("\n");  // A writer that was killed may have left half a line.
    files.add(line);
    files.events.emplace(folder_, line["time"].get<double>(), step == 0 ? 0 : step + 1);
    if (traces_) files.trace.emplace(folder_, net::host_name());
  };
  const std::scoped_lock lock(mutex_);
  tasks_.insert(tasks_.begin(), open);  // A quicker worker's notes may be waiting.
  ++posted_;
  has_started_ = true;
}

void Journal::add_scalar(std::int64_t step, std::string_view name, double value) {
  post([step, value, time = seconds_since_1970(), name = std::string(name)](Files& files) {
    files.add({{"kind", "scalar"}, {"time", time}, {"step", step}, {"name", name}, {"value", value}});
    if (files.events) files.events->add_scalar(time, step, name, value);
  });
}

void Journal::add_plan(const PlanSummary& plan) {
  post([plan](Files& files) {
    const bool pays =
        plan.link_rate == 0 || (plan.idle.empty() && plan.slowing.empty() && plan.seconds <= plan.seconds_alone);
    Json layers = Json::array();
    for (const LayerPlan& layer : plan.layers)
      layers.push_back({{"layer", layer.layer}, {"choice", layer.choice}, {"bytes", layer.bytes}});
    files.add(line_of("plan", {{"summary", plan::in_one_line(plan)},
                               {"layers", layers},
                               {"verdict", plan.verdict()},
                               {"advice", plan.advice},
                               {"pays", pays}}));
  });
}

void Journal::add_change(std::int64_t step, const std::vector<std::string>& workers, const std::string& reason,
                         double lost) {
  post([this, line = line_of("change", {{"step", step}, {"workers", workers}, {"reason", reason}, {"lost", lost}})](
           Files& files) {
    files.add(line);
    const std::scoped_lock lock(mutex_);
    recent_.clear();
  });
}

void Journal::hear(std::string_view note) {
  post([this, bytes = std::string(note), heard_at = seconds_on_clock(Clock::now())](Files& files) {
    take(files, Note::decode(bytes), heard_at);
  });
}

void Journal::take(Files& files, const Note& note, double heard_at) {
  constexpr double kMemorySeconds = 3;
  constexpr double kLinesInARun = 100;
  if (files.trace) files.trace->add(note, heard_at);
  Note& gathered = files.gathered[note.worker];
  gathered.effort.add(note.effort);
  gathered.peak_memory = note.peak_memory;
  for (const auto& [link, bytes] : note.traffic) gathered.traffic[link] += bytes;
  // Lines come more rarely as the run goes on, so the file grows with the logarithm of its length.
  if (gathered.effort.seconds() > std::max(1.0, seconds_since(files.began) / kLinesInARun))
    files.add_gathered(note.worker);
  const std::scoped_lock lock(mutex_);
  Effort& recent = recent_[note.worker];
  const Effort before = std::exchange(recent, note.effort);
  recent.add(before, std::exp(-note.effort.seconds() / kMemorySeconds));
}

Pace Journal::pace() const {
  const std::scoped_lock lock(mutex_);
  return pace_of(recent_);
}

void Journal::settle(const std::string& failure, bool is_of_a_peer) {
  constexpr double kPatienceSeconds = 10;
  post([failure, kind = is_of_a_peer && outlives_peers_ ? "lost" : "failure"](Files& files) {
    for (const auto& [worker, note] : files.gathered) files.add_gathered(worker);
    if (!failure.empty()) files.add(line_of(kind, {{"reason", failure}}));
  });
  std::unique_lock lock(mutex_);
  hurries_ = true;
  changed_.notify_all();
  changed_.wait_for(lock, Seconds(kPatienceSeconds), [&, due = posted_] { return written_ >= due || !has_started_; });
}

void Journal::post(Task task) {
  constexpr std::size_t kMaxTasks = 100'000;
  const std::scoped_lock lock(mutex_);
  if (tasks_.size() >= kMaxTasks) return;
  tasks_.push_back(std::move(task));
  ++posted_;
}

void Journal::run() {
  constexpr double kPauseSeconds = 0.25;
  std::unique_lock lock(mutex_);
  while (!ends_) {
    changed_.wait_for(lock, Seconds(kPauseSeconds), [&] { return ends_ || std::exchange(hurries_, false); });
    if (!has_started_) continue;
    const std::vector<Task> tasks = std::exchange(tasks_, {});
    lock.unlock();
    try {
      for (const Task& task : tasks) task(*files_);
      files_->flush();
    } catch (const std::exception& error) {
      log("the run is no longer recorded: ", error.what());
      files_ = std::make_unique<Files>();
    }
    lock.lock();
    written_ += tasks.size();
    changed_.notify_all();
  }
}

}  // namespace covey::record
