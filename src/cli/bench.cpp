#include <CLI/CLI.hpp>
#include <iomanip>
#include <iostream>

#include "base/elements.h"
#include "base/text.h"
#include "base/time.h"
#include "cli/verbs.h"
#include "cluster/process.h"
#include "covey/group.h"

namespace covey::cli {
namespace {

struct Arguments {
  cluster::Launch launch;
  std::vector<std::size_t> sizes = {4 * kKiB, kMiB, 64 * kMiB};
  bool json = false;
};

// Returns the median, over calls, of the slowest rank's time. Each call gets freshly written values, as in real use.
double time_all_reduce(const Group& group, std::size_t bytes) {
  constexpr std::size_t kWarmUp = 2;
  const std::size_t calls = kWarmUp + std::clamp<std::size_t>(256 * kMiB / bytes, 5, 2000);
  std::vector<float> values(ceil_div(bytes, sizeof(float)));
  std::vector<double> seconds(calls);
  for (double& time : seconds) {
    std::ranges::fill(values, static_cast<float>(group.rank() + 1));
    group.barrier();
    const auto start = Clock::now();
    group.all_reduce(values);
    time = seconds_since(start);
  }
  const int sum = group.size() * (group.size() + 1) / 2;
  if (std::ranges::count(values, static_cast<float>(sum)) != std::ssize(values)) fail("all_reduce gave a wrong sum");
  group.all_reduce(seconds, Op::max);
  std::sort(seconds.begin() + kWarmUp, seconds.end());
  return seconds[(kWarmUp + calls) / 2];
}

int run_as_rank(const Arguments& arguments) {
  const Group group = init();
  if (group.size() == 1) fail("there is nothing to time with one worker; give -n or --hosts");
  if (group.rank() == 0 && !arguments.json) std::cout << "       bytes  microseconds        MB/s\n";
  for (const std::size_t bytes : arguments.sizes) {
    const double microseconds = 1e6 * time_all_reduce(group, bytes);
    if (group.rank() != 0) continue;
    std::cout << std::fixed << std::setprecision(2);
    if (arguments.json) {
      std::cout << R"({"ranks": )" << group.size() << R"(, "bytes": )" << bytes << R"(, "us": )" << microseconds
                << "}\n";
    } else {
      std::cout << std::setw(12) << bytes << std::setw(14) << microseconds << std::setw(12)
                << static_cast<double>(bytes) / microseconds << "\n";
    }
    std::cout.flush();
  }
  return 0;
}

}  // namespace

Action define_bench(CLI::App& verb) {
  auto arguments = std::make_shared<Arguments>();
  CLI::App& all_reduce = *verb.require_subcommand(1)->add_subcommand("allreduce", "Time an in-place float32 sum");
  all_reduce.add_option("--sizes", arguments->sizes, "Buffer sizes, such as 4KiB,1MiB")
      ->delimiter(',')
      ->transform(CLI::AsSizeValue(false))
      ->check(CLI::Range(sizeof(float), 16384 * kMiB));
  all_reduce.add_flag("--json", arguments->json, "One JSON object for each size");
  add_launch_options(all_reduce, arguments->launch);
  return [arguments] {
    cluster::Launch job = arguments->launch;
    if (job.workers == 0 && job.hosts.empty()) return run_as_rank(*arguments);
    job.command = {cluster::own_executable(), "bench", "allreduce", "--sizes", join(arguments->sizes, ",")};
    if (arguments->json) job.command.emplace_back("--json");
    return launch_or_become(job);
  };
}

}  // namespace covey::cli
