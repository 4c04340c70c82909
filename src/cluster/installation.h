#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace covey::cluster {

/// A Covey that was installed from a wheel. It has all its libraries inside, and so can be copied to another host.
struct Installation {
  /// Returns nothing if this program is not from a wheel.
  static const std::optional<Installation>& own();

  std::filesystem::path site;      ///< The folder that holds the package.
  std::vector<std::string> parts;  ///< The package's folders in there.
  std::vector<std::string> needs;  ///< The packages that it imports.
  std::string place_of_copy;       ///< On another host, from the home folder. It differs for every build.
};

/// Returns the `uv` that came with Covey, or else that name alone.
std::string find_uv();

/// Copies this Covey, and uv, to those of the hosts that do not have it yet. A host that cannot be reached or has
/// another processor is passed over, since the next command there finds that out and says so.
void bring_covey_to(const std::vector<std::string>& hosts, double timeout);

}  // namespace covey::cluster
