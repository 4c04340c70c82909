// The half of `covey train`, `plan` and `predict` that needs LibTorch. `covey` parses the command line and starts this.
#include "base/log.h"
#include "trainer/commands.h"

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> words(argv + 1, argv + argc);
    if (words.size() >= 3 && words[0] == "train")
      return covey::trainer::train(words[1], words[2], std::span(words).subspan(3));
    if (words.size() >= 2 && words[0] == "check") {
      covey::trainer::read_job(words[1], std::span(words).subspan(2), false);
      return 0;
    }
    if (words.size() >= 6 && words[0] == "plan") {
      const covey::Cluster cluster{std::stoi(words[2]), covey::parse_link_rate(words[3]), std::stod(words[4]) / 1e3};
      covey::trainer::print_plan(words[1], std::span(words).subspan(6), cluster, words[5] == "json");
      return 0;
    }
    if (words.size() == 6 && words[0] == "load") {
      covey::trainer::load_cache(words[1], words[2], words[3], words[4] == "values", words[5] == "replace");
      return 0;
    }
    if (words.size() != 4 || words[0] != "predict")
      covey::fail("use covey train, plan, load or predict, which start this program");
    covey::trainer::predict(words[1], words[2], words[3] == "json");
    return 0;
  } catch (const std::exception& error) {
    covey::log(error.what());
    return 1;
  }
}
