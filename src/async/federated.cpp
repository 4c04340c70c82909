#include <cmath>
#include <cstring>
#include <set>

#include "async/asynchronous.h"
#include "async/deltas.h"
#include "base/bytes.h"
#include "base/log.h"
#include "group/discovery.h"
#include "state/checkpoint_mirror.h"
#include "state/folder_lock.h"
#include "state/same_weights.h"

namespace covey {
namespace {

using server::Signal;
using server::Verdict;

// Federated averaging. The chief hosts the only server and is a client too. A client that is sampled takes
// `local_steps` from the chief's weights, hands in its change, and waits to be sampled again. After the start it talks
// to the chief alone, so any other may go. That server has the dormant parameters too, for clients that lack them.
class Federated final : public Asynchronous {
 public:
  Federated(const Group& group, const ModelDescription& model, const Configuration& options)
      : Asynchronous(group, model, options, {.stores_dormant = true}),
        local_steps_(options.local_steps.value_or(32)),
        privacy_{options.dp_clip.value_or(0), options.dp_noise.value_or(0), options.dp_delta.value_or(1e-5),
                 options.dp_epsilon.value_or(0)},
        is_chief_(group.rank() == 0 && !options.chief) {
    // Noise could make a variance negative, so with privacy buffers stay with their clients.
    for (std::size_t index = 0; index < buffers_.size() && !is_private(); ++index) {
      if (is_float(model.buffers[index].dtype)) shared_buffers_.push_back(index);
    }
    const server::Spec spec = make_spec(model);
    use(std::make_unique<server::Remote>(group, spec, std::array{find_chief(spec)},
                                         options.chief ? server::kAnySeat : group.rank()));
    for (std::size_t index = 0; index < arena_.size(); ++index) is_dormant_.push_back(arena_.is_frozen(index));
    dormant_mirror_ = std::make_unique<server::Mirror>(arena_.data(Arena::weights), chunks());
    staged_ = net::Memory::make_private(chunks().bytes - arena_.bytes());
    take_weights_of_rank_zero(group, arena_);
    if (is_chief_) remote_->set_rules(Federated::server_rules());
    Federated::adopt_weights();
  }

  void save(const std::filesystem::path& folder, TrainingState state) override {
    if (accountant_) keep_record_in(folder);  // No checkpoint may exist without the privacy record.
    Asynchronous::save(folder, std::move(state));
  }

  std::string load(const std::filesystem::path& folder, TrainingState state) override {
    if (accountant_) {
      accountant_->resume_from(folder);
      accountant_->resume_from(checkpoint_mirror::locate(folder));  // The job may have moved to another host.
    }
    std::string extra = Asynchronous::load(folder, std::move(state));
    if (accountant_) keep_record_in(folder);
    return extra;
  }

 private:
  [[nodiscard]] bool is_private() const { return privacy_.clip > 0; }

  // Two jobs that wrote one record would each erase what the other has spent.
  void keep_record_in(const std::filesystem::path& folder) {
    if (!FolderLock(folder, "use a copy of the folder").is_superseded()) accountant_->keep_record_in(folder);
  }

  [[nodiscard]] server::Spec make_spec(const ModelDescription& model) const {
    server::Spec spec{.seats = static_cast<int>(options_.clients.value_or(groups_.group.size())),
                      .waiting = {.kind = server::Waiting::Kind::sampled,
                                  .fraction = options_.client_fraction.value_or(1),
                                  .round_seconds = options_.round_seconds.value_or(0)},
                      .privacy = privacy_,
                      .tensors = extents_of(arena_, model)};
    spec.terms = cat("client_fraction ", spec.waiting.fraction, "\ndp_clip ", privacy_.clip, "\ndp_noise ",
                     privacy_.noise, "\ndp_delta ", privacy_.delta, "\ndp_epsilon ", privacy_.budget);
    for (const Tensor& tensor : model.parameters)
      spec.terms += cat("\n", tensor.name, " as ", tensor.type(), " ", join(tensor.strides));
    for (const std::size_t index : shared_buffers_) {
      const Tensor& tensor = model.buffers[index];
      spec.tensors.push_back({tensor.dtype, tensor.bytes()});
      spec.terms += cat("\n", tensor.name, " as ", tensor.type());
    }
    if (options_.agreement) spec.terms += "\n" + *options_.agreement;
    return spec;
  }

