#pragma once

#include "record/history.h"

/// The parts of the report's page.
namespace covey::record {

/// Escapes text for use in an element, or in an attribute between double quotes.
std::string escaped(std::string_view text);

/// A figure with a line for each of the run's curves that `names` has.
std::string chart_of(const History& run, const std::string& title, const std::vector<std::string>& names);

}  // namespace covey::record
