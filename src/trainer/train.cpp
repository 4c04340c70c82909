#include <cmath>
#include <nlohmann/json.hpp>

#include "base/bytes.h"
#include "base/digest.h"
#include "base/log.h"
#include "base/termination.h"
#include "config/resolve.h"
#include "covey/serve.h"
#include "group/communicator.h"
#include "group/discovery.h"
#include "group/on_rank.h"
#include "plan/shares.h"
#include "state/checkpoint.h"
#include "trainer/commands.h"
#include "trainer/evaluation.h"
#include "trainer/progress.h"
#include "trainer/record.h"

namespace covey::trainer {
namespace {

namespace fs = std::filesystem;

bool has_batch_norm(const std::vector<Layer>& layers) {
  return std::ranges::any_of(layers, [](const Layer& layer) {
    return layer.kind == Layer::Kind::batch_norm || has_batch_norm(layer.body) || has_batch_norm(layer.shortcut);
  });
}

bool is_federated(const JobFile& job) { return preset_of(job.training) == Preset::federated; }

class Run {
 public:
  Run(Group group, JobFile job, Dataset data, fs::path out, bool joins, std::string terms)
      : group_(std::move(group)),
        job_(std::move(job)),
        data_(std::move(data)),
        out_(std::move(out)),
        record_{.model = job_.model.source, .encoding = data_.encoding},
        learner_(job_.model, data_.encoding, job_.sampling.seed, job_.device),
        joins_(joins),
        terms_(std::move(terms)),
        progress_(group_.rank() == 0 && !joins),
        samples_(data_.train.size(group_)) {
    job_.training.out = out_;
    const std::int64_t samples = samples_;
    // Batch norm has no variance to divide by in a batch of one.
    job_.sampling.drop_last =
        has_batch_norm(job_.model.layers) && samples % job_.sampling.batch_size == 1 && samples > 1;
    batches_ = Sampler(0, 1, samples, job_.sampling).batches_per_epoch();
    job_.sampling.parts = data_.train.parts(group_);
    const std::int64_t steps_per_epoch = (batches_ + job_.accumulate - 1) / job_.accumulate;
    total_steps_ = job_.epochs * steps_per_epoch;
    job_.schedule.total_steps = std::max(total_steps_, job_.schedule.warmup_steps + 1);
    job_.schedule.step_size = job_.epochs_between_drops * steps_per_epoch;
    if (learner_.parameters() == 0) fail(job_.model.layers.back().place, ": the model has no weights to train");
    distribute();
  }

  int run() {
    resume();
    watch_for_sigterm();
    catch_up();
    if (epoch() >= job_.epochs) {
      progress_.say(
          cat(out_.string(), " has had its ", epoch(), " epochs; raise train.epochs, or choose another --out"));
      return 0;
    }
    progress_.say(cat(learner_.steps() > 0 ? cat("resuming after step ", learner_.steps(), ": ") : "",
                      learner_.parameters(), " weights, ", samples_, " samples, ", counted(group_.size(), "worker")));
    while (epoch() < job_.epochs) {
      Ending ending = train_epoch();
      if (!is_synchronous(job_.training) && join()) {
        std::array<std::uint8_t, 1> has_finished = {ending ==
                                                    Ending::finished};  // The checkpoint has rank 0's position.
        if (!is_federated(job_)) group_.broadcast(has_finished);
        if (has_finished[0] != 0) end_epoch();
        ending = Ending::stopped;
      }
      if (ending == Ending::left_out) return 0;
      if (ending == Ending::stopped) {
        save(RunFolder::kLatest);
        progress_.say(cat("stopped after step ", learner_.steps(), "; the same command resumes from ", out_.string()));
        if (!is_federated(job_)) group_.barrier();
        group_.close();
        std::exit(kTerminatedStatus);  // An optimizer that ends in good order says that the job is over.
      }
      if (record_.epoch_samples > 0 || ending != Ending::exhausted) end_epoch();
      if (ending == Ending::exhausted) break;
    }
    // If the chief has been lost since the last step, its successor saves here, and completes the metrics.
    if (group_.communicator()->is_elastic()) join();
    progress_.say(cat("done; the best and the latest checkpoint are in ", out_.string(), ", and `covey report ",
                      out_.string(), "` shows how it went"));
    return 0;
  }

