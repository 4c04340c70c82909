#include <cmath>

#include "base/log.h"
#include "base/parallel.h"
#include "config/settings.h"
#include "kernels/reduce.h"
#include "step/fingerprints.h"
#include "step/owners.h"
#include "step/server_state.h"
#include "step/sum_stream.h"
#include "step/worker_groups.h"

namespace covey {
namespace {

using server::Duty;

std::unique_ptr<server::Remote> open(const Worker& worker, const ModelDescription& model,
                                     const TrainingOptions& options, Duty duty) {
  const WorkerGroups groups(worker.group, 1);
  const Op op = options.combine == Combine::min ? Op::min : options.combine == Combine::max ? Op::max : Op::sum;
  server::Spec spec{.duty = duty, .op = op, .tensors = extents_of(worker.arena, model)};
  make_frozen_dormant(worker.group, worker.arena, spec.tensors);
  auto remote = groups.open(std::move(spec), groups.find_servers(options));
  remote->set_members(groups.all_seats());
  return remote;
}

// Servers that sum the workers' gradients.
class Summers : public Owners {
 public:
  Summers(Worker& worker, const LocalGradients& gradients, const ModelDescription& model,
          const TrainingOptions& options, Duty duty)
      : worker_(worker),
        arena_(worker.arena),
        sums_(net::Memory::make_private(arena_.bytes(), arena_.is_sparse())),
        remote_(open(worker, model, options, duty)),
        chunks_(remote_->chunks()),
        stream_(arena_, gradients, *remote_, duty == Duty::reduce ? sums_->data() : nullptr,
                options.combine == Combine::mean) {}
  ~Summers() override { remote_->close(); }

  void send(std::size_t parameter) override { stream_.send(parameter); }

  void describe(Report& own, std::span<const std::uint8_t> forms, std::span<const Rule> /*rules*/) override {
    remote_->client().check("step()");
    stream_.describe(own, forms);
  }

  void hear(std::span<const Report> reports, std::span<const std::span<const std::uint8_t>> /*forms*/) override {
    reports_ = reports;
  }

  void publish_gradients(const Contributions& from) override {
    const double factor = complete(from);
    fetch_sums(from);
    for (const server::Chunk& chunk : chunks_.all) {
      if (!from.is_used(chunk.tensor)) continue;
      const std::array term = {kernels::Term{sums_->data() + chunk.offset, factor}};
      kernels::combine({chunk.dtype, chunk.count(), Op::sum, term},
                       std::array{arena_.data(Arena::gradients) + chunk.offset});
    }
  }

  double gradient_norm(const Contributions& from, std::span<const Rule> rules) override {
    const double factor = from.reduced ? 1 : complete(from);
    if (!from.reduced) remote_->wait_for_pushes();
    double sum = 0;
    for (std::size_t index = 0; const server::Chunk& chunk : chunks_.all) {
      if (is_updated(from, rules, chunk.tensor)) {
        sum += from.reduced
                   ? kernels::sum_of_squares(chunk.dtype, arena_.data(Arena::gradients) + chunk.offset, chunk.count())
                   : stream_.squared_norm(index);
      }
      ++index;
    }
    return factor * std::sqrt(sum);
  }

  void end_step() override { stream_.end_step(); }

 protected:
  double complete(const Contributions& from) { return stream_.complete(from, reports_, worker_.group.rank()); }
  virtual void fetch_sums(const Contributions& from) = 0;

  Worker& worker_;
  const Arena& arena_;
  std::shared_ptr<net::Memory> sums_;
  std::unique_ptr<server::Remote> remote_;
  const server::Chunks& chunks_;
  SumStream stream_;
  std::span<const Report> reports_;
};

// `reduction-server`: the sums come back, and every worker updates the whole model as they do.
class Reducers final : public Summers {
 public:
  Reducers(Worker& worker, const LocalGradients& gradients, const ModelDescription& model,
           const TrainingOptions& options)
      : Summers(worker, gradients, model, options, Duty::reduce) {
    if (worker.group.rank() == 0 && worker.group.size() > 1 && !options.servers &&
        worker.communicator->engine().settings().servers.empty())
      log("the job has no servers, so the workers sum the gradients, which is no faster than allreduce; add --servers");
  }

  void update(const Contributions& from, std::span<const Rule> rules, double scale) override {
    if (!from.reduced) scale *= complete(from);
    const std::byte* const gradients = from.reduced ? arena_.data(Arena::gradients) : sums_->data();
    OwnedState& state = worker_.now().state;
    std::size_t awaited = chunks_.size();  // The chunks from this one on have arrived.
    for (std::size_t parameter = arena_.size(); parameter-- > 0;) {
      if (!is_updated(from, rules, parameter)) continue;
      const DType dtype = arena_.parameter(parameter).dtype;
      const std::int64_t step = state.count_update(parameter);
      owned_.clear();
      for (const Piece& piece : std::views::reverse(worker_.now().pieces.of_parameter[parameter])) {
        if (piece.owner == worker_.group.rank()) owned_.push_back(&piece);
      }
      // Each thread takes one piece at a time, as soon as the sums of all those pieces have come.
      for (std::size_t first = 0; first < owned_.size(); first += worker_.threads) {
        const auto batch = std::span(owned_).subspan(first, std::min(worker_.threads, owned_.size() - first));
        while (!from.reduced && awaited > 0 &&
               chunks_[awaited - 1].offset + chunks_[awaited - 1].bytes > batch.back()->offset)
          stream_.wait_for(--awaited);
        in_parallel(worker_.threads, batch.size(), [&](std::size_t, std::size_t index) {
          const Piece& piece = *batch[index];
          const std::array term = {kernels::Term{gradients + piece.offset, scale}};
          kernels::update(rules[parameter], {dtype, piece.bytes / size_of(dtype), Op::sum, term},
                          {.own = arena_.data(Arena::weights) + piece.offset, .state = state.of(piece), .step = step});
        });
      }
    }
    if (!from.reduced) remote_->wait_for_pushes();
  }