  server::Endpoint find_chief(const server::Spec& spec) {
    const Group& group = groups_.group;
    const net::ProgressEngine::Settings& job = group.communicator()->engine().settings();
    if (options_.chief) {
      GroupOptions parsed;
      set_endpoint(*options_.chief, "chief", parsed);
      return {parsed.address, parsed.port, job.shared_memory, cat("the chief (", *options_.chief, ")")};
    }
    std::array port = {0};
    if (is_chief_) {
      if (is_private()) accountant_ = std::make_shared<server::Accountant>(spec.waiting.fraction, privacy_);
      port[0] = server::Presence::of(group).host(std::make_shared<server::Table>(spec, 0, job.timeout, accountant_),
                                                 static_cast<int>(options_.listen.value_or(0)));
    }
    if (options_.listen) {
      log("the chief waits on port ", port[0], " for ", spec.seats - 1, " more clients",
          job.key.empty() ? "; with no COVEY_KEY, only those of this host can reach it" : "");
    }
    group.broadcast(port);
    return server::Presence::endpoint_in(group, 0, port[0], "the chief");
  }

  [[nodiscard]] std::vector<Rule> local_rules() const override {
    return exhausted_ ? std::vector<Rule>(rules_.size()) : rules_;
  }

  [[nodiscard]] std::vector<Rule> server_rules() const override {
    auto rules = outer_rules(arena_.size(), options_.outer_lr.value_or(1), options_.outer_momentum.value_or(0));
    rules.resize(rules.size() + shared_buffers_.size(), outer_rules(1)[0]);
    const bool gives_rules =
        std::ranges::any_of(rules_, [](const Rule& rule) { return rule.kind != Rule::Kind::none; });
    for (std::size_t index = 0; is_private() && gives_rules && index < arena_.size(); ++index) {
      if (!is_trained(index)) rules[index] = {};  // It gets no noise.
    }
    return rules;
  }

  [[nodiscard]] std::byte* own_values(const server::Chunk& chunk) const {
    return chunk.offset < arena_.bytes() ? arena_.data(Arena::weights) + chunk.offset
                                         : staged_->data() + chunk.offset - arena_.bytes();
  }

  // Buffers lie wherever the framework has them, so they travel from a copy that is laid out as the arena.
  template <class Copy>
  void for_shared_buffers(Copy copy) const {
    std::byte* staged = staged_->data();
    for (const std::size_t index : retired_ ? std::vector<std::size_t>() : shared_buffers_) {
      const Tensor& buffer = buffers_.tensors()[index];
      copy(buffer.span(), staged);
      staged += round_up(buffer.bytes(), kCacheLine);
    }
  }

  void stage_buffers() const {
    for_shared_buffers([](std::span<std::byte> buffer, std::byte* staged) { std::ranges::copy(buffer, staged); });
  }

  [[nodiscard]] std::vector<server::Chunk> awake_chunks() const {
    std::vector<server::Chunk> awake = chunks().all;
    std::erase_if(awake, [&](const server::Chunk& chunk) { return is_dormant(chunk.tensor); });
    return awake;
  }

  void take_all() {
    for (const server::Chunk& chunk : awake_chunks())
      std::copy_n(mirror_->data + chunk.offset, chunk.bytes, own_values(chunk));
    for_shared_buffers([](std::span<std::byte> buffer, const std::byte* staged) {
      std::copy_n(staged, buffer.size(), buffer.data());
    });
  }

  // Returns true if the chief's weights have changed since this client last fetched them.
  bool fetch() {
    const auto fingerprint = [&] {
      std::uint64_t print = 0;
      for (const server::Chunk& chunk : awake_chunks())
        print = mix(print, Fingerprints::of({mirror_->data + chunk.offset, chunk.bytes}));
      return print;
    };
    const std::uint64_t before = fingerprint();
    remote_->fetch_all(*mirror_, [&](std::size_t tensor) { return !is_dormant(tensor); });
    return fetch_dormant() || fingerprint() != before;
  }

  // These land in the arena itself.
  bool fetch_dormant() {
    const std::vector<std::int64_t> before = dormant_mirror_->versions;
    for (std::size_t chunk = 0; chunk < chunks().size(); ++chunk) {
      if (!chunk_is_dormant(chunk)) continue;
      before[chunk] == server::kNoVersion ? remote_->fetch_unless_same(chunk, *dormant_mirror_)
                                          : remote_->fetch(chunk, *dormant_mirror_);
    }
    remote_->wait_for_pulls();
    std::set<std::size_t> renewed;
    for (std::size_t chunk = 0; chunk < chunks().size(); ++chunk) {
      if (dormant_mirror_->versions[chunk] != before[chunk]) renewed.insert(chunks()[chunk].tensor);
    }
    std::erase_if(renewed, [&](std::size_t parameter) { return !prints_.has_changed(parameter); });
    for (const std::size_t parameter : renewed) prints_.take(parameter);
    return !renewed.empty();
  }

  void rouse_edited(std::size_t parameter) override {
    rouse(parameter);
    remote_->fetch_all(*mirror_, [&](std::size_t tensor) { return tensor == parameter; });
  }

