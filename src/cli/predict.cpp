#include <CLI/CLI.hpp>

#include "cli/verbs.h"
#include "cluster/process.h"

namespace covey::cli {

Action define_predict(CLI::App& verb) {
  struct Arguments {
    std::string folder;
    std::string data;
    bool json = false;
  };
  auto arguments = std::make_shared<Arguments>();
  verb.add_option("dir", arguments->folder, "A run's folder, for its best checkpoint; or one checkpoint")
      ->required()
      ->check(CLI::ExistingDirectory);
  verb.add_option("data", arguments->data, "Inputs as IDX, NPY or CSV")->required()->check(CLI::ExistingFile);
  verb.add_flag("--json", arguments->json, "One JSON object for each sample, in place of CSV");
  return [arguments]() -> int {
    cluster::become(
        {trainer_program(), "predict", arguments->folder, arguments->data, arguments->json ? "json" : "csv"});
  };
}

}  // namespace covey::cli
