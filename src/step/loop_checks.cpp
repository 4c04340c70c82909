#include "step/loop_checks.h"

#include <cmath>

#include "base/bytes.h"
#include "base/log.h"
#include "base/text.h"
#include "kernels/reduce.h"
#include "step/fingerprints.h"

namespace covey {
namespace {

bool steps(const Report& report) { return report.intent == Intent::step; }

// Returns two workers whose `field` is set to the same value.
std::optional<std::pair<int, int>> find_twins(std::span<const Report> reports, std::uint64_t Report::* field) {
  std::map<std::uint64_t, int> first_with;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    if (reports[rank].*field == 0) continue;
    if (const auto [first, fresh] = first_with.emplace(reports[rank].*field, rank); !fresh)
      return std::pair(first->second, rank);
  }
  return std::nullopt;
}

// The first 4 KiB of each gradient tell whether two workers have the same ones.
template <class Body>
void for_each_gradient_head(const Arena& arena, std::span<const std::uint8_t> forms, Body body) {
  for (std::size_t parameter = 0; parameter < arena.size(); ++parameter) {
    const Tensor& tensor = arena.parameter(parameter);
    if (forms[parameter] == kInArena)
      body(tensor.dtype, std::span<const std::byte>(arena.gradient(parameter), std::min(tensor.bytes(), 4 * kKiB)));
  }
}

}  // namespace

template <class... Parts>
void LoopChecks::say_once(bool& said, const Parts&... parts) const {
  if (!std::exchange(said, true) && worker_.group.rank() == 0) log(parts...);
}

std::string LoopChecks::names(std::pair<int, int> ranks) const {
  return cat(worker_.communicator->name(ranks.first), " and ", worker_.communicator->name(ranks.second));
}

const std::string& LoopChecks::parameter_name(std::uint64_t parameter) const {
  if (parameter >= worker_.arena.size()) fail("a worker's report names a parameter that the model lacks");
  return worker_.arena.parameter(parameter).name;
}

void LoopChecks::describe(Report& own, std::span<const std::uint8_t> forms) const {
  own.looks_back = habits_.looks_back && own.intent == Intent::reduce;
  if (steps(own)) {
    own.touched_weights = habits_.touched_weights;
    own.state_hash = habits_.state.hash();
  }
  if (worker_.group.size() == 1 || own.intent == Intent::finish) return;
  own.seed = habits_.seed;
  if (const SamplerOptions* options = sampler_ != nullptr ? &sampler_->options() : nullptr;
      options != nullptr && !options->own_data && std::ssize(options->shares) == worker_.group.size()) {
    own.loader = mix(options->batch_size, sampler_->samples()) | 1U;
    own.order = options->shuffle ? options->seed : 0;
    own.position = sampler_->position();
  }
  own.data = compared_rows_ ? 0 : habits_.data;
  if (worker_.is_resident) return;
  if (own.reduced != 0 && own.edited_gradients != 0) {
    for_each_gradient_head(worker_.arena, forms, [&](DType dtype, std::span<const std::byte> head) {
      own.edited_squares += kernels::sum_of_squares(dtype, head.data(), head.size() / size_of(dtype));
      own.edited_hash = mix(own.edited_hash, Fingerprints::of({head.data(), round_up(head.size(), kCacheLine)}));
    });
  }
  if (compared_rows_ || own.data != 0 || own.loader != 0 || own.reduced != 0) return;
  for_each_gradient_head(worker_.arena, forms, [&](DType, std::span<const std::byte> head) {
    if (!all_zero(head)) own.data = mix(own.data, Fingerprints::of({head.data(), round_up(head.size(), kCacheLine)}));
  });
}

void LoopChecks::before_combining(std::span<const Report> reports, std::span<const double> weights) {
  compare_batches(reports, Intent::reduce);
  some_were_stepping_ = least_intent(reports) == Intent::reduce &&
                        std::ranges::any_of(reports, [](const Report& one) { return steps(one) && one.contributes(); });
  if (const auto twins = find_twins(reports, &Report::data)) {
    say_once(compared_rows_, names(*twins),
             " train on the same rows, so adding workers gains nothing; take batches from Covey's Loader in place of a "
             "plain DataLoader, or give each worker its own");
  }
  compared_rows_ = true;
  for (std::size_t rank = 0; rank < reports.size(); ++rank) {
    const Report& report = reports[rank];
    const auto is_wrong = [&](const Leftover& leftover) {
      return leftover.exists() && !(std::abs(leftover.weight - weights[rank]) < 1e-12);
    };
    constexpr std::string_view kCause =
        " holds an earlier gradient, in which the workers had other shares of the batch than now, as after "
        "set_samples()";
    if (is_wrong(report.trained_leftover)) {
      fail("the gradient of ", parameter_name(report.trained_leftover.parameter), kCause,
           "; clear it with the model's zero_grad() after each step, or under combine = mean call reduce_gradients() "
           "before each step");
    }
    if (is_wrong(report.other_leftover) && least_intent(reports) == Intent::reduce) {
      say_once(told_of_leftovers_, "the gradient of ", parameter_name(report.other_leftover.parameter), kCause,
               ", so it is inexact; freeze it, or clear it with the model's zero_grad()");
    }
  }
}

