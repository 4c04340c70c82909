#include "strategy/snapshots.h"

#include <utility>

#include "base/bytes.h"
#include "kernels/rule_codec.h"

namespace covey {

void Snapshots::track(std::function<std::string()> save, std::function<void(const std::string&)> restore) {
  tracked_.push_back({std::move(save), std::move(restore)});
}

std::string Snapshots::describe() const {
  Writer writer;
  writer.put(sampler_ ? sampler_->position() : Position()).put(sampler_ ? sampler_->options().seed : 0);
  writer.put_text(encode_rules(rules_)).put(tracked_.size());
  for (const Tracked& tracked : tracked_) writer.put_text(tracked.save());
  return writer.bytes();
}

bool Snapshots::before_batch() {
  if (recovery_ == nullptr || !sampler_) return true;
  if (const std::int64_t epoch = sampler_->position().epoch; due_ && Reader(*due_).get<Position>().epoch > epoch) {
    sampler_->seek({epoch + 1, 0});
    return false;
  }
  resume();
  if (batches_++ == 0) taken_ = describe();
  return true;
}

void Snapshots::end_epoch() {
  if (batches_ == 1) end_step();  // There was no batch after all.
  spans_epochs_ = batches_ > 1;
}

void Snapshots::secure_finished_epoch() {
  if (recovery_ == nullptr || !sampler_ || due_) return;
  const std::int64_t end =
      std::min(sampler_->samples(), sampler_->batches_per_epoch() * sampler_->options().batch_size);
  if (sampler_->position().offset >= end) recovery_->secure();
}

void Snapshots::before_step() {
  if (recovery_ == nullptr) return;
  resume();
  if (!taken_) taken_ = describe();
  if (recovery_->must_recover()) return;
  const std::vector<std::int64_t> kept = recovery_->restorable_steps();
  std::erase_if(restorable_, [&](const auto& snapshot) { return std::ranges::count(kept, snapshot.first) == 0; });
  steps_ = strategy_.steps();
  if (strategy_.parts().pipeline->planner().stages()) restorable_[steps_] = *taken_;
}

void Snapshots::end_step() {
  steps_ = strategy_.steps();
  // A pipeline must not go back to a step that began in another epoch.
  if (std::exchange(spans_epochs_, false) && !due_) recovery_->secure();
  taken_.reset();
  batches_ = 0;
}

void Snapshots::recover() {
  due_ = recovery_->recover([&](bool) {
    if (strategy_.steps() < steps_) return restorable_.at(strategy_.steps());
    return due_ ? *due_ : taken_ ? *taken_ : describe();
  });
  restorable_.clear();
  if (!sampler_) recovery_->take_part();  // The caller deals the next batch itself, by its rank.
  end_step();
}

void Snapshots::roll_back() {
  if (!due_) return;
  Reader reader(*due_);
  const auto position = reader.get<Position>();
  const auto seed = reader.get<std::uint64_t>();
  if (sampler_) sampler_->resume(seed, position);
  std::ranges::copy(decode_rules(reader.get_text(), rules_.size()), rules_.begin());
  if (const auto count = reader.get<std::size_t>(); count != tracked_.size())
    fail("the job's workers track ", count, " things and this one ", tracked_.size(),
         "; call track() before the first batch");
  for (const Tracked& tracked : tracked_) tracked.restore(reader.get_text());
}

void Snapshots::follow_group() {
  const std::pair now(group_.rank(), group_.size());
  if (!sampler_ || std::exchange(dealt_to_, now) == now) return;
  SamplerOptions options = sampler_->options();
  options.shares.clear();
  const Position position = sampler_->position();
  *sampler_ = Sampler(now.first, now.second, sampler_->samples(), std::move(options));
  sampler_->seek(position);
}

bool Snapshots::resume() {
  if (!due_) return false;
  recovery_->take_part();
  dealt_to_ = {};  // Shares that followed the old workers' speeds must start afresh too.
  follow_group();
  roll_back();
  due_.reset();
  return true;
}

}  // namespace covey