  OptimizerState& state() override { return worker_.now().state; }

 private:
  void fetch_sums(const Contributions& /*from*/) override { remote_->wait_for_pushes(); }

  std::vector<const Piece*> owned_;
};

// `parameter-server` with no staleness: the servers hold each sum until the workers have agreed to apply it.
class ParameterServers final : public Summers {
 public:
  ParameterServers(Worker& worker, const LocalGradients& gradients, const ModelDescription& model,
                   const TrainingOptions& options)
      : Summers(worker, gradients, model, options, Duty::hold),
        mirror_(arena_.data(Arena::weights), chunks_),
        prints_(arena_),
        state_(arena_, *remote_),
        is_dormant_(arena_.size()) {
    for (const server::Chunk& chunk : chunks_.all) is_dormant_[chunk.tensor] = chunk.is_dormant;
    if (remote_->seat() == 0) remote_->store_all(mirror_.data, [&](std::size_t one) { return !is_dormant_[one]; });
    prints_.take_all();
    worker.group.barrier();
  }

  void describe(Report& own, std::span<const std::uint8_t> forms, std::span<const Rule> rules) override {
    Summers::describe(own, forms, rules);
    edited_.clear();
    for (std::size_t parameter = 0; own.intent == Intent::step && parameter < arena_.size(); ++parameter) {
      if (rules[parameter].kind != Rule::Kind::none && prints_.has_changed(parameter)) edited_.push_back(parameter);
    }
    if (!edited_.empty()) own.news |= kEditedWeights;
  }

  void update(const Contributions& from, std::span<const Rule> rules, double scale) override {
    if (from.reduced && std::ranges::count(rules, Rule::Kind::none, &Rule::kind) == std::ssize(rules)) return;
    state_.begin_use();
    scale *= complete(from);
    store_edits(reports_);
    store_unfrozen(from, rules);
    remote_->set_rules(rules);
    for (std::size_t chunk = chunks_.size(); chunk-- > 0;) {
      stream_.wait_for(chunk);
      if (is_updated(from, rules, chunks_[chunk].tensor)) remote_->apply(chunk, scale, mirror_);
    }
    remote_->wait_for_pulls();
    for (std::size_t parameter = 0; parameter < arena_.size(); ++parameter) {
      if (is_updated(from, rules, parameter)) prints_.take(parameter);
    }
  }

  OptimizerState& state() override { return state_; }

 private:
  // Stores weights that the loop has edited, as by load_state_dict() or clamping. All workers make the same edits, so
  // only the first one sends them.
  void store_edits(std::span<const Report> reports) {
    const auto editor =
        std::ranges::find_if(reports, [](const Report& report) { return (report.news & kEditedWeights) != 0; });
    if (editor == reports.end()) return;
    for (const std::size_t parameter : edited_) {
      prints_.take(parameter);
      if (editor - reports.begin() != worker_.group.rank()) continue;
      for (std::size_t chunk = chunks_.first_of[parameter]; chunk < chunks_.first_of[parameter + 1]; ++chunk)
        remote_->store(chunk, server::kValues, {mirror_.data + chunks_[chunk].offset, chunks_[chunk].bytes});
    }
    remote_->wait_for_pulls();
    worker_.fence();
  }

  // The servers get a frozen parameter only before its first update.
  void store_unfrozen(const Contributions& from, std::span<const Rule> rules) {
    std::vector<bool> is_new(arena_.size());
    for (std::size_t parameter = 0; parameter < arena_.size(); ++parameter) {
      is_new[parameter] = is_dormant_[parameter] && is_updated(from, rules, parameter);
      if (is_new[parameter]) is_dormant_[parameter] = false;
    }
    if (std::ranges::count(is_new, true) == 0) return;
    if (remote_->seat() == 0)
      remote_->store_all(mirror_.data, [&](std::size_t one) { return is_new[one]; }, server::kIfUnstored);
    worker_.fence();
  }

  void fetch_sums(const Contributions& from) override {
    for (std::size_t index = chunks_.size(); index-- > 0;) {
      stream_.wait_for(index);
      const server::Chunk& chunk = chunks_[index];
      if (!from.is_used(chunk.tensor)) continue;
      std::byte* const sum = sums_->data() + chunk.offset;
      std::fill_n(sum, chunk.bytes, std::byte{});
      remote_->pull(index, server::kSum, [&chunk, sum](const server::Message& answer) { chunk.unpack(answer, sum); });
    }
    remote_->wait_for_pulls();
  }

  server::Mirror mirror_;
  Fingerprints prints_;
  ServerState state_;
  std::vector<bool> is_dormant_;
  std::vector<std::size_t> edited_;
};

}  // namespace

std::unique_ptr<Owners> make_server_owners(Worker& worker, const LocalGradients& gradients,
                                           const ModelDescription& model, const TrainingOptions& options) {
  if (preset_of(options) == Preset::reduction_server)
    return std::make_unique<Reducers>(worker, gradients, model, options);
  return std::make_unique<ParameterServers>(worker, gradients, model, options);
}

}  // namespace covey
