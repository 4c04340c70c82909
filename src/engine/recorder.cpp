#include "engine/recorder.h"

#include "base/bytes.h"
#include "base/log.h"
#include "group/discovery.h"
#include "net/memory_pools.h"
#include "record/curves.h"
#include "strategy/wrapper.h"

namespace covey {
namespace {

namespace fs = std::filesystem;
using net::Meter;

constexpr std::uint64_t kRegion = mix(0, 0x7265636f7264);
constexpr std::size_t kMaxSpans = 200'000;
constexpr std::size_t kSpansInANote = 2000;

// Every worker times its own steps and sends rank 0 a note twice a second. Notes go the way of the heartbeats, so
// nobody waits for one, whatever the strategy.
class Recorder final : public Wrapper, private RunRecord {
 public:
  Recorder(Group group, TrainingOptions options, std::int64_t earlier_steps,
           const std::function<std::unique_ptr<Strategy>()>& make)
      : group_(std::move(group)), options_(std::move(options)), earlier_steps_(earlier_steps) {
    const auto& job = group_.communicator()->job;
    if (!job || !job->joins) attach();
    try {
      inner_ = make();
    } catch (...) {
      detach();
      throw;
    }
    if (engine_) engine_->meter.take_reading();
    if (engine_) engine_->take_traffic();
    began_ = Clock::now();
    curves_.restart_clock();
  }
  ~Recorder() override { detach(); }

  Parts parts() override {
    Parts own = inner_->parts();
    own.record = this;
    return own;
  }

  void set_samples(double samples) override {
    curves_.count_samples();
    inner_->set_samples(samples);
  }

  std::vector<PassReport> weigh_pass(const PassReport& own) override {
    curves_.count_samples();
    return inner_->weigh_pass(own);
  }

  void set_batch(double rows, double total, Sampler* sampler) override {
    if (total > 0) curves_.count_samples();
    inner_->set_batch(rows, total, sampler);
  }

  StepResult step() override {
    return watch([&] { return std::optional(inner_->step()); }).value_or(StepResult{});
  }

  std::optional<StepResult> stand_in() override {
    return watch([&] { return inner_->stand_in(); });
  }

  void save(const fs::path& folder, TrainingState state) override {
    send_note();
    inner_->save(folder, std::move(state));
  }

  void add_value(std::string_view name, double value) override {
    if (!curves_.hold(name, value) && start()) journal_->add_scalar(step_number(), name, value);
  }

  [[nodiscard]] Pace pace() const override { return journal_ ? journal_->pace() : Pace{}; }

 private:
  [[nodiscard]] Strategy& inner() const override { return *inner_; }

  [[nodiscard]] std::int64_t step_number() const { return earlier_steps_ + steps(); }

  // Attaches to the progress engine of the current generation.
  void attach() {
    engine_ = group_.communicator()->shared_engine();
    engine_->meter.set_mode(options_.trace ? Meter::Mode::trace : Meter::Mode::totals);
    if (engine_->rank() > 0) {
      journal_.reset();
      has_started_ = false;
      return;
    }
    const auto& job = group_.communicator()->job;
    const bool outlives_peers = (job && job->is_elastic()) || preset_of(options_) == Preset::federated;
    if (!journal_) journal_ = std::make_shared<record::Journal>(options_.out, options_.trace, outlives_peers);
    engine_->read_notes(journal_);
    // Rank 0 stays in the job until all have let go of this, which they do after their last note.
    engine_->regions().expose(kRegion, net::Memory::make_private(0), group_.communicator()->members());
  }

  void detach() {
    if (!engine_ || engine_->is_forked_copy()) return;
    send_note();
    engine_->regions().release(kRegion);
    engine_->meter.set_mode(Meter::Mode::off);
  }

  [[nodiscard]] std::vector<std::string> workers() const {
    std::vector<std::string> names(group_.size());
    for (int rank = 0; rank < group_.size(); ++rank) names[rank] = group_.communicator()->name(rank);
    return names;
  }

  // The journal starts only when there is something to write, so that a loaded checkpoint's steps count. Returns true
  // on rank 0 alone.
  bool start(std::int64_t new_steps = 0) {
    if (!journal_ || std::exchange(has_started_, true)) return static_cast<bool>(journal_);
    journal_->start(step_number() - new_steps, lower(options_.strategy), workers());
    add_plan();
    return true;
  }

  void add_plan() {
    if (journal_ && has_plan(options_)) journal_->add_plan(layout().plan({}));
  }