void LoopChecks::before_adding_to_combined(std::span<const Report> reports) const {
  const auto editor = std::ranges::find_if(reports, [](const Report& report) {
    return report.reduced == 0 && report.edited_gradients != 0 && report.contributes();
  });
  if (!some_were_stepping_ || editor == reports.end()) return;
  fail(worker_.communicator->name(static_cast<int>(editor - reports.begin())),
       " looked at .grad, changed or cleared it, and ran another backward pass, but other workers did not look; before "
       "a step's last backward pass, every worker must read the gradients, or none");
}

void LoopChecks::before_looking_back(std::span<const Report> reports, std::span<const double> weights) const {
  const int asker = static_cast<int>(std::ranges::find_if(reports, &Report::looks_back) - reports.begin());
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    const Report& report = reports[rank];
    if (report.looks_back != 0 || report.moved_on == 0 || (report.intent == Intent::finish && weights[rank] == 0))
      continue;
    fail(worker_.communicator->name(asker), " reads .grad after step(), but ", worker_.communicator->name(rank),
         " has already dropped its part; read gradients before step(), or on every worker");
  }
}

void LoopChecks::compare_batches(std::span<const Report> reports, Intent intent) const {
  const auto has_loader = [&](const Report& report) { return report.intent == intent && report.loader != 0; };
  const auto first = std::ranges::find_if(reports, has_loader);
  const auto shares_loader = [&](const Report& report) { return has_loader(report) && report.loader == first->loader; };
  if (const auto ranks = find_dissent(reports, &Report::order, shares_loader))
    fail("the loaders of ", names(*ranks), " shuffle differently; give the Loader the same seed on every worker");
  const auto ranks = find_dissent(reports, &Report::position, shares_loader);
  if (!ranks) return;
  const auto place = [&](int rank) {
    return cat(reports[rank].position.offset, " samples into epoch ", reports[rank].position.epoch);
  };
  fail(
      names(*ranks), intent == Intent::step ? " call step()" : " read the gradients",
      " at different batches: ", place(ranks->first), ", and ", place(ranks->second),
      ". One has skipped a batch, as with `continue`. Let every worker run backward() and step() for every batch; if a "
      "gradient is not finite, all then skip the update");
}

void LoopChecks::before_step(std::span<const Report> reports, std::int64_t step) {
  compare_batches(reports, Intent::step);
  if (const auto ranks = find_dissent(reports, &Report::state_hash, [](const Report&) { return true; })) {
    fail("before step ", step, ", ", names(*ranks),
         " changed optimizer.state differently; make the same change on every worker");
  }
  if (const auto twins = find_twins(reports, &Report::seed)) {
    say_once(told_of_seed_, names(*twins),
             " have the same random seed, so they draw the same dropout masks and noise for different rows; after "
             "distribute(), call torch.manual_seed(seed + covey.init().rank)");
  }
}

std::optional<int> LoopChecks::gradient_editor(std::span<const Report> reports, bool needs_same_bits) {
  const auto editor = std::ranges::find_if(reports, &Report::edited_gradients);
  if (editor == reports.end()) return std::nullopt;
  const int first = static_cast<int>(editor - reports.begin());
  // Different processors may round the same change differently.
  const auto other = std::ranges::find_if(reports, [&](const Report& report) {
    return report.edited_gradients != 0 &&
           std::abs(report.edited_squares - editor->edited_squares) > 1e-3 * editor->edited_squares;
  });
  if (other != reports.end()) {
    say_once(told_of_gradient_edits_, names({first, static_cast<int>(other - reports.begin())}),
             " change the global gradient differently, and only the first one's change counts; to divide by a "
             "worker's own count of samples, divide its loss and call set_samples()");
  }
  const auto is_alike = [&](const Report& report) {
    return report.edited_gradients != 0 && (!needs_same_bits || report.edited_hash == editor->edited_hash);
  };
  if (other == reports.end() && std::ranges::all_of(reports, is_alike)) return std::nullopt;
  return first;
}

}  // namespace covey