 private:
  enum class Ending : std::uint8_t { finished, stopped, left_out, exhausted };

  void distribute() {
    has_planned_ = false;
    try {
      sampler_ = &learner_.distribute(group_, job_, samples_);
      learner_.track([this] { return terms_ + record_.progress(); },
                     [this](const std::string& saved) {
                       if (!saved.starts_with(terms_))
                         fail("this worker has another job file or other data than the job that it joins");
                       record_.set_progress(saved.substr(terms_.size()));
                     });
    } catch (const PeerError&) {
      throw;
    } catch (const Error& error) {
      fail(job_.train_place, ": ", error.what());
    }
  }

  // Goes on without the hosts that the planner found to slow the job down. False on those.
  bool leave_out_slowing_hosts() {
    if (group_.communicator()->is_elastic() || !job_.sampling.parts.empty()) return true;
    std::vector<std::uint8_t> slows(group_.size());
    for (const int rank : group_.rank() == 0 ? learner_.plan({}).slowing : std::vector<int>()) slows[rank] = 1;
    group_.broadcast(slows);
    if (!job_.training.shares.empty() || std::ranges::count(slows, 1) == 0) return true;
    if (slows[0] != 0) {
      progress_.say("rank 0 stays in the job, since it writes the results; name a faster host first");
      return true;
    }
    std::vector<int> staying;
    for (int rank = 0; rank < group_.size(); ++rank) {
      if (slows[rank] == 0) staying.push_back(rank);
    }
    progress_.say(
        cat("going on with ", staying.size(), " of the ", group_.size(), " workers; set train.shares to keep all"));
    save(RunFolder::kLatest);
    learner_.leave();
    group_.barrier();
    if (slows[group_.rank()] != 0) return false;
    group_ = group_.subgroup(staying);
    distribute();
    learner_.load(out_ / RunFolder::kLatest);
    return true;
  }

  // In an elastic job, whoever is rank 0 now keeps the run's folder and speaks.
  void catch_up() {
    if (learner_.catch_up()) follow_rank();
  }

  bool join() {
    const bool stops = learner_.join();
    if (group_.communicator()->is_elastic()) follow_rank();
    return stops;
  }

  void follow_rank() {
    progress_.set_speaks(group_.rank() == 0);
    if (group_.rank() != 0) folder_.reset();
    if (group_.rank() != 0 || folder_) return;
    folder_ = std::make_unique<RunFolder>(out_);
    folder_->keep_metrics_up_to(epoch(), metrics_);
  }

  [[nodiscard]] std::int64_t epoch() const { return sampler_->position().epoch; }

  void resume() {
    const fs::path latest = out_ / RunFolder::kLatest;
    on_rank(group_, 0, [&] {
      if (!joins_) folder_ = std::make_unique<RunFolder>(out_);
      return record_.to_json();  // A record that cannot be saved is refused now, not after an epoch.
    });
    if (has_checkpoint(latest, group_)) {
      const Record saved = Record::from_json(read_extra(latest, group_), latest.string());
      if (saved.model != record_.model)
        fail(out_.string(), " holds a run of another model; choose another --out, or remove it");
      if (Record{.encoding = saved.encoding.without_spellings()}.to_json() !=
          Record{.encoding = record_.encoding.without_spellings()}.to_json()) {
        fail(out_.string(), " holds a run with other columns, classes or scaling; choose another --out, or remove it");
      }
      learner_.load(latest);
      record_ = saved;
    } else if (job_.training.dp_clip) {
      save(RunFolder::kLatest);  // So that even the first rounds are on record after a crash.
    }
    if (folder_) folder_->keep_metrics_up_to(epoch(), metrics_);
  }

