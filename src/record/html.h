#pragma once

#include "record/history.h"

/// The parts of the report's page and of the dashboard. Arguments are HTML, so users' text must be escaped() first.
namespace covey::record {

/// Escapes text for use in an element, or in an attribute between double quotes.
std::string escaped(std::string_view text);

/// Returns the start of a page, with its style.
std::string head_of(std::string_view title);
std::string section(std::string_view id, std::string_view heading, const std::string& body);
std::string remark(std::string_view text);
using Row = std::vector<std::string>;
/// A long table is cut off after its first rows.
std::string table_of(const Row& headings, const std::vector<Row>& rows);
std::string bar_of(std::initializer_list<double> shares);

/// Returns all that the report says about a run.
std::string sections_of(const History& run);

/// A figure with a line for each of the run's curves that `names` has. These two arguments are plain text.
std::string chart_of(const History& run, const std::string& title, const std::vector<std::string>& names);

}  // namespace covey::record
