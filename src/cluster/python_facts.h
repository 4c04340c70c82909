#pragma once

#include <map>
#include <optional>
#include <string>

namespace covey::cluster {

/// What a Python interpreter says about itself. It imports no package to find that out.
struct PythonFacts {
  /// Returns nothing if `program` does not run.
  static std::optional<PythonFacts> of(const std::string& program);

  std::string executable;
  std::string version;  ///< Such as "3.13".
  bool is_virtual_environment = false;
  std::string covey_folder;                     ///< Empty if it cannot import Covey.
  std::map<std::string, std::string> packages;  ///< The versions by name, without Covey and editable packages.

  /// Names the versions of Python and PyTorch, and says whether Covey is there.
  [[nodiscard]] std::string summary() const;
  /// Whether a script that runs under `other` finds the same here.
  [[nodiscard]] bool has_all_of(const PythonFacts& other) const;
};

}  // namespace covey::cluster
