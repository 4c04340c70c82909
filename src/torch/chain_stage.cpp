#include "torch/chain_stage.h"

#include <ATen/Context.h>

#include <map>
#include <numeric>

#include "base/bytes.h"
#include "pipeline/micro_batches.h"
#include "torch/chain_post.h"
#include "torch/put_off.h"

namespace covey::torch {
namespace {

using Kind = ChainPost::Kind;
using pipeline::Task;

// A run of links on one rank. The last segment is the driver's, and ends with the loss.
struct Segment {
  int rank;
  std::size_t first_link;
  std::size_t end_link;
};

std::vector<Segment> segments_of(const pipeline::Stages& stages, std::span<const int> ranks) {
  std::vector<Segment> segments = {{ranks[0], 0, 0}};
  const std::size_t links = stages.of_unit.size() - 2;
  for (std::size_t link = 0; link <= links; ++link) {
    if (const int rank = ranks[stages.of_unit[link + 1]]; rank != segments.back().rank)
      segments.push_back({rank, link, link});
    segments.back().end_link = std::min(link + 1, links);
  }
  return segments;
}

class ChainStage {
 public:
  ChainStage(Binding& binding, const ChainCall& call, const pipeline::Stages& stages,
             std::span<const std::int64_t> rows, double scale)
      : binding_(binding),
        pipeline_(*binding.strategy().parts().pipeline),
        call_(call),
        stages_(stages),
        scale_(scale),
        rank_(pipeline_.group().rank()),
        segments_(segments_of(stages, stages.pipelines[plan::pipeline_of(stages.pipelines, rank_)])),
        parts_(pipeline::parts_of_shares(stages, rows, rank_)),
        post_(pipeline_.open_mailbox()),
        generator_(at::globalContext().defaultGenerator(at::kCPU)),
        random_state_(generator_.get_state()),
        seed_(mix(mix(generator_.current_seed(), binding.strategy().steps()), pipeline_.calls())) {
    if (stages.of_unit.size() != call.chain.links.size() + 2)
      fail("the chain is not the one that the pipeline was planned for");
    const std::int64_t parts = std::accumulate(parts_.begin(), parts_.end(), std::int64_t{0});
    // The shares become one micro-batch only if the driver is alone, and no holder need know of that.
    joins_ = stages.micro_batches == 1 && segments_.size() == 1;
    micro_batches_ = joins_ ? std::min<std::int64_t>(parts, 1) : parts;
    parts_due_ = parts;
    left_ = micro_batches_ * std::ranges::count(segments_, rank_, &Segment::rank);
    mark_held(true);
  }
  ChainStage(const ChainStage&) = delete;
  ChainStage& operator=(const ChainStage&) = delete;
  ~ChainStage() {
    mark_held(false);
    generator_.set_state(random_state_);
  }

  // If this throws on one worker, it does on all.
  double run() {
    try {
      deal_rows();
      work();
      tell_all({.kind = Kind::totals, .number = losses_[rank_]}, "");
      while (std::ssize(losses_) < pipeline_.group().size()) take(post_.receive(true));
    } catch (const PeerError&) {
      throw;
    } catch (const std::exception& error) {
      tell_all({.kind = Kind::failure}, error.what());
      post_.close();
      throw;
    }
    post_.close();
    double sum = 0;
    for (const auto& [rank, loss] : losses_) sum += loss;
    return sum;
  }

 private:
  struct Ready {
    std::size_t segment;
    at::Tensor value;  // It is the segment's input, or the gradient of its output if there is one.
  };
  struct Pass {
    at::Tensor input;
    at::Tensor output;
  };

  void mark_held(bool is_in_pass) {
    for (std::size_t index = 0; index < binding_.size(); ++index) {
      Place& place = binding_.place(index);
      place.is_in_pass = is_in_pass && pipeline_.holds(index);
      place.put_off = place.is_in_pass && segments_.size() > 1 ? &put_off_ : nullptr;
    }
  }

  void tell_all(const ChainPost::Header& header, std::string_view text) {
    for (int rank = 0; rank < pipeline_.group().size(); ++rank) {
      if (rank != rank_) post_.send(rank, header, {}, text);
    }
  }

  void deal_rows() {
    int number = std::accumulate(parts_.begin(), parts_.begin() + rank_, 0);
    const std::int64_t rows = call_.inputs.size(0);
    for (std::int64_t part = 0, parts = parts_[rank_]; part < parts; ++part, ++number) {
      const auto of = [&](const at::Tensor& all) {
        return all.slice(0, rows * part / parts, rows * (part + 1) / parts);
      };
      const std::vector<at::Tensor> tensors = {of(call_.inputs), of(call_.targets)};
      if (rank_ == segments_[0].rank) add_rows(number, tensors);
      if (rank_ != segments_[0].rank)
        post_.send(segments_[0].rank, {.kind = Kind::rows, .micro_batch = number}, tensors);
    }
  }

  void add_rows(int number, const std::vector<at::Tensor>& tensors) {
    rows_[number] = {tensors.at(0), tensors.at(1)};
    if (joins_ && --parts_due_ > 0) return;
    if (joins_) {
      std::vector<at::Tensor> inputs;
      std::vector<at::Tensor> targets;
      for (const auto& [part, rows] : rows_) inputs.push_back(rows.first), targets.push_back(rows.second);
      rows_ = {{number = 0, {at::cat(inputs), at::cat(targets)}}};
    }
    schedule({Task::Kind::start, number}, 0, rows_[number].first);
  }

