#include <iostream>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "record/history.h"
#include "state/checkpoint_folder.h"
#include "trainer/commands.h"
#include "trainer/csv.h"
#include "trainer/evaluation.h"
#include "trainer/record.h"

namespace covey::trainer {
namespace {

using Answer = nlohmann::ordered_json;

// Rounds through text, so that a float is not printed with a double's digits.
double short_form(double value) { return parse_number<double>(cat(value)).value_or(value); }

Answer classify(const Encoding& encoding, std::span<const float> scores) {
  const auto best = std::ranges::max_element(scores);
  const std::string& label = encoding.classes.at(best - scores.begin());
  const auto number = number_in_label(label);
  return {{"class", number ? Answer(*number) : Answer(label)},
          {"probability", short_form(std::exp(*best - log_sum_exp(scores)))}};
}

Answer regress(const Encoding& encoding, std::span<float> values) {
  encoding.targets.undo(values);
  const Columns& columns = encoding.columns;
  Answer answer;
  for (std::size_t index = 0; index < values.size(); ++index) {
    const std::string plain = values.size() == 1 ? "value" : cat("value", index + 1);
    answer[columns.named && index < columns.targets.size() ? columns.targets[index] : plain] =
        short_form(values[index]);
  }
  return answer;
}

// A spreadsheet runs a cell that starts like a formula, and turns 007 into 7, whether or not the cell is quoted.
bool needs_apostrophe(const std::string& text) {
  return is_code(text) || (text.size() > 1 && text.find_first_of("=+-@\t\r") == 0 && !parse_number<double>(text));
}

std::string csv_cell(const Answer& value) {
  if (!value.is_string()) return value.dump();
  auto text = value.get<std::string>();
  if (needs_apostrophe(text)) text.insert(0, "'");
  // Some spreadsheets split at semicolons or tabs, and a formula could follow one.
  return text.find_first_of(",;\t\"\r\n") == std::string::npos ? text : cat('"', join(split(text, '"'), "\"\""), '"');
}

void print_csv(const Answer& answer, bool with_header) {
  std::vector<std::string> names;
  std::vector<std::string> cells;
  for (const auto& item : answer.items()) {
    names.push_back(csv_cell(item.key()));
    cells.push_back(csv_cell(item.value()));
  }
  if (with_header) std::cout << join(names, ",") << "\n";
  std::cout << join(cells, ",") << "\n";
}

}  // namespace

void predict(std::filesystem::path folder, const std::filesystem::path& data, bool as_json) {
  constexpr std::int64_t kBatch = 128;
  for (const char* name : {RunFolder::kBest, RunFolder::kLatest}) {
    if (std::filesystem::is_directory(folder / name)) folder /= name;
  }
  if (!CheckpointFolder(folder).holds_checkpoint()) record::refuse_folder_of_runs(folder, RunFolder::kLatest);
  const Record record = Record::read(folder);
  const Encoding& encoding = record.encoding;
  ModelPlan plan = read_model_plan(record.model, folder.string());
  fit_shapes(plan.layers, encoding.shape);
  const Samples samples = read_unlabelled(data, encoding.columns);
  encoding.check(samples, plan);
  Learner learner(plan, encoding, 0);
  learner.load_weights(folder);

  Sampler sampler(0, 1, samples.inputs.samples, {.batch_size = kBatch});
  while (const auto share = sampler.next()) {
    std::vector<float> outputs = learner.infer(samples, share->indices);
    const std::size_t width = outputs.size() / share->indices.size();
    for (std::size_t row = 0; row < share->indices.size(); ++row) {
      const auto own = std::span(outputs).subspan(row * width, width);
      const Answer answer = plan.task == Task::classification ? classify(encoding, own) : regress(encoding, own);
      if (as_json) {
        std::cout << answer.dump() << "\n";
      } else {
        print_csv(answer, share->indices[row] == 0);
      }
    }
  }
  if (!std::cout.flush()) fail_errno("cannot write the predictions");
}

}  // namespace covey::trainer
