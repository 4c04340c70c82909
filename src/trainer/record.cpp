#include "trainer/record.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include "base/bytes.h"
#include "base/files.h"
#include "base/text.h"
#include "state/checkpoint_folder.h"

namespace covey::trainer {

using nlohmann::json;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Columns, inputs, targets, places, count, named)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Scaling, mean, scale)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Encoding, columns, shape, inputs, targets, classes)

std::string Record::to_json() const {
  const json record = {{"trainer", kVersion},      {"model", model},
                       {"encoding", encoding},     {"best_score", best_score ? json(*best_score) : json()},
                       {"epoch_loss", epoch_loss}, {"epoch_samples", epoch_samples},
                       {"seconds", seconds}};
  try {
    return record.dump();
  } catch (const json::type_error&) {
    fail("a column's name or a label in the data is not UTF-8; save the file as UTF-8");
  }
}

Record Record::from_json(const std::string& text, const std::string& origin) {
  try {
    const json saved = json::parse(text);
    if (!saved.contains("trainer")) fail(origin, " was not written by covey train");
    if (saved["trainer"] > kVersion) fail(origin, " was written by a newer Covey");
    const auto number = [&](const char* key) {
      return saved.at(key).is_null() ? std::nan("") : saved[key].get<double>();
    };
    return {.model = saved.at("model"),
            .encoding = saved.at("encoding"),
            .best_score = saved.at("best_score").is_null() ? std::nullopt : std::optional(number("best_score")),
            .epoch_loss = number("epoch_loss"),
            .epoch_samples = number("epoch_samples"),
            .seconds = number("seconds")};
  } catch (const json::exception& error) {
    fail(origin, " has a damaged manifest: ", error.what());
  }
}

Record Record::read(const std::filesystem::path& folder) {
  return from_json(CheckpointFolder(folder).read_manifest().extra, folder.string());
}

std::string Record::progress() const {
  return Writer().put(std::array{best_score.value_or(std::nan("")), epoch_loss, epoch_samples}).bytes();
}

void Record::set_progress(const std::string& bytes) {
  const auto numbers = Reader(bytes).get<std::array<double, 3>>();
  best_score = std::isnan(numbers[0]) ? std::nullopt : std::optional(numbers[0]);
  epoch_loss = numbers[1];
  epoch_samples = numbers[2];
}

RunFolder::RunFolder(const std::filesystem::path& folder)
    : metrics_(folder / "metrics.jsonl"), lock_(folder, "choose another --out") {}

void RunFolder::keep_metrics_up_to(std::int64_t epoch, std::map<std::int64_t, std::string> known) const {
  std::ifstream file(metrics_);
  std::string kept;
  for (std::string line; std::getline(file, line);) {
    const json entry = json::parse(line, nullptr, false);
    if (entry.contains("epoch") && entry["epoch"].is_number()) known[entry["epoch"]] = line;
  }
  for (const auto& [number, line] : known) kept += number <= epoch ? line + "\n" : "";
  if (!lock_.is_superseded()) replace_file(metrics_, kept);
}

void RunFolder::append_metrics(const nlohmann::ordered_json& line) const {
  if (lock_.is_superseded()) return;  // The new chief has written this epoch's line.
  if (!(std::ofstream(metrics_, std::ios::app) << line.dump() << "\n" << std::flush))
    fail_errno("cannot write " + metrics_.string());
}

}  // namespace covey::trainer
