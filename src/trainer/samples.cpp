#include "trainer/samples.h"

#include <cmath>
#include <iomanip>
#include <numeric>

#include "base/listing.h"
#include "base/text.h"
#include "kernels/reduce.h"
#include "store/cache.h"
#include "trainer/cache.h"
#include "trainer/csv.h"

namespace covey::trainer {
namespace {

using Places = std::vector<std::size_t>;

std::size_t locate(const Csv& table, const std::string& name, const std::string& file, std::string_view role) {
  constexpr std::size_t kListed = 30;
  if (const auto column = table.find(name)) return *column;
  fail(file, " has no column '", name, "' (", role, "); it has ", some_of(table.columns(), kListed));
}

Columns choose_columns(const Csv& table, const DataPlan& plan, bool holds_targets, const std::string& file) {
  Columns columns{.count = table.columns().size(), .named = table.has_header()};
  std::vector<bool> taken(columns.count);
  Places targets;
  for (const std::string& name : plan.ignored) taken[locate(table, name, file, "data.ignore")] = true;
  // A column with no name is the row numbers that pandas and R write.
  for (std::size_t column = 0; column < columns.count; ++column)
    taken[column] = taken[column] || table.columns()[column].empty();
  for (const std::string& name : holds_targets ? plan.targets : std::vector<std::string>()) {
    targets.push_back(locate(table, name, file, "data.target"));
  }
  for (std::size_t column = columns.count; holds_targets && targets.empty() && column-- > 0;) {
    if (!taken[column]) targets.push_back(column);
  }
  for (const std::size_t column : targets) taken[column] = true;
  for (std::size_t column = 0; column < columns.count; ++column) {
    if (taken[column]) continue;
    columns.inputs.push_back(table.columns()[column]);
    columns.places.push_back(column);
  }
  if (columns.inputs.empty())
    fail(file, " has no columns left for inputs; its cells must be separated by , ; | or tabs");
  for (const std::size_t column : targets) {
    columns.targets.push_back(table.columns()[column]);
    columns.places.push_back(column);
  }
  return columns;
}

// Where this table has the inputs, and after them the targets if they are wanted.
Places match_columns(const Csv& table, const Columns& columns, bool with_targets, const std::string& file) {
  const std::size_t count = table.columns().size();
  Places places;
  if (table.has_header() && columns.named) {
    for (const std::string& name : columns.inputs) places.push_back(locate(table, name, file, "an input"));
    for (std::size_t index = 0; with_targets && index < columns.targets.size(); ++index) {
      places.push_back(locate(table, columns.targets[index], file, "the target"));
    }
  } else if (count == columns.count) {
    places = columns.places;
    if (!with_targets) places.resize(columns.inputs.size());
  } else if (!with_targets && (columns.inputs.empty() || count == columns.inputs.size())) {
    places.resize(count);
    std::iota(places.begin(), places.end(), 0);
  } else {
    fail(file, " has ", counted(count, "column"), ", but the training data has ", columns.count, ", of which ",
         columns.inputs.size(), " are inputs");
  }
  return places;
}

void read_targets(Csv& table, std::span<const std::size_t> places, Task task, Samples& samples) {
  for (const std::size_t column : places) {
    if (task == Task::regression) {
      samples.values.push_back(static_cast<float>(table.number(column)));
    } else {
      samples.labels.push_back(table.text(column));
    }
  }
}

void read_rows(Csv& table, std::span<const std::size_t> places, std::size_t targets, Task task, Samples& samples) {
  const auto inputs = places.first(places.size() - targets);
  samples.inputs.shape = {std::ssize(inputs)};
  for (; table.next(); ++samples.inputs.samples) {
    for (const std::size_t column : inputs) {
      const auto value = static_cast<float>(table.number(column));
      samples.inputs.bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    }
    read_targets(table, places.last(targets), task, samples);
    samples.lines.push_back(table.line());
  }
  if (samples.lines.empty()) fail(samples.file, " has a header and no samples");
}

Array checked(Array array, const std::string& file) {
  std::vector<float> sample(array.width());
  for (std::int64_t index = 0; is_float(array.dtype) && index < array.samples; ++index) {
    array.read(index, sample.data());
    if (!kernels::all_finite(DType::float32, sample.data(), sample.size()))
      fail(file, ": sample ", index, " holds a NaN or an infinity");
  }
  return array;
}

void read_label_file(const std::filesystem::path& path, const DataPlan& plan, Task task, Samples& samples) {
  const std::string file = path.string();
  std::string content = read_data_file(path);
  std::int64_t count = 0;
  if (auto parsed = parse_array(content, file)) {
    const Array array = checked(std::move(*parsed), file);
    count = array.samples;
    for (std::size_t element = 0; element < count * array.width(); ++element) {
      task == Task::regression ? samples.values.push_back(static_cast<float>(array.at(element)))
                               : samples.labels.push_back(label_for(array.at(element)));
    }
  } else {
    Csv table(content, file, plan.header, plan.targets);
    Places places;
    for (const std::string& name : plan.targets) places.push_back(locate(table, name, file, "data.target"));
    if (places.empty()) places = {table.columns().size() - 1};
    for (; table.next(); ++count) read_targets(table, places, task, samples);
  }
  if (count != samples.inputs.samples)
    fail(samples.file, " has ", samples.inputs.samples, " samples, but ", file, " has ", count, " labels");
}

}  // namespace

std::string label_for(double number) { return cat(std::setprecision(15), number + 0.0); }

std::optional<std::int64_t> number_in_label(const std::string& label) {
  const auto number = parse_number<std::int64_t>(label);
  return number && std::to_string(*number) == label && !is_code(label) ? number : std::nullopt;
}

bool is_whole_float(const std::string& label) {
  const auto number = parse_decimal(label);
  return number && *number == std::floor(*number) &&
         (label.ends_with(".0") || label.ends_with(",0") || label.find("e+") != std::string::npos);
}

std::string Samples::place(std::int64_t sample) const {
  return lines.empty() ? cat(file, ": sample ", sample) : cat(file, ":", lines[sample]);
}

Samples read_labelled(const DataFiles& files, const DataPlan& plan, Task task, Columns& columns) {
  if (store::ignite::names_cache(files.inputs.string())) return read_cache(files.inputs.string(), plan, task, columns);
  Samples samples{.file = files.inputs.string()};
  const bool one_file = files.labels.empty();
  std::string content = read_data_file(files.inputs);
  if (auto array = parse_array(content, samples.file)) {
    if (one_file)
      fail(plan.place, ": ", samples.file, " holds inputs alone; give train_labels, and test_labels for a test file");
    samples.inputs = checked(std::move(*array), samples.file);
  } else {
    Csv table(content, samples.file, plan.header, plan.targets);
    const bool first = columns.count == 0;
    if (first) columns = choose_columns(table, plan, one_file, samples.file);
    if (one_file && columns.targets.empty()) fail(plan.place, ": there is train_labels, so test_labels is needed too");
    read_rows(table, first ? columns.places : match_columns(table, columns, one_file, samples.file),
              one_file ? columns.targets.size() : 0, task, samples);
  }
  if (!one_file) read_label_file(files.labels, plan, task, samples);
  if (std::ssize(samples.labels) > samples.inputs.samples) {
    fail(one_file ? samples.file : files.labels.string(), " has ", std::ssize(samples.labels) / samples.inputs.samples,
         " labels for each sample; classification takes one, the class");
  }
  return samples;
}

Samples read_unlabelled(const std::filesystem::path& path, const Columns& columns) {
  Samples samples{.file = path.string()};
  std::string content = read_data_file(path);
  if (auto array = parse_array(content, samples.file)) {
    samples.inputs = checked(std::move(*array), samples.file);
  } else {
    Csv table(content, samples.file, std::nullopt, columns.inputs);
    read_rows(table, match_columns(table, columns, false, samples.file), 0, Task::regression, samples);
  }
  return samples;
}

}  // namespace covey::trainer
