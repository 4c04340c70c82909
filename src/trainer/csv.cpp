#include "trainer/csv.h"

#include <cmath>
#include <map>
#include <utility>

#include "base/text.h"

namespace covey::trainer {
namespace {

constexpr std::size_t kRowsSampled = 200;
constexpr std::size_t kMaxColumns = 1 << 24;

std::vector<Rows> sample(Rows rows) {
  std::vector<Rows> first;
  while (first.size() < kRowsSampled && rows.next()) first.push_back(rows);
  return first;
}

std::size_t usual_width(std::span<const Rows> rows) {
  std::map<std::size_t, int> counts;
  std::pair<int, std::size_t> best;
  for (const Rows& row : rows) best = std::max(best, {++counts[row.cells.size()], row.cells.size()});
  return best.second;
}

// The comma comes late because it is also a decimal mark.
char find_separator(std::string_view text) {
  for (const char separator : {'\t', ';', '|', ','}) {
    if (usual_width(sample(Rows(text, separator))) > 1) return separator;
  }
  const auto by_blanks = sample(Rows(text, ' '));
  return usual_width(by_blanks) > 1 && parse_decimal(by_blanks.back().cells[0]) ? ' ' : ',';
}

std::vector<bool> numeric_cells(const Rows& row) {
  std::vector<bool> numeric;
  numeric.reserve(row.cells.size());
  for (const std::string& cell : row.cells) numeric.push_back(parse_decimal(cell).has_value());
  return numeric;
}

bool has_number(const Rows& row) {
  return std::ranges::any_of(row.cells, [](auto& cell) { return parse_decimal(cell).has_value(); });
}

// 0, 1, 2 and so on: what pandas writes above columns that have no names.
bool counts_from_zero(const Rows& row) {
  int next = 0;
  return row.cells.size() > 2 &&
         std::ranges::all_of(row.cells, [&](auto& cell) { return cell == std::to_string(next++); });
}

bool is_digits(std::string_view text) {
  return !text.empty() && text.find_first_not_of("0123456789") == std::string_view::npos;
}

std::string_view checked_text(std::string_view text, const std::string& file) {
  if (text.find('\0') != std::string_view::npos)
    fail(file, " is not IDX, NPY or UTF-8 text; save a table as CSV in UTF-8");
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  return text.starts_with(kByteOrderMark) ? text.substr(kByteOrderMark.size()) : text;
}

}  // namespace

std::optional<double> parse_decimal(std::string text) {
  std::ranges::replace(text, ',', '.');
  return parse_number<double>(text);
}

bool may_have_thousands(std::string_view number) {
  if (number.starts_with('-') || number.starts_with('+')) number.remove_prefix(1);
  const auto mark = number.find_first_of(".,");
  return mark <= 3 && number.size() == mark + 4 && !number.starts_with('0') && is_digits(number.substr(0, mark)) &&
         is_digits(number.substr(mark + 1));
}

bool is_code(std::string_view text) {
  constexpr std::size_t kExactDigits = 15;
  if (text.starts_with('+')) return is_digits(text.substr(1));
  if (const auto letter = text.find_first_of("eE"); letter != std::string_view::npos)
    return is_digits(text.substr(0, letter)) && is_digits(text.substr(letter + 1));
  return is_digits(text) && (text.size() > kExactDigits || (text.size() > 1 && text.starts_with('0')));
}

std::string Rows::next_cell() {
  while (!rest_.empty() && rest_[0] == ' ') rest_.remove_prefix(1);
  std::string cell;
  for (bool first = true; rest_.starts_with('"'); first = false) {
    const auto close = rest_.find('"', 1);
    unclosed_quote = close == std::string_view::npos;
    if (unclosed_quote) return std::string(std::exchange(rest_, {}).substr(0, 1));
    cell.append(first ? "" : "\"").append(rest_.substr(1, close - 1));
    rest_.remove_prefix(close + 1);
  }
  next_line_ += static_cast<int>(std::ranges::count(cell, '\n'));
  std::size_t end = 0;
  while (end < rest_.size() && rest_[end] != separator_ && rest_[end] != '\n' && rest_[end] != '\r') ++end;
  cell += rest_.substr(0, end);
  rest_.remove_prefix(end);
  return std::string(trim(cell));
}

bool Rows::next() {
  cells.clear();
  while (cells.empty() && !rest_.empty()) {
    line = next_line_;
    for (cells.push_back(next_cell()); rest_.starts_with(separator_); cells.push_back(next_cell())) {
      if (cells.size() > kMaxColumns) fail("a table has more than ", kMaxColumns, " columns in line ", line);
      rest_.remove_prefix(1);
    }
    rest_.remove_prefix(rest_.starts_with("\r\n") ? 2 : std::min<std::size_t>(1, rest_.size()));
    ++next_line_;
    while (!cells.empty() && cells.back().empty()) cells.pop_back();
  }
  return !cells.empty();
}

Csv::Csv(std::string_view text, std::string file, std::optional<bool> header, std::span<const std::string> expected)
    : file_(std::move(file)), rows_(checked_text(text, file_), find_separator(checked_text(text, file_))) {
  find_header(header, expected);
}

void Csv::find_header(std::optional<bool> header, std::span<const std::string> expected) {
  const std::vector<Rows> rows = sample(rows_);
  if (rows.empty()) fail(file_, " is empty");
  const std::size_t width = usual_width(rows);
  const auto is_full = [&](const Rows& row) { return row.cells.size() >= width; };
  const auto names_expected = [&](const Rows& row) {
    return std::ranges::any_of(expected, [&](const std::string& name) {
      return !parse_decimal(name) && std::ranges::count(row.cells, lower(name), lower) > 0;
    });
  };
  // The first full row that holds a number is data, unless it is a header that has numbers for names.
  auto data = std::ranges::find_if(rows, [&](const Rows& row) { return is_full(row) && has_number(row); });
  if (data == rows.end()) data = std::ranges::find_if(rows, is_full);
  auto above = data;
  while (above != rows.begin() && !is_full(*(above - 1)) && has_number(*(above - 1))) --above;
  auto top = data;
  if (above != rows.begin() && is_full(*(above - 1))) {
    top = above - 1;
    has_header_ = true;
  } else if (header) {
    has_header_ = *header;
  } else if (names_expected(*data)) {
    has_header_ = true;
  } else if (data != rows.begin() && (data - 1)->cells.size() > 1) {
    fail(file_, ":", (data - 1)->line, ": this row has ", (data - 1)->cells.size(), " cells, but those below have ",
         width);
  } else if (counts_from_zero(*data) ||
             (data + 1 != rows.end() && numeric_cells(*data) != numeric_cells(*(data + 1)) && is_full(*(data + 1)))) {
    fail(file_, ":", data->line, ": this row could be a header or a sample; set data.header to true or false");
  }
  for (auto row = rows.begin(); row != top + (has_header_ ? 1 : 0); ++row) rows_.next();
  columns_ = top->cells;
  for (std::size_t column = 0; !has_header_ && column < columns_.size(); ++column)
    columns_[column] = std::to_string(column + 1);
}

std::optional<std::size_t> Csv::find(const std::string& name) const {
  const std::string wanted = lower(trim(name));
  const auto count = std::ranges::count(columns_, wanted, lower);
  if (count > 1) fail(file_, " has ", count, " columns named '", name, "'");
  if (count == 1) return std::ranges::find(columns_, wanted, lower) - columns_.begin();
  const auto number = parse_number<std::size_t>(name).value_or(0);
  return number >= 1 && number <= columns_.size() ? std::optional(number - 1) : std::nullopt;
}

bool Csv::next() {
  if (!rows_.next()) {
    if (!is_mark_certain_ && !doubt_.empty()) fail(doubt_);
    return false;
  }
  if (rows_.unclosed_quote) fail(file_, ":", line(), ": a quotation mark is never closed");
  if (rows_.cells.size() > columns_.size()) {
    fail(file_, ":", line(), ": this row has ", rows_.cells.size(), " cells, but the table has ",
         counted(std::ssize(columns_), "column"));
  }
  return true;
}

const std::string& Csv::text(std::size_t column) const {
  if (column >= rows_.cells.size() || rows_.cells[column].empty()) refuse(column, "the value is missing");
  return rows_.cells[column];
}

double Csv::number(std::size_t column) {
  constexpr std::size_t kQuoted = 40;
  const std::string& cell = text(column);
  const double value = parse_decimal(cell).value_or(std::nan(""));
  if (!(std::abs(value) <= std::numeric_limits<float>::max())) {
    refuse(column, cat("'", cell.substr(0, kQuoted), "' is not a finite number; ",
                       cell.find_first_of("0123456789") < cell.size() ? "write it without units or thousands separators"
                                                                      : "data.ignore leaves a column out"));
  }
  if (const auto mark = cell.find_first_of(".,"); mark != std::string::npos) note_mark(column, cell[mark]);
  return value;
}

void Csv::note_mark(std::size_t column, char mark) {
  const std::string& cell = text(column);
  if (decimal_mark_ != 0 && decimal_mark_ != mark) {
    refuse(column, cat("'", cell, "' is ambiguous: other numbers here have '", decimal_mark_,
                       "' as their decimal mark; write all without thousands separators"));
  }
  decimal_mark_ = mark;
  // Spreadsheets write semicolons where the decimal mark is a comma. The other mark needs a number that proves it.
  const char usual = rows_.separator() == ';' ? ',' : '.';
  is_mark_certain_ = is_mark_certain_ || mark == usual || !may_have_thousands(cell);
  if (is_mark_certain_ || !doubt_.empty()) return;
  std::string whole = cell;
  std::erase(whole, mark);
  doubt_ = cat(place(column), ": '", cell, "' is ambiguous; if it is ", whole,
               ", save the table without thousands separators, and if it is a fraction, write ", cell, "0");
}

std::string Csv::place(std::size_t column) const {
  return cat(file_, ":", line(), ": column '", columns_[column], "'");
}

void Csv::refuse(std::size_t column, const std::string& problem) const { fail(place(column), ": ", problem); }

}  // namespace covey::trainer
