#include "config/settings.h"

#include <array>
#include <cmath>
#include <variant>

#include "base/text.h"
#include "server/spec.h"

namespace covey {
namespace {

constexpr std::array<std::string_view, 11> kPresetNames = {
    "auto",    "allreduce",           "hybrid",    "reduction-server", "parameter-server", "downpour",
    "hogwild", "distributed-hogwild", "local-sgd", "federated",        "pipeline"};

template <class T>
using Field = std::optional<T> TrainingOptions::*;

struct Setting {
  std::string_view name;
  std::variant<Field<std::int64_t>, Field<double>, Field<std::string>> field;
  std::vector<Preset> presets;
  double low = 0;
  double high = 1e9;
};

const std::vector<Setting>& settings() {
  using enum Preset;
  using Options = TrainingOptions;
  constexpr double kTiny = 1e-30;
  static const std::vector<Setting> kSettings = {
      {"servers", &Options::servers, {reduction_server, parameter_server, downpour, distributed_hogwild, local_sgd}},
      {"group_size", &Options::group_size, {parameter_server, downpour, distributed_hogwild, local_sgd}, 1},
      {"staleness", &Options::staleness, {parameter_server}},
      {"backup_workers", &Options::backup_workers, {parameter_server}},
      {"n_fetch", &Options::n_fetch, {downpour}, 1},
      {"n_push", &Options::n_push, {downpour}, 1},
      {"warm_start", &Options::warm_start, {downpour}},
      {"server_lr", &Options::server_lr, {downpour}, kTiny},
      {"exchange_every", &Options::exchange_every, {distributed_hogwild}},
      {"local_steps", &Options::local_steps, {local_sgd, federated}, 1},
      {"fragments", &Options::fragments, {local_sgd}, 1, 1024},
      {"overlap_steps", &Options::overlap_steps, {local_sgd}},
      {"outer_lr", &Options::outer_lr, {local_sgd, federated}, kTiny},
      {"outer_momentum", &Options::outer_momentum, {local_sgd, federated}, 0, 0.999},
      {"client_fraction", &Options::client_fraction, {federated}, 1e-6, 1},
      {"round_seconds", &Options::round_seconds, {federated}},
      {"listen", &Options::listen, {federated}, 1, 65535},
      {"clients", &Options::clients, {federated}, 1, server::Spec::kMaxSeats},
      {"chief", &Options::chief, {federated}},
      {"agreement", &Options::agreement, {federated}},
      {"dp_clip", &Options::dp_clip, {federated}, kTiny},
      {"dp_noise", &Options::dp_noise, {federated}, 1e-3, 1e3},
      {"dp_delta", &Options::dp_delta, {federated}, kTiny, 0.5},
      {"dp_epsilon", &Options::dp_epsilon, {federated}, kTiny},
      {"compression_rank", &Options::compression_rank, {automatic, allreduce, hybrid}, 1, 256}};
  return kSettings;
}

template <class T>
void parse_into(std::optional<T>& value, std::string_view name, std::string_view text) {
  if constexpr (std::is_same_v<T, std::string>) {
    value = text;
  } else if (name == "staleness" && std::ranges::count(std::array{"unbounded", "inf", "none"}, lower(text)) > 0) {
    value = static_cast<T>(kUnbounded);
  } else if (value = parse_number<T>(text); !value) {
    fail(name, " is '", text, "'; it must be a ", std::is_integral_v<T> ? "whole number" : "number",
         name == "staleness" ? ", or unbounded" : "");
  }
}

template <class T>
void check_setting(const Setting& setting, const std::optional<T>& value, Preset preset) {
  if (!value) return;
  if (std::ranges::count(setting.presets, preset) == 0) {
    std::vector<std::string_view> names;
    names.reserve(setting.presets.size());
    for (const Preset other : setting.presets) names.push_back(name_of(other));
    fail(setting.name, " is a setting of ", join(names), ", and the strategy is ", name_of(preset));
  }
  if constexpr (!std::is_same_v<T, std::string>) {
    const auto number = static_cast<double>(*value);
    if (setting.name == "staleness" && number == static_cast<double>(kUnbounded)) return;
    if (!(number >= setting.low && number <= setting.high))
      fail(setting.name, " is ", *value, "; it must be from ", setting.low, " to ", setting.high);
  }
}

void check_groups(const TrainingOptions& options, int workers) {
  if (options.servers) parse_choice<int>("servers", *options.servers, std::array{"beside", "apart"});
  const std::int64_t size = options.group_size.value_or(1);
  if (workers % size != 0) fail("group_size is ", size, "; it must divide the ", workers, " workers");
  if (options.backup_workers > 0 && options.staleness > 0)
    fail("backup_workers is for synchronous steps; leave staleness out");
  if (options.backup_workers >= workers / size)
    fail("backup_workers is ", options.backup_workers.value_or(0), "; it must be less than the ", workers / size,
         size > 1 ? " groups" : " workers");
}

void check_federation(const TrainingOptions& options, int workers) {
  if ((options.listen || options.chief) && workers > 1)
    fail("listen and chief are for processes that run by themselves; in a job of ", workers,
         " ranks, rank 0 is the chief");
  if (options.listen && options.chief) fail("set listen on the chief and chief on its clients, not both on one");
  if (options.listen && !options.clients) fail("listen needs clients: how many to wait for, the chief included");
  if (options.clients && !options.listen && !options.chief)
    fail("clients goes with listen; a job's ranks are all clients");
  if ((options.dp_clip || options.dp_noise || options.dp_delta || options.dp_epsilon) &&
      !(options.dp_clip && options.dp_noise))
    fail("differential privacy needs both dp_clip and dp_noise");
}

}  // namespace

Preset parse_preset(std::string_view name) { return parse_choice<Preset>("strategy", name, kPresetNames); }

std::string_view name_of(Preset preset) { return kPresetNames.at(static_cast<std::size_t>(preset)); }

Combine parse_combine(std::string_view name) {
  return parse_choice<Combine>("combine", name, std::array{"mean", "sum", "min", "max", "best"});
}

bool has_plan(const TrainingOptions& options) {
  const Preset preset = preset_of(options);
  return preset == Preset::automatic || preset == Preset::allreduce || preset == Preset::hybrid ||
         preset == Preset::pipeline;
}

bool is_synchronous(const TrainingOptions& options) {
  const Preset preset = preset_of(options);
  return has_plan(options) || preset == Preset::reduction_server ||
         (preset == Preset::parameter_server && !(options.staleness > 0) && !(options.backup_workers > 0));
}

bool may_use_servers_apart(const TrainingOptions& options) {
  const Preset preset = preset_of(options);
  if (options.servers) return lower(*options.servers) == "apart";
  return preset == Preset::reduction_server || preset == Preset::parameter_server || preset == Preset::downpour;
}

std::vector<std::string_view> setting_names() {
  std::vector<std::string_view> names(settings().size());
  std::ranges::transform(settings(), names.begin(), &Setting::name);
  return names;
}

void set_setting(TrainingOptions& options, std::string_view name, std::string_view text) {
  const Setting& setting = settings()[parse_choice<std::size_t>("setting", name, setting_names())];
  std::visit([&](auto field) { parse_into(options.*field, setting.name, text); }, setting.field);
}

std::string describe_settings(const TrainingOptions& options) {
  std::string lines;
  for (const Setting& setting : settings()) {
    std::visit(
        [&](auto field) {
          if (const auto& value = options.*field) lines += cat("\n", setting.name, " ", *value);
        },
        setting.field);
  }
  for (const auto& [pattern, rule] : options.buffers) lines += cat("\nthe buffers ", pattern, " = ", rule);
  return lines;
}

void check_settings(const TrainingOptions& options, int workers) {
  const Preset preset = preset_of(options);
  for (const Setting& setting : settings())
    std::visit([&](auto field) { check_setting(setting, options.*field, preset); }, setting.field);
  check_groups(options, workers);
  check_federation(options, workers);
}

}  // namespace covey
