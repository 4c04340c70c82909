#include <CLI/CLI.hpp>

#include "cli/cluster_verbs.h"
#include "cluster/process.h"

namespace covey::cli {

Action define_load(CLI::App& verb) {
  struct Arguments {
    std::string file;
    std::string labels;
    std::string cache;
    std::string cluster;
    bool values = false;
    bool replace = false;
  };
  auto arguments = std::make_shared<Arguments>();
  verb.add_option("file", arguments->file, "A CSV table; or inputs as IDX or NPY")
      ->required()
      ->check(CLI::ExistingFile);
  verb.add_option("--cache", arguments->cache, "The cache's name")->required();
  CLI::Option* labels =
      verb.add_option("--labels", arguments->labels, "File with one label for each input")->check(CLI::ExistingFile);
  verb.add_flag("--regression", arguments->values, "The labels are values, not classes")->needs(labels);
  verb.add_flag("--replace", arguments->replace, "Delete the cache's existing entries first");
  add_cluster_option(verb, arguments->cluster);
  return [arguments]() -> int {
    if (!arguments->cluster.empty()) setenv("COVEY_CLUSTER", arguments->cluster.c_str(), 1);
    cluster::become({trainer_program(), "load", arguments->cache, arguments->file, arguments->labels,
                     arguments->values ? "values" : "classes", arguments->replace ? "replace" : "keep"});
  };
}

}  // namespace covey::cli
