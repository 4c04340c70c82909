#include "cluster/python_facts.h"

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "cluster/process.h"

namespace covey::cluster {
namespace {

// A version's local part, such as "+cpu", names a build for one kind of machine, and PyPI has none.
constexpr const char* kScript = R"(
import sys
sys.path[:] = filter(None, sys.path)
import importlib.metadata, importlib.util, json, os, re
packages = {}
for one in importlib.metadata.distributions():
    name = re.sub(r"[-_.]+", "-", one.metadata["Name"] or "").lower()
    is_editable = json.loads(one.read_text("direct_url.json") or "{}").get("dir_info", {}).get("editable")
    if not is_editable and name not in ("", "covey", "covey-checkout", "pip", "uv"):
        packages.setdefault(name, one.version.partition("+")[0])
covey = getattr(importlib.util.find_spec("covey"), "origin", None) or ""
print(json.dumps([sys.executable, "%d.%d" % sys.version_info[:2], sys.prefix != sys.base_prefix, os.path.dirname(covey), packages]))
)";

}  // namespace

std::optional<PythonFacts> PythonFacts::of(const std::string& program) {
  try {
    const std::vector<std::string> lines = output_of({program, "-W", "ignore", "-c", kScript});
    const auto facts = nlohmann::json::parse(lines.empty() ? "" : lines.back());
    return PythonFacts{facts.at(0), facts.at(1), facts.at(2), facts.at(3), facts.at(4)};
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

std::string PythonFacts::summary() const {
  if (version.empty()) return "no Python";
  return cat("Python ", version, ", ", packages.contains("torch") ? "PyTorch " + packages.at("torch") : "no PyTorch",
             covey_folder.empty() ? ", no Covey" : ", Covey");
}

bool PythonFacts::has_all_of(const PythonFacts& other) const {
  return version == other.version && (other.covey_folder.empty() || !covey_folder.empty()) &&
         std::ranges::includes(packages, other.packages);
}

}  // namespace covey::cluster