  Ending train_epoch() {
    const std::int64_t batch = job_.sampling.batch_size;
    const std::int64_t end = std::min(sampler_->samples(), batches_ * batch);
    for (std::int64_t left = 0; (left = end - sampler_->position().offset) > 0;) {
      const std::int64_t in_step = std::min(left, job_.accumulate * batch);
      double loss = 0;
      double rows = 0;
      for (std::int64_t taken = 0; taken < in_step;) {
        const Share share = learner_.next_share().value_or(Share{.total = in_step});
        const std::uint64_t seed =
            mix(mix(mix(job_.sampling.seed, epoch()), sampler_->position().offset), group_.rank());
        const double mean = learner_.backward(data_.train, share.indices,
                                              static_cast<double>(share.total) / static_cast<double>(in_step), seed);
        if (job_.variable_batch) learner_.step_split_layers();
        const auto counted = static_cast<double>(learner_.is_pipelined() ? share.total : std::ssize(share.indices));
        loss += counted * mean;
        rows += counted;
        taken += share.total;
      }
      learner_.log("fraction_done", static_cast<double>(learner_.steps() + 1) / static_cast<double>(total_steps_));
      const StepResult result = learner_.step(rows > 0 ? loss / rows : 0);
      if (!result.committed) {
        catch_up();
        continue;
      }
      count(result);
      if (result.stop) return Ending::stopped;
      if (result.exhausted) return Ending::exhausted;
      // Later plans answer passing changes, for which no host should be dropped for good.
      if (result.planned && !std::exchange(has_planned_, true) && !leave_out_slowing_hosts()) return Ending::left_out;
      if (seconds_since(saved_) > job_.save_every_seconds) save(RunFolder::kLatest);
      // A pipeline that loses a stage at the end of an epoch goes back into it.
      if (sampler_->position().offset >= end) catch_up();
    }
    learner_.next_share();
    return Ending::finished;
  }

  void count(const StepResult& result) {
    constexpr int kMaxSkippedInARow = 100;
    const bool finite = result.applied || result.late;
    skipped_in_a_row_ = finite ? 0 : skipped_in_a_row_ + 1;
    if (skipped_in_a_row_ == kMaxSkippedInARow) diverged();
    if (!finite) return;
    record_.epoch_loss += result.loss * result.samples;
    record_.epoch_samples += result.samples;
    progress_.step(cat(epoch() + 1, "/", job_.epochs), learner_.steps(), total_steps_,
                   record_.epoch_loss / record_.epoch_samples, result.samples, [&] { return learner_.pace(); });
  }

  [[noreturn]] void diverged() const {
    fail("training has diverged by step ", learner_.steps(),
         ": the gradients are no longer finite; lower optimizer.lr, or set data.standardize");
  }

  void end_epoch() {
    // Federated clients may have gone, so the chief reports on its own data alone.
    if (is_federated(job_) && group_.rank() > 0) return;
    const Group judges = is_federated(job_) ? group_.subgroup({0}) : group_;
    std::array sums = {std::exchange(record_.epoch_loss, 0), std::exchange(record_.epoch_samples, 0)};
    if (!is_synchronous(job_.training)) judges.all_reduce(sums);
    if (sums[1] == 0) diverged();
    const double loss = sums[0] / sums[1];
    nlohmann::ordered_json line = {
        {"epoch", epoch()}, {"step", learner_.steps()}, {"lr", learner_.learning_rate()}, {"train_loss", loss}};
    std::string words = cat("epoch ", epoch(), "/", job_.epochs, "  loss ", fixed(loss, 4));
    double score = -loss;
    if (data_.test.size(judges) > 0) {
      Evaluation test = evaluate(judges, learner_, data_, job_);
      // A worker was lost with its part of the sums. Without a score, the best checkpoint might not be saved.
      if (test.samples == 0 && group_.communicator()->is_elastic()) test = evaluate(init({}), learner_, data_, job_);
      words += describe(test, job_.model.task, line);
      score = score_of(test, job_.model.task);
    }
    if (const double epsilon = learner_.epsilon(); !std::isnan(epsilon)) {
      line["epsilon"] = epsilon;
      words += cat("  epsilon ", fixed(epsilon, 3));
    }
    line.update({{"workers", group_.size()}, {"seconds", record_.seconds + seconds_since(saved_)}});
    for (const char* name : {"train_loss", "test_loss", "test_accuracy", "test_rmse", "epsilon"}) {
      if (line.contains(name)) learner_.log(name, line[name]);
    }
    metrics_[epoch()] = line.dump();
    if (folder_) folder_->append_metrics(line);
    progress_.say(cat(words, "  ", fixed(line["seconds"], 1), " s"));
    if (!std::isnan(score) && (!record_.best_score || score > *record_.best_score)) {
      record_.best_score = score;
      save(RunFolder::kBest);
    }
    save(RunFolder::kLatest);
  }

