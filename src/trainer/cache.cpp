#include "trainer/cache.h"

#include <cmath>
#include <iostream>
#include <ranges>

#include "base/digest.h"
#include "base/log.h"
#include "store/cache.h"
#include "trainer/commands.h"
#include "trainer/csv.h"

namespace covey::trainer {
namespace {

using store::ignite::Field;
using store::ignite::Fields;

constexpr std::string_view kShape = "shape";

std::vector<double> numbers_in(const Field& field, const std::string& place) {
  if (!field.dtype) {
    const auto number = parse_decimal(field.bytes);
    if (!number)
      fail(place, ": '", field.bytes, "' in ", field.name, " is not a number; data.ignore leaves a field out");
    if (field.bytes.find(',') != std::string::npos && may_have_thousands(field.bytes))
      fail(place, ": the text '", field.bytes, "' in ", field.name, " is ambiguous; store it as a number");
    return {*number};
  }
  const Array array{.dtype = *field.dtype, .bytes = field.bytes};
  std::vector<double> numbers(field.bytes.size() / size_of(*field.dtype));
  for (std::size_t index = 0; index < numbers.size(); ++index) numbers[index] = array.at(index);
  return numbers;
}

const Field& field_named(const Fields& row, const std::string& name, const std::string& place) {
  const auto found =
      std::ranges::find_if(row, [&](const Field& one) { return one.name == name || lower(one.name) == lower(name); });
  if (found != row.end()) return *found;
  std::vector<std::string> names(row.size());
  std::ranges::transform(row, names.begin(), &Field::name);
  fail(place, " has no field '", name, "'; it has ", join(names));
}

Columns choose_fields(const Fields& row, const DataPlan& plan, const std::string& place) {
  Columns columns{.named = true};
  std::vector<std::string> taken;
  taken.reserve(plan.ignored.size());
  for (const std::string& name : plan.ignored) taken.push_back(field_named(row, name, place).name);
  for (const std::string& name : plan.targets) columns.targets.push_back(field_named(row, name, place).name);
  for (const Field& field : row) {
    const bool is_spoken_for =
        std::ranges::count(taken, field.name) + std::ranges::count(columns.targets, field.name) > 0;
    if (!is_spoken_for && !(field.name == kShape && field.is_array)) columns.inputs.push_back(field.name);
  }
  if (columns.targets.empty() && !columns.inputs.empty()) {
    columns.targets.push_back(columns.inputs.back());
    columns.inputs.pop_back();
  }
  if (columns.inputs.empty()) fail(place, " has no fields left for inputs; a row must be a map or an object");
  // These are recorded so that `covey predict` accepts a table with the same columns.
  columns.count = columns.inputs.size() + columns.targets.size();
  while (columns.places.size() < columns.count) columns.places.push_back(columns.places.size());
  return columns;
}

void add_sample(const Fields& row, const Columns& columns, Task task, Samples& samples) {
  const std::string place = samples.place(samples.inputs.samples++);
  for (const std::string& name : columns.inputs) {
    const Field& field = field_named(row, name, place);
    if (field.dtype == DType::uint8 && samples.inputs.dtype == DType::uint8) {
      samples.inputs.bytes += field.bytes;
      continue;
    }
    for (const double number : numbers_in(field, place)) {
      if (!std::isfinite(static_cast<float>(number))) fail(place, ": ", name, " holds a NaN or an infinity");
      samples.inputs.bytes += Writer().put(static_cast<float>(number)).bytes();
    }
  }
  for (const std::string& name : columns.targets) {
    const Field& field = field_named(row, name, place);
    if (task == Task::classification && !field.dtype) {
      samples.labels.push_back(field.bytes);
      continue;
    }
    for (const double number : numbers_in(field, place))
      task == Task::regression ? samples.values.push_back(static_cast<float>(number))
                               : samples.labels.push_back(label_for(number));
  }
}

template <class T>
Field number_field(const std::string& name, DType dtype, T value) {
  return {name, dtype, false, Writer().put(value).bytes()};
}

// Returns each column's first cell that would lose information if it were stored as a number, if it has one.
std::vector<std::string> find_codes(Csv table) {
  std::vector<std::string> codes(table.columns().size());
  while (table.next()) {
    for (std::size_t column = 0; column < codes.size(); ++column) {
      if (!table.columns()[column].empty() && codes[column].empty() && is_code(table.text(column)))
        codes[column] = table.text(column);
    }
  }
  return codes;
}

std::vector<Fields> rows_of_table(const std::string& content, const std::string& file) {
  Csv table(content, file, std::nullopt, {});
  const std::vector<std::string> codes = find_codes(table);
  for (std::size_t column = 0; column + 1 < codes.size(); ++column) {
    if (codes[column].empty()) continue;
    log("column '", table.columns()[column], "' is stored as numbers, so '", codes[column],
        "' loses its spelling; labels keep theirs in the last column");
  }
  std::vector<Fields> rows;
  while (table.next()) {
    Fields& row = rows.emplace_back();
    for (std::size_t column = 0; column < codes.size(); ++column) {
      const std::string& name = table.columns()[column];
      if (name.empty()) continue;  // The row numbers that pandas and R write.
      const bool is_text = !parse_decimal(table.text(column)) || (column + 1 == codes.size() && !codes.back().empty());
      row.push_back(is_text ? Field{.name = name, .bytes = table.text(column)}
                            : number_field(name, DType::float64, table.number(column)));
    }
  }
  return rows;
}

Fields row_of_arrays(const Samples& samples, std::int64_t index) {
  const Array& inputs = samples.inputs;
  Field x{"x", inputs.dtype == DType::uint8 ? DType::uint8 : DType::float32, true};
  if (inputs.dtype == DType::uint8) {
    x.bytes = inputs.bytes.substr(index * inputs.width(), inputs.width());
  } else {
    std::vector<float> values(inputs.width());
    inputs.read(index, values.data());
    x.bytes = as_text(std::as_bytes(std::span(values)));
  }
  const Field shape{std::string(kShape), DType::int64, true,
                    std::string(as_text(std::as_bytes(std::span(inputs.shape))))};
  if (samples.labels.empty()) {
    const std::size_t width = samples.values.size() / inputs.samples;
    const auto values = std::span(samples.values).subspan(index * width, width);
    return {x, shape, {"y", DType::float32, true, std::string(as_text(std::as_bytes(values)))}};
  }
  const std::string& label = samples.labels[index];
  const auto number = number_in_label(is_whole_float(label) ? label_for(parse_decimal(label).value_or(0)) : label);
  return {x, shape, number ? number_field("y", DType::int64, *number) : Field{.name = "y", .bytes = label}};
}

}  // namespace

Samples read_cache(const std::string& source, const DataPlan& plan, Task task, Columns& columns) {
  store::ignite::Cache cache(source);
  const store::ignite::Part part = cache.read();
  Samples samples{.file = "the cache " + cache.name(), .is_partitioned = !part.is_whole};
  if (part.rows.empty()) fail(samples.file, part.is_whole ? " is empty" : " has no rows on this worker's node");
  const Fields& first = part.rows.front().value;
  if (columns.count == 0) columns = choose_fields(first, plan, samples.place(0));
  const bool has_bytes_alone = std::ranges::all_of(part.rows, [&](const store::ignite::Row& row) {
    return std::ranges::all_of(columns.inputs, [&](const std::string& name) {
      return field_named(row.value, name, samples.file).dtype == DType::uint8;
    });
  });
  Array& inputs = samples.inputs;
  if (has_bytes_alone) inputs.dtype = DType::uint8;
  for (const store::ignite::Row& row : part.rows) {
    add_sample(row.value, columns, task, samples);
    if (part.is_spread) samples.keys.push_back(checksum(join(row.key | std::views::transform(&Field::bytes))));
    if (inputs.samples == 1) inputs.shape = {static_cast<std::int64_t>(inputs.bytes.size() / size_of(inputs.dtype))};
    if (inputs.bytes.size() != inputs.samples * inputs.width() * size_of(inputs.dtype))
      fail(samples.place(inputs.samples - 1), " does not have ", inputs.width(), " inputs, as the first sample does");
    if (std::ssize(samples.labels) > inputs.samples)
      fail(samples.file, " has several labels for a sample; classification takes one");
  }
  if (const auto shape = std::ranges::find(first, kShape, &Field::name); shape != first.end() && shape->is_array) {
    const std::vector<double> extents = numbers_in(*shape, samples.file);
    const Array shaped{.shape = Shape(extents.begin(), extents.end())};
    if (shaped.width() != inputs.width())
      fail(samples.file, " has ", inputs.width(), " inputs in a row of shape [", join(extents), "]");
    inputs.shape = shaped.shape;
  }
  return samples;
}

void load_cache(const std::string& target, const std::filesystem::path& file, const std::filesystem::path& labels,
                bool as_values, bool replace) {
  store::ignite::Cache cache(target);
  std::int64_t count = 0;
  if (labels.empty()) {
    std::string content = read_data_file(file);
    if (parse_array(content, file.string())) fail(file.string(), " holds inputs alone; give --labels");
    const std::vector<Fields> rows = rows_of_table(content, file.string());
    cache.fill(count = std::ssize(rows), [&](std::int64_t index) { return rows[index]; }, replace);
  } else {
    Columns columns;
    const Samples samples =
        read_labelled({file, labels}, {}, as_values ? Task::regression : Task::classification, columns);
    cache.fill(
        count = samples.inputs.samples, [&](std::int64_t index) { return row_of_arrays(samples, index); }, replace);
  }
  std::cout << count << " rows are in the cache " << cache.name() << "\n";
}

}  // namespace covey::trainer
