#include <ATen/Context.h>

#include <map>
#include <numeric>

#include "base/text.h"
#include "torch/chain_post.h"
#include "torch/chain_stage.h"

namespace covey::torch {
namespace {

constexpr std::int64_t kMostRows = 64;
// A worker whose processor time is rationed shows its true speed only over several of the kernel's periods.
constexpr double kLeastSeconds = 0.3;
constexpr int kMostRuns = 12;

// Returns the same rows on every worker.
std::vector<at::Tensor> share_probe(Pipeline& pipeline, const ChainCall& call, std::span<const std::int64_t> rows,
                                    std::int64_t total) {
  const int author = static_cast<int>(std::ranges::max_element(rows) - rows.begin());
  ChainPost post(pipeline.open_mailbox());
  const std::int64_t count = std::clamp<std::int64_t>(total / 4, 2, kMostRows);
  std::vector<at::Tensor> probe = {call.inputs.slice(0, 0, count), call.targets.slice(0, 0, count)};
  for (int rank = 0; pipeline.group().rank() == author && rank < std::ssize(rows); ++rank) {
    if (rank != author) post.send(rank, {}, probe);
  }
  if (pipeline.group().rank() != author) probe = post.receive(true).value_or(ChainPost::Message()).tensors;
  post.close();
  if (probe.size() != 2) fail("rank ", author, " sent no rows to rehearse on");
  return probe;
}

// One forward pass. Entry i is for the input of link i, and the last for that of the loss.
struct Run {
  Run(const ChainCall& call, const at::Tensor& first, const at::Tensor& targets) {
    inputs.push_back(first.clone());
    for (std::size_t link = 0; link <= call.chain.links.size(); ++link) {
      const auto began = Clock::now();
      const at::Tensor input = inputs.back();
      if (link < call.chain.links.size()) inputs.push_back(call.chain.links[link].forward(input));
      if (link == call.chain.links.size()) call.loss(input, targets);
      seconds.push_back(seconds_since(began));
      total += seconds.back();
    }
  }

  std::vector<at::Tensor> inputs;
  std::vector<double> seconds;
  double total = 0;
};

void describe_links(const Binding& binding, const ChainCall& call, const Run& run, pipeline::Rehearsal& rehearsal) {
  std::map<std::size_t, int> links_with;
  for (const Chain::Link& link : call.chain.links) {
    for (const at::Tensor& parameter : link.parameters) ++links_with[binding.index_of(parameter)];
  }
  rehearsal.units = {{.name = "the start", .seconds = 1e-9}};
  double elapsed = 0;
  for (std::size_t index = 0; index < run.seconds.size(); elapsed += run.seconds[index++]) {
    const at::Tensor& input = run.inputs[index];
    const double bytes = static_cast<double>(input.nbytes()) / rehearsal.rehearsed_rows;
    pipeline::Unit& unit = rehearsal.units.emplace_back(pipeline::Unit{
        .name = "the loss", .seconds = run.seconds[index], .input_bytes = bytes, .activation_bytes = bytes});
    if (index == call.chain.links.size()) break;
    unit.name = call.chain.links[index].name;
    unit.is_movable = true;
    for (const at::Tensor& parameter : call.chain.links[index].parameters) {
      const std::size_t number = unit.parameters.emplace_back(binding.index_of(parameter));
      unit.is_movable = unit.is_movable && links_with[number] == 1;
      const bool multiplies = parameter.dim() == 2 && input.size(-1) == parameter.size(1);
      pipeline::Rehearsal::Use& use = rehearsal.uses[number];
      const std::int64_t rows = input.numel() / (multiplies ? input.size(-1) : 1);
      use.rows += static_cast<double>(rows) / rehearsal.rehearsed_rows;
      use.calls += 1;
      use.at = elapsed / run.total;
    }
    if (unit.is_movable) continue;
    rehearsal.obstacle =
        cat('"', unit.name, "\" cannot move to another stage: it shares a parameter with another layer");
    unit.parameters.clear();
  }
}

}  // namespace

void rehearse(Binding& binding, const ChainCall& call, std::span<const std::int64_t> rows,
              const std::vector<bool>& is_trained) {
  Pipeline& pipeline = *binding.strategy().parts().pipeline;
  const std::int64_t total = std::accumulate(rows.begin(), rows.end(), std::int64_t{0});
  const std::vector<at::Tensor> probe = share_probe(pipeline, call, rows, total);
  at::Generator generator = at::globalContext().defaultGenerator(at::kCPU);
  const at::Tensor random_state = generator.get_state();
  std::vector<at::Tensor> buffers;
  for (const at::Tensor& buffer : binding.buffers()) buffers.push_back(buffer.clone());

  pipeline::Rehearsal rehearsal{.uses = std::vector<pipeline::Rehearsal::Use>(is_trained.size()),
                                .rows = static_cast<double>(total),
                                .rehearsed_rows = static_cast<double>(probe[0].size(0))};
  rehearsal.row_bytes = static_cast<double>(probe[0].nbytes() + probe[1].nbytes()) / rehearsal.rehearsed_rows;
  for (std::size_t index = 0; index < is_trained.size(); ++index) rehearsal.uses[index].is_trained = is_trained[index];
  Run quickest(call, probe[0], probe[1]);
  int runs = 0;
  for (; runs < 2 || (rehearsal.seconds < kLeastSeconds && runs < kMostRuns); ++runs) {
    Run run(call, probe[0], probe[1]);
    rehearsal.seconds += run.total;
    if (run.total < quickest.total) quickest = std::move(run);
  }
  rehearsal.seconds /= runs;
  describe_links(binding, call, quickest, rehearsal);
  rehearsal.couples_rows = binding.has_batch_norm();
  for (std::size_t index = 0; index < buffers.size(); ++index) {
    rehearsal.couples_rows = rehearsal.couples_rows || !buffers[index].equal(binding.buffers()[index]);
    binding.buffers()[index].copy_(buffers[index]);
  }
  if (rehearsal.couples_rows)
    rehearsal.obstacle = "the model is not cut into stages, since it has a batch norm, or its passes change a buffer";
  // The quickest runs give the truest ratio.
  for (int run = 0; run < runs && !rehearsal.couples_rows; ++run) {
    const double seconds =
        Run(call, probe[0].slice(0, 0, 1), probe[1].slice(0, 0, 1)).total * rehearsal.seconds / quickest.total;
    rehearsal.seconds_of_one = run == 0 ? seconds : std::min(rehearsal.seconds_of_one, seconds);
  }
  generator.set_state(random_state);
  pipeline.planner().plan(rehearsal);
  binding.follow_plan();
}

}  // namespace covey::torch
