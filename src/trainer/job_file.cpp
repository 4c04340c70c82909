#include "trainer/job_file.h"

#include <cmath>

#include "base/elements.h"
#include "base/files.h"
#include "config/settings.h"
#include "kernels/rule.h"
#include "store/cache.h"
#include "trainer/section.h"

namespace covey::trainer {
namespace {

constexpr std::int64_t kMaxCount = 1'000'000'000;

DataPlan read_data(const Section& data, const std::filesystem::path& job_folder, bool needs_data) {
  data.allow({"folder", "train", "train_labels", "test", "test_labels", "target", "ignore", "header", "holdout",
              "divide_by", "standardize", "shape"});
  data.require("train");
  const auto folder = data.text("folder").empty() ? job_folder : data.path("folder", job_folder);
  const auto file = [&](std::string_view key) {
    if (!key.ends_with("labels") && store::ignite::names_cache(data.text(key)))
      return std::filesystem::path(data.text(key));
    auto path = data.path(key, folder);
    if (needs_data && data.find(key) != nullptr && !std::filesystem::is_regular_file(path))
      data.refuse(key, "there is no file ", path);
    return path;
  };
  DataPlan plan{.place = data.place(""),
                .train = {file("train"), file("train_labels")},
                .test = {file("test"), file("test_labels")},
                .targets = data.names("target"),
                .ignored = data.names("ignore"),
                .divide_by = data.number("divide_by", 1, 1e-30),
                .standardize = data.flag("standardize", false)};
  if (data.find("header") != nullptr) plan.header = data.flag("header", true);
  if (!plan.test.labels.empty()) data.require("test");
  if (!plan.test.inputs.empty() && data.find("holdout") != nullptr)
    data.refuse("holdout", "it is for jobs with no test file");
  plan.holdout = data.number("holdout", plan.test.inputs.empty() ? 0.1 : 0, 0, 0.9);
  for (const double extent : data.numbers("shape")) {
    if (extent < 1 || extent > kMaxCount || extent != std::floor(extent))
      data.refuse("shape", "it must hold whole numbers from 1");
    plan.shape.push_back(static_cast<std::int64_t>(extent));
  }
  return plan;
}

ModelPlan read_model(const Section& model) {
  model.allow({"task", "layers"});
  return {.task = model.choice<Task>("task", {"classification", "regression"}),
          .layers = read_layers(model, "layers"),
          .source = lower(cat(toml::table{{"model", *model.node().as_table()}}))};
}

Rule read_rule(const Section& optimizer) {
  Section::Keys keys = {"type", "lr", "weight_decay", "clip_norm"};
  Rule rule;
  const auto kind = optimizer.choice<int>("type", {"adamw", "adam", "sgd", "adagrad", "rmsprop"});
  if (kind <= 1) {
    rule = kind == 0 ? Rule(AdamW{}) : Rule(Adam{});
    keys.insert(keys.end(), {"beta1", "beta2", "eps", "amsgrad"});
  } else if (kind == 2) {
    rule = SGD{};
    keys.insert(keys.end(), {"momentum", "dampening", "nesterov"});
  } else if (kind == 3) {
    rule = Adagrad{};
    keys.insert(keys.end(), {"lr_decay", "initial_accumulator_value", "eps"});
  } else {
    rule = RMSprop{};
    keys.insert(keys.end(), {"alpha", "eps", "momentum", "centered"});
  }
  optimizer.allow(keys);
  for (const auto& [key, field] : kRuleNumbers) rule.*field = optimizer.number(key, rule.*field);
  for (const auto& [key, field] : kRuleFlags) rule.*field = optimizer.flag(key, false);
  try {
    validate(rule);
  } catch (const Error& error) {
    optimizer.refuse("", error.what());
  }
  return rule;
}

void read_schedule(const Section& schedule, JobFile& job) {
  job.schedule.kind = schedule.choice<Schedule::Kind>("type", {"constant", "cosine", "linear", "step"});
  switch (job.schedule.kind) {
    case Schedule::Kind::constant: schedule.allow({"type", "warmup_steps"}); break;
    case Schedule::Kind::step: schedule.allow({"type", "warmup_steps", "every_epochs", "gamma"}); break;
    default: schedule.allow({"type", "warmup_steps", "final_factor"});
  }
  job.schedule.warmup_steps = schedule.integer("warmup_steps", 0, 0, kMaxCount);
  job.schedule.final_factor = schedule.number("final_factor", 0, 0, 1);
  job.schedule.gamma = schedule.number("gamma", job.schedule.gamma, 0, 1);
  job.epochs_between_drops = schedule.integer("every_epochs", 1, 1, kMaxCount);
}

void read_training(const Section& train, JobFile& job) {
  Section::Keys keys = {"epochs",          "batch_size",         "accumulate", "seed",
                        "shuffle",         "strategy",           "combine",    "shares",
                        "sync_batch_norm", "save_every_seconds", "mesh",       "layout",
                        "compression",     "variable_batch",     "device"};
  std::ranges::copy(setting_names(), std::back_inserter(keys));
  train.allow(keys);
  job.train_place = train.place("");
  job.device = train.choice<Processor>("device", {"cpu", "cuda", "auto"});
  job.epochs = train.integer("epochs", 1, 1, kMaxCount);
  job.accumulate = train.integer("accumulate", 1, 1, kMaxCount);
  job.save_every_seconds = train.number("save_every_seconds", 600);
  job.sampling.batch_size = train.integer("batch_size", 128, 1, kMaxCount);
  job.sampling.seed = train.integer("seed", 0, 0, std::numeric_limits<std::int64_t>::max());
  job.sampling.shuffle = train.flag("shuffle", true);
  job.training.strategy = train.parsed("strategy", "hybrid", [](const std::string& name) {
    parse_preset(name);
    return lower(name);
  });
  job.training.combine = train.parsed("combine", "mean", parse_combine);
  job.training.compression = train.parsed("compression", "none", parse_compression);
  job.training.mesh = train.text("mesh");
  const Section layout = train.section("layout");
  for (const auto& [name, choice] : *layout.node().as_table())
    job.training.layout.emplace_back(name.str(), layout.text(lower(name.str())));
  job.variable_batch = train.flag("variable_batch", false);
  if (job.variable_batch && (job.accumulate == 1 || job.training.strategy != "hybrid")) {
    train.refuse(
        "variable_batch",
        "it updates split layers after each of a step's passes, so it needs strategy hybrid and accumulate above 1");
  }
  job.training.shares = train.numbers("shares");
  for (const std::string_view name : setting_names()) {
    if (const toml::node* value = train.find(name)) try {
        set_setting(job.training, name, value->is_string() ? train.text(name) : cat(toml::node_view(value)));
      } catch (const Error& error) {
        train.refuse(name, error.what());
      }
  }
  job.training.sync_batch_norm = train.flag("sync_batch_norm", is_synchronous(job.training));
}

}  // namespace

JobFile read_job(const std::filesystem::path& path, std::span<const std::string> settings, bool needs_data) {
  toml::table table = parse_toml(read_file(path, kMiB), path.string());
  for (const std::string& setting : settings) apply_setting(table, setting);
  const Section root(table, path.string(), "");
  if (root.integer("version", JobFile::kVersion, 1, kMaxCount) > JobFile::kVersion) {
    root.refuse("version", "this Covey reads job files up to version ", JobFile::kVersion);
  }
  root.allow({"version", "data", "model", "optimizer", "schedule", "train"});
  root.require("data");
  root.require("model");
  JobFile job{.model = read_model(root.section("model")), .rule = read_rule(root.section("optimizer"))};
  job.training.clip_norm = root.section("optimizer").number("clip_norm", 0);
  read_schedule(root.section("schedule"), job);
  read_training(root.section("train"), job);
  job.data = read_data(root.section("data"), path.parent_path(), needs_data);
  return job;
}

ModelPlan read_model_plan(const std::string& source, const std::string& origin) {
  const toml::table table = parse_toml(source, origin);
  return read_model(Section(table, origin, "").section("model"));
}

}  // namespace covey::trainer
