#include "record/history.h"

#include "base/files.h"
#include "base/text.h"
#include "record/journal.h"
#include "record/json_line.h"

namespace covey::record {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxFileBytes = 2048 * kMiB;
constexpr int kMaxDepth = 4;

class Replay {
 public:
  explicit Replay(History& run) : run_(run) {}

  void take(const Json& line) {
    const std::string kind = line.at("kind");
    const double time = line.at("time");
    if (kind == "start") {
      start(line, time);
    } else {
      run_.seconds += std::max(0.0, time - latest_);
    }
    latest_ = std::max(latest_, time);
    const std::int64_t step = run_.steps = line.value("step", run_.steps);
    const auto happened = [&](std::string text) { run_.happenings.push_back({time - began_, step, std::move(text)}); };
    if (kind == "scalar" && line.at("value").is_number()) run_.curves[line.at("name")].push_back({step, line["value"]});
    if (kind == "effort") add_effort(line);
    if (kind == "plan") set_plan(line);
    if (kind == "scalar") run_.failure.clear();
    if (kind == "failure" && run_.failure.empty()) happened("Failed: " + (run_.failure = line.at("reason")));
    if (kind == "start") happened(cat(step == 0 ? "Started with " : "Resumed with ", list_workers()));
    // A change says the same and more, as does the start of a new rank 0's journal just before it.
    if (kind == "start") first_step_ = step + 1;
    if (kind == "change" && (lost_at_ == run_.happenings.size() || (step > 1 && std::exchange(first_step_, 0) == step)))
      run_.happenings.pop_back();
    if (kind == "lost") happened("Interrupted: " + line.at("reason").get<std::string>());
    if (kind == "lost" || kind == "change" || kind == "start")
      lost_at_ = kind == "lost" ? std::optional(run_.happenings.size()) : std::nullopt;
    if (kind == "change" || kind == "start") run_.latest_efforts.clear();
    if (kind != "change") return;
    run_.workers = line.at("workers");
    run_.seconds_lost += line.at("lost").get<double>();
    happened(
        cat("Went on with ", list_workers(), ", ", fixed(line["lost"], 2),
            " s after the last step. Cause, by the ranks before the change: ", line.at("reason").get<std::string>()));
  }

 private:
  void start(const Json& line, double time) {
    if (line.at("version") > Journal::kVersion) fail("it was written by a newer Covey");
    const std::int64_t step = line.at("step");
    if (step == 0) run_ = {};  // Another run in the same folder.
    if (run_.happenings.empty()) began_ = time;
    for (auto& [name, points] : run_.curves)
      std::erase_if(points, [&](const History::Point& point) { return point.step > step; });
    run_.strategy = line.at("strategy");
    run_.workers = line.at("workers");
    run_.failure.clear();
    latest_ = time;
  }

  void add_effort(const Json& line) {
    const std::string worker = line.at("worker");
    run_.latest_efforts[worker] = {line.at("steps"), line.at("compute"), line.at("transfer"), line.at("waiting")};
    run_.efforts[worker].add(run_.latest_efforts[worker]);
    if (line.contains("peak_memory"))
      run_.peak_memory[worker] = std::max(run_.peak_memory[worker], line["peak_memory"].get<double>());
    for (const Json& link : line.at("traffic"))
      run_.traffic[{link.at("from"), link.at("to")}] += link.at("bytes").get<double>();
  }

  void set_plan(const Json& line) {
    run_.plan = line.at("summary");
    run_.plan_verdict = line.value("verdict", "");
    run_.plan_advice = line.value("advice", "");
    run_.do_all_hosts_pay = line.value("pays", true);
    run_.layers.clear();
    for (const Json& layer : line.at("layers"))
      run_.layers.push_back({layer.at("layer"), layer.at("choice"), layer.at("bytes")});
  }

  [[nodiscard]] std::string list_workers() const {
    constexpr std::size_t kMaxNamed = 8;
    return run_.workers.size() > kMaxNamed ? cat(run_.workers.size(), " workers") : join(run_.workers);
  }

  History& run_;
  std::optional<std::size_t> lost_at_;
  std::int64_t first_step_ = 0;  // After the last start.
  double began_ = 0;
  double latest_ = std::numeric_limits<double>::infinity();
};

void add_metrics(const Json& line, History& run) {
  run.steps = line.at("step");
  run.seconds = line.at("seconds");
  for (const char* name : {"train_loss", "test_loss", "test_accuracy", "test_rmse"}) {
    if (line.contains(name) && line[name].is_number()) run.curves[name].push_back({run.steps, line[name]});
  }
}

void read_lines(const std::string& text, const std::string& origin, History& run,
                const std::function<void(const Json&)>& take) {
  const auto is_shallow = [](int depth, Json::parse_event_t, Json&) { return depth <= kMaxDepth; };
  std::istringstream file(text);
  bool any = false;
  for (std::string line; std::getline(file, line);) try {
      if (trim(line).empty()) continue;
      take(Json::parse(line, is_shallow));
      any = true;
    } catch (const Json::exception&) {
      ++run.damaged_lines;
    } catch (const Error& error) {
      fail(origin, ": ", error.what());
    }
  if (!any) fail(origin, " holds no line of a run", run.damaged_lines > 0 ? "" : " yet");
  std::erase_if(run.curves, [](const auto& curve) { return curve.second.empty(); });
}

}  // namespace

void refuse_folder_of_runs(const fs::path& folder, std::string_view mark) {
  for (const auto& inner : fs::directory_iterator(folder)) {
    if (std::error_code error; fs::exists(inner.path() / mark, error))
      fail(folder.string(), " is not a run's own folder; give one such as ", inner.path().string());
  }
}

History History::parse(const std::string& journal, const std::string& origin) {
  History run;
  Replay replay(run);
  read_lines(journal, origin, run, [&](const Json& line) { replay.take(line); });
  return run;
}

History History::read(const fs::path& folder) {
  if (const fs::path journal = folder / Journal::kFile; fs::exists(journal))
    return parse(read_file(journal, kMaxFileBytes), journal);
  const fs::path metrics = folder / "metrics.jsonl";
  if (!fs::exists(metrics)) {
    refuse_folder_of_runs(folder, Journal::kFile);
    fail(folder.string(),
         " holds no record of a run; `covey train` keeps one in its --out, and so does `covey run "
         "--out DIR`, on the host of rank 0");
  }
  History run;
  read_lines(read_file(metrics, kMaxFileBytes), metrics, run, [&](const Json& line) { add_metrics(line, run); });
  return run;
}

}  // namespace covey::record
