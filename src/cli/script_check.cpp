#include "cli/script_check.h"

#include <array>
#include <fstream>
#include <regex>
#include <set>

#include "base/log.h"
#include "base/text.h"

namespace covey::cli {
namespace {

constexpr std::size_t kMaxFiles = 100;
constexpr std::size_t kMaxLine = 1000;  // A longer one is data, and std::regex needs stack for each letter.

struct Library {
  std::vector<std::string> packages;
  std::string call;
  std::string adapter;
  std::string title;
  std::string cure;
};

// What a script and the modules beside it import and contain, without their comments.
struct Sources {
  std::set<std::filesystem::path> files;
  std::set<std::string> packages;
  std::string text;

  void add(const std::filesystem::path& file, const std::filesystem::path& folder) {
    std::error_code ignored;
    if (files.size() == kMaxFiles || !is_regular_file(file, ignored) || !files.insert(file).second) return;
    static const std::regex kImport(R"(^\W*(?:import|from)\s+([\w., ]+))");
    std::ifstream source(file);
    for (std::string line; std::getline(source, line);) {
      line.resize(std::min({line.find('#'), line.size(), kMaxLine}));
      text += line + "\n";
      std::smatch match;
      if (!std::regex_search(line, match, kImport)) continue;
      for (const std::string& clause : split(match.str(1), ',')) {
        std::string module(trim(clause).substr(0, trim(clause).find(' ')));
        packages.insert(module.substr(0, module.find('.')));
        std::ranges::replace(module, '.', '/');
        add(folder / cat("./", module, ".py"), folder);
      }
    }
  }

  [[nodiscard]] bool has(const std::string& words) const { return text.find(words) != std::string::npos; }
};

}  // namespace

void check_script(const std::vector<std::string>& command, const std::filesystem::path& folder) {
  const auto script = std::ranges::find_if(command, [](const std::string& word) { return word.ends_with(".py"); });
  if (script == command.end()) return;
  Sources sources;
  sources.add(folder / *script, (folder / *script).parent_path());
  const std::array libraries = {
      Library{{"lightning", "pytorch_lightning"},
              "Trainer(",
              "lightning",
              "Lightning",
              "give lightning.Trainer strategy=covey.lightning.CoveyStrategy()"},
      Library{{"transformers", "trl"},
              "Trainer(",
              "transformers",
              "Hugging Face's Trainer",
              "call covey.transformers.distribute(trainer) before train()"},
      Library{{"accelerate"}, "Accelerator(", "accelerate", "Accelerate", "use covey.accelerate.Accelerator"}};
  const auto is_adapted = [&](const Library& library) {
    // Importing the adapter is not enough.
    const std::string module = "covey." + library.adapter;
    return sources.has(module + ".") || sources.has("from " + module) || sources.has(module + " as ") ||
           sources.has("from covey import " + library.adapter);
  };
  const bool has_own_trainer = sources.has("class Trainer:") || sources.has("class Trainer(");
  if (has_own_trainer || std::ranges::any_of(libraries, is_adapted)) return;
  for (const Library& library : libraries) {
    const auto is_imported = [&](const std::string& package) { return sources.packages.contains(package); };
    if (!std::ranges::any_of(library.packages, is_imported) || !sources.has(library.call)) continue;
    log(*script, " uses ", library.title, " without Covey, so each worker trains alone or under DDP; ", library.cure);
    return;
  }
}

}  // namespace covey::cli