  void adopt_weights() override {
    stage_buffers();
    for (const server::Chunk& chunk : awake_chunks())
      std::copy_n(own_values(chunk), chunk.bytes, mirror_->data + chunk.offset);
    std::ranges::fill(mirror_->versions, server::kNoVersion);
    std::ranges::fill(dormant_mirror_->versions, server::kNoVersion);
    if (is_chief_) {
      remote_->store_all(mirror_->data, [&](std::size_t tensor) { return !is_dormant(tensor); });
      remote_->store_all(dormant_mirror_->data, [&](std::size_t tensor) { return is_dormant(tensor); });
    }
    prints_.take_all();
  }

  void wake() override {
    if (is_chief_) remote_->set_rules(server_rules());
    if (prints_.any_changed()) adopt_weights();
  }

  bool wait_to_be_sampled() {
    const Verdict verdict = remote_->ask(Signal::ready);
    round_ = verdict.round;
    epsilon_ = verdict.epsilon;
    exhausted_ = verdict.outcome == Verdict::Outcome::exhausted;
    sampled_ = verdict.outcome == Verdict::Outcome::go;
    if (exhausted_) remote_->tell(Signal::rest);
    if (exhausted_ && is_chief_)
      log("the privacy budget is spent at epsilon ", epsilon_, "; the weights change no more");
    return fetch();
  }

  void exchange(StepResult& result) override {
    if (exhausted_) {
      result.applied = false;
    } else if (!sampled_ && (wait_to_be_sampled() || !sampled_)) {  // This first step began from other weights.
      take_all();
      result.late = std::exchange(result.applied, false);
    } else if (samples_ += result.samples; ++taken_ == local_steps_) {
      hand_in();
      wait_to_be_sampled();
      take_all();
    }
    result.exhausted = exhausted_;
  }

  [[nodiscard]] double clipping_scale() const {
    double sum = 0;
    for (const server::Chunk& chunk : awake_chunks()) {
      if (std::memcmp(own_values(chunk), mirror_->data + chunk.offset, chunk.bytes) == 0) continue;
      const std::array terms = {kernels::Term{mirror_->data + chunk.offset, 1}, kernels::Term{own_values(chunk), -1}};
      sum += kernels::squared_norm({chunk.dtype, chunk.count(), Op::sum, terms});
    }
    return std::isfinite(sum) ? clipping_factor(std::sqrt(sum), privacy_.clip) : 0;
  }

  void hand_in() {
    const double weight = std::exchange(samples_, 0);
    sampled_ = false;
    if (std::exchange(taken_, 0) == 0) return;
    stage_buffers();
    rouse_all_edited();
    const double scale = is_private() ? clipping_scale() : 1;
    const Verdict verdict = remote_->ask(Signal::arrive, round_);
    if (verdict.members.empty())
      return log("round ", round_ + 1, " ended without this client, which was too slow or in a collective call");
    for (std::size_t index = 0; index < chunks().size(); ++index) {
      const auto fill = [this, scale, &chunk = chunks()[index], has_change = !chunk_is_dormant(index)] {
        return has_change ? pack_difference(chunk, mirror_->data + chunk.offset, own_values(chunk), scale)
                          : server::Message{};
      };
      // With privacy, not even its number of samples leaves a client.
      remote_->push(index, is_private() ? 1 : weight, fill, [](const server::Message&) {});
    }
    remote_->wait_for_pushes();
  }

  void come_to_rest() override {
    resting_ ? wake() : rouse_all_edited();
    hand_in();
    if ((retired_ && !is_chief_) || (stopped_ && options_.chief)) {
      resting_ = true;
      return remote_->tell(Signal::rest);
    }
    epsilon_ = remote_->ask(Signal::finish).epsilon;
    if (fetch() || !resting_) take_all();
    prints_.take_all();
    stopped_ = stopped_ || remote_->client().was_told_to_stop();
    resting_ = true;
  }

  [[nodiscard]] Status status() const override {
    Status own = Asynchronous::status();
    if (is_private()) own.epsilon = accountant_ ? accountant_->epsilon() : epsilon_;
    return own;
  }

  std::int64_t local_steps_;
  server::Privacy privacy_;
  bool is_chief_;
  std::shared_ptr<server::Accountant> accountant_;
  std::vector<std::size_t> shared_buffers_;
  std::shared_ptr<net::Memory> staged_;
  std::unique_ptr<server::Mirror> dormant_mirror_;
  std::int64_t taken_ = 0;
  double samples_ = 0;
  double epsilon_ = 0;
  bool sampled_ = false;
  bool exhausted_ = false;
};

}  // namespace

std::unique_ptr<Resumable> make_federated(const Group& group, const ModelDescription& model,
                                          const Configuration& options) {
  return std::make_unique<Federated>(group, model, options);
}

}  // namespace covey
