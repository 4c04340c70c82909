#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace covey::trainer {

/// Splits delimited text into rows of trimmed cells. It skips empty rows and drops empty cells at a row's end.
class Rows {
 public:
  Rows(std::string_view text, char separator) : rest_(text), separator_(separator) {}

  bool next();
  [[nodiscard]] char separator() const { return separator_; }

  std::vector<std::string> cells;
  int line = 0;  ///< Where the row begins, from 1.
  bool unclosed_quote = false;

 private:
  std::string next_cell();

  std::string_view rest_;
  char separator_;
  int next_line_ = 1;
};

/// Reads a table as spreadsheets save it: it detects the separator and the header, and skips any title above them.
class Csv {
 public:
  /// `expected` are names that tell a header from data where its cells alone do not.
  Csv(std::string_view text, std::string file, std::optional<bool> header, std::span<const std::string> expected);

  /// With no header they are "1", "2" and so on.
  [[nodiscard]] const std::vector<std::string>& columns() const { return columns_; }
  [[nodiscard]] bool has_header() const { return has_header_; }
  /// Finds a column by its name in any letter case, or else by its number from 1.
  [[nodiscard]] std::optional<std::size_t> find(const std::string& name) const;

  /// Moves to the next row. At the end, it throws if no number has shown whether a mark is decimal or for thousands.
  bool next();
  [[nodiscard]] int line() const { return rows_.line; }
  /// These refuse an empty cell.
  [[nodiscard]] const std::string& text(std::size_t column) const;
  double number(std::size_t column);

 private:
  void find_header(std::optional<bool> header, std::span<const std::string> expected);
  void note_mark(std::size_t column, char mark);
  [[nodiscard]] std::string place(std::size_t column) const;
  [[noreturn]] void refuse(std::size_t column, const std::string& problem) const;

  std::string file_;
  Rows rows_;
  std::vector<std::string> columns_;
  bool has_header_ = false;
  char decimal_mark_ = 0;
  bool is_mark_certain_ = false;
  std::string doubt_;  ///< The error for the first number whose mark may separate thousands.
};

/// Parses a number whose decimal mark is a point or a comma.
std::optional<double> parse_decimal(std::string text);
/// Whether a number's mark could be either decimal or for thousands, as in 12,500 or 1.250.
bool may_have_thousands(std::string_view number);
/// Whether reading `text` as a number would lose information, as with 007, +44, 12E3 or an id of 16 digits.
bool is_code(std::string_view text);

}  // namespace covey::trainer