  template <class Step>
  std::optional<StepResult> watch(Step step) {
    const auto called = Clock::now();
    std::optional<StepResult> result;
    try {
      result = step();
    } catch (const Error& error) {
      send_note();
      if (start()) journal_->settle(error.what(), false);
      throw;
    }
    if (result && !result->committed) return result;
    if (result && engine_ != group_.communicator()->shared_engine()) return follow_change(), result;
    if (!engine_) return result;
    if (result) start(1);
    measure(called, result.has_value());
    if (result && result->planned) add_plan();
    if (journal_) curves_.extend(*journal_, step_number(), result);
    if (!result || next_note_.passed() || note_.spans.size() > kSpansInANote) send_note();
    return result;
  }

  // The first step of a new generation has just counted. All the time since the last such step was lost.
  void follow_change() {
    const std::string reason = engine_ ? engine_->failure() : "";
    const double lost = engine_ ? seconds_since(began_) : 0;
    if (engine_) engine_->meter.set_mode(Meter::Mode::off);
    attach();
    note_.effort.add({.steps = 1, .waiting = lost});
    curves_.restart_clock();
    if (start(1) && !reason.empty()) journal_->add_change(step_number(), workers(), reason, lost);
    began_ = Clock::now();
  }

  void measure(Clock::time_point called, bool stepped) {
    const auto now = Clock::now();
    Meter::Reading reading = engine_->meter.take_reading();
    const auto [in_calls, for_servers, at_gate] = reading.seconds;
    const double seconds = Seconds(now - began_).count();
    const double blocked = std::min(seconds, in_calls + for_servers + at_gate);
    // Workers that do not step together make calls only to meet.
    const bool moves_gradients = stepped && (is_synchronous(options_) || options_.group_size > 1);
    const double waiting = std::min(blocked, at_gate + (moves_gradients ? std::min(in_calls, reading.lead) : in_calls));
    note_.effort.add({stepped ? 1.0 : 0, seconds - blocked, blocked - waiting, waiting});
    if (options_.trace) {
      const auto backward = std::clamp(gradients().take_first_time().value_or(called), began_, called);
      if (stepped) add_span("forward", began_, backward, false);
      if (stepped) add_span("backward", backward, called, false);
      add_span(stepped ? "step" : "join", called, now, false);
      for (Meter::Wait& wait : reading.waits) add_span(std::move(wait.name), wait.began, wait.ended, true);
    }
    began_ = now;
  }

  void add_span(std::string name, Clock::time_point began, Clock::time_point ended, bool is_wait) {
    if (++spans_ == kMaxSpans && journal_) log("the trace is full after step ", step_number());
    if (spans_ >= kMaxSpans) return;
    note_.spans.push_back(
        {std::move(name), record::seconds_on_clock(began), record::seconds_on_clock(ended), step_number(), is_wait});
  }

  void send_note() {
    constexpr double kLongestPause = 0.5;
    if (!engine_ || note_.effort.seconds() == 0) return;
    record::Note note = std::exchange(note_, {});
    note.worker = engine_->name(engine_->rank());
    note.host = net::host_name();
    note.peak_memory = net::Residence::now().peak;
    note.traffic = engine_->take_traffic();
    note.sent_at = record::seconds_on_clock(Clock::now());
    engine_->send_note(note.encode());
    next_note_ = Deadline(pause_ = std::min(2 * pause_, kLongestPause));
  }

  std::unique_ptr<Strategy> inner_;
  Group group_;
  TrainingOptions options_;
  std::int64_t earlier_steps_;
  std::shared_ptr<net::ProgressEngine> engine_;  // Null until a worker that joins has taken a step.
  std::shared_ptr<record::Journal> journal_;
  bool has_started_ = false;
  record::Note note_;
  double pause_ = 0.05;
  Deadline next_note_{0};
  std::size_t spans_ = 0;
  Clock::time_point began_;  // When this step began.
  record::Curves curves_;
};

}  // namespace

std::unique_ptr<Strategy> recorded(const Group& group, const ModelDescription& model, const TrainingOptions& options,
                                   const std::function<std::unique_ptr<Strategy>()>& make) {
  const Communicator& communicator = *group.communicator();
  TrainingOptions own = options;
  own.trace = own.trace || is_on(get_variable, "COVEY_TRACE");
  if (own.out.empty()) own.out = get_variable("COVEY_OUT").value_or("");
  if (own.out.empty() && !own.trace) own.out = get_variable("COVEY_RECORD").value_or("");  // An agent sets it.
  const bool is_taken = communicator.engine().meter.mode() != Meter::Mode::off;
  if ((own.out.empty() && !own.trace) || is_taken || communicator.job_rank(0) != 0) return make();
  if (own.out.empty()) {
    own.out = "runs/trace";
    if (group.rank() == 0) log("the trace goes to ", own.out, "; --out chooses another folder");
  }
  own.out = fs::absolute(own.out);
  std::error_code error;
  if (group.rank() == 0) fs::create_directories(own.out, error);
  if (error) fail("cannot create ", own.out, ": ", error.message());
  return std::make_unique<Recorder>(group, std::move(own), model.earlier_steps, make);
}

}  // namespace covey