  void schedule(const Task& task, std::size_t segment, at::Tensor value) {
    if (segment >= segments_.size() || segments_[segment].rank != rank_) fail("a stage was sent another stage's work");
    tasks_.push_back(task);
    ready_.push_back({segment, std::move(value)});
  }

  void take(std::optional<ChainPost::Message> message) {
    if (!message) fail("the other stages of the pipeline have finished, and this one still waits for them");
    const ChainPost::Header& header = message->header;
    switch (header.kind) {
      case Kind::rows: return add_rows(header.micro_batch, message->tensors);
      case Kind::forward:
        return schedule({Task::Kind::forward, header.micro_batch}, header.segment,
                        message->tensors.at(0).requires_grad_(header.wants_gradient != 0));
      case Kind::backward:
        return schedule({header.segment == 0 ? Task::Kind::last_backward : Task::Kind::backward, header.micro_batch},
                        header.segment, message->tensors.empty() ? at::Tensor() : message->tensors[0]);
      case Kind::totals: losses_[message->sender] = header.number; return;
      case Kind::failure: break;
    }
    fail("rank ", message->sender, " failed in the pipeline's pass: ", message->text);
  }

  void work() {
    while (left_ > 0 || put_off_.bytes() > 0) {
      while (auto message = post_.receive(false)) take(std::move(message));
      const int choice =
          pipeline::next_task(tasks_, {in_flight_, static_cast<double>(put_off_.bytes())}, stages_.limits);
      if (choice == pipeline::kWait) take(post_.receive(true));
      if (choice == pipeline::kWeightGradient) put_off_.compute_one();
      if (choice < 0) continue;
      const Task task = tasks_[choice];
      const Ready ready = std::move(ready_[choice]);
      tasks_.erase(tasks_.begin() + choice);
      ready_.erase(ready_.begin() + choice);
      in_flight_ += task.kind == Task::Kind::start ? 1 : 0;
      task.kind <= Task::Kind::forward ? forward(task.micro_batch, ready) : backward(task.micro_batch, ready);
    }
  }

  void forward(int micro_batch, const Ready& ready) {
    generator_.set_current_seed(mix(mix(seed_, micro_batch), mix(rank_, ready.segment)));
    Pass& pass =
        passes_[{micro_batch, ready.segment}] = {ready.value, ready.value.clone()};  // A link may work in place.
    const Segment& segment = segments_[ready.segment];
    for (std::size_t link = segment.first_link; link < segment.end_link; ++link)
      pass.output = call_.chain.links[link].forward(pass.output);
    if (const std::size_t next = ready.segment + 1; next < segments_.size()) {
      return post_.send(segments_[next].rank,
                        {Kind::forward, pass.output.requires_grad(), micro_batch, static_cast<std::int32_t>(next)},
                        {pass.output});
    }
    const at::Tensor targets = rows_.extract(micro_batch).mapped().second;
    const double samples = call_.samples_in(targets);
    if (samples == 0) return backward(micro_batch, {ready.segment, {}});
    pass.output = call_.loss(pass.output, targets);
    losses_[rank_] += samples * pass.output.item<double>();
    backward(micro_batch, {ready.segment, at::full_like(pass.output, samples * scale_)});
  }

  void backward(int micro_batch, const Ready& ready) {
    const auto found = passes_.find({micro_batch, ready.segment});
    if (found == passes_.end()) fail("a stage was sent the gradient of a pass that it has not run");
    const Pass pass = std::move(passes_.extract(found).mapped());
    if (ready.value.defined() && pass.output.requires_grad()) pass.output.backward(ready.value);
    --left_;
    if (ready.segment == 0) return void(--in_flight_);
    const at::Tensor& gradient = pass.input.grad();
    post_.send(
        segments_[ready.segment - 1].rank,
        {.kind = Kind::backward, .micro_batch = micro_batch, .segment = static_cast<std::int32_t>(ready.segment - 1)},
        gradient.defined() ? std::vector{gradient} : std::vector<at::Tensor>());
  }

  Binding& binding_;
  Pipeline& pipeline_;
  const ChainCall& call_;
  const pipeline::Stages& stages_;
  double scale_;
  int rank_;
  std::vector<Segment> segments_;
  std::vector<int> parts_;
  ChainPost post_;
  at::Generator generator_;
  at::Tensor random_state_;
  std::uint64_t seed_;
  bool joins_ = false;
  std::int64_t micro_batches_ = 0;
  std::int64_t parts_due_ = 0;
  std::int64_t left_ = 0;  // The backward passes that this worker still has to run.
  int in_flight_ = 0;
  PutOff put_off_;
  std::vector<Task> tasks_;  // These two go together.
  std::vector<Ready> ready_;
  std::map<int, std::pair<at::Tensor, at::Tensor>> rows_;  // The inputs and targets of each micro-batch.
  std::map<std::pair<int, std::size_t>, Pass> passes_;
  std::map<int, double> losses_;  // By rank.
};

}  // namespace

double run_stage(Binding& binding, const ChainCall& call, const pipeline::Stages& stages,
                 std::span<const std::int64_t> rows, double scale) {
  return ChainStage(binding, call, stages, rows, scale).run();
}

}  // namespace covey::torch
