#pragma once

#include <filesystem>
#include <vector>

#include "cluster/python_facts.h"
#include "cluster/shepherd.h"

namespace covey::cluster {

/// Says how a host gets a Python environment like the one that a job was launched from.
struct Recipe {
  enum class Launcher : std::uint8_t { run, run_with_sync, submit };

  /// Returns the recipe as text, which is empty if the command is to run with whatever the host has.
  static std::string write_for(const std::vector<std::string>& command, const std::filesystem::path& folder,
                               Launcher launcher);
  static Recipe read(std::string_view text);

  PythonFacts launched_from;       ///< It is empty if the launching host has no Python.
  std::vector<std::string> files;  ///< The folder's files that list what to install.
  /// An interpreter among these serves as it is, if it has all of `launched_from`.
  std::vector<std::string> candidates;
};

/// Returns the assignment that follows `recipe` in the folder of `task`. Its command is `covey environment`, which
/// prints a line that python_in() understands.
Assignment preparation_for(Assignment task, const std::string& recipe);
constexpr const char* kRecipeVariable = "COVEY_RECIPE";
constexpr std::string_view kPythonLine = "covey-python=";
/// Returns the interpreter that the line names, which is empty if the host's own is to be used.
std::optional<std::string> python_in(std::string_view line);

/// Whether a command's first word names a Python interpreter.
bool is_python(const std::filesystem::path& program);
/// Whether that folder is a virtual environment, which works on no other host and so is never copied.
bool is_virtual_environment(const std::filesystem::path& folder);

}  // namespace covey::cluster