  // Rank 0 saves alone, so its clock decides when. In an elastic job the others keep the request, in case it is lost.
  void save(const char* name) {
    record_.seconds += seconds_since(saved_);
    saved_ = Clock::now();
    if (folder_ || group_.communicator()->is_elastic()) learner_.save(out_ / name, record_.to_json());
  }

  Group group_;
  JobFile job_;
  Dataset data_;
  fs::path out_;
  Record record_;
  Learner learner_;
  bool joins_;
  std::string terms_;  // Of the job file and the data, which all workers must have alike.
  Progress progress_;
  std::int64_t samples_;
  std::map<std::int64_t, std::string> metrics_;  // By epoch, in case this worker becomes the chief.
  std::unique_ptr<RunFolder> folder_;
  const Sampler* sampler_ = nullptr;
  std::int64_t batches_ = 0;
  std::int64_t total_steps_ = 0;
  int skipped_in_a_row_ = 0;
  bool has_planned_ = false;
  Clock::time_point saved_ = Clock::now();
};

}  // namespace

int train(const fs::path& job_file, const fs::path& out, std::span<const std::string> settings) {
  const GroupOptions options = discover();
  if (options.role == Role::server && may_use_servers_apart(read_job(job_file, settings).training)) {
    serve(options);
    return 0;
  }
  if (options.role == Role::server) {
    log("this task is a server, and the strategy has no use for one");
    return 0;
  }
  JobFile job = read_job(job_file, settings);
  if (options.role == Role::evaluator) {
    follow_run(std::move(job), out, options);
    return 0;
  }
  try {
    normalise_shares(job.training.shares, options.size);
  } catch (const Error& error) {
    fail(job.train_place, ".shares: ", error.what());
  }
  try {
    resolve(job.training, {.workers = options.joins ? kMaxRanks : options.size});
  } catch (const Error& error) {
    fail(job.train_place, ": ", error.what());
  }
  const Group group = init(options);
  Dataset data = load_dataset(job, group);
  if (is_federated(job) && !data.train.samples->is_partitioned) {
    job.sampling.own_data = !is_alike_on_all(group, cat(data.checksum));
    job.training.agreement =
        cat(job.training.agreement.value_or(""), " (columns, classes and data.standardize's scaling of checksum ",
            checksum(Record{.encoding = data.encoding}.to_json()), ")");
  }
  std::string own = cat(job.sampling.own_data ? 0 : data.checksum, " ", job.epochs, " ", job.accumulate, " ",
                        job.sampling.batch_size, " ", job.sampling.seed, " ", job.sampling.shuffle, " ",
                        job.data.holdout, " ", job.data.divide_by, " ", job.model.source);
  if (on_rank(group, 0, [&] { return own; }) != own) {
    fail("rank ", group.rank(), " has another job file or other data than rank 0; --sync copies them to every host");
  }
  return Run(group, std::move(job), std::move(data), out, options.joins, cat(checksum(own), " ")).run();
}

}  // namespace covey::trainer
