#include "gpu_step/gpu_exchange.h"

#include "base/log.h"
#include "kernels/codec.h"
#include "plan/shares.h"

namespace covey {
namespace {

using gpu::Gpu;
using gpu::Kernel;

std::size_t choose_slice_bytes(std::size_t bytes, std::size_t ranks) {
  constexpr std::size_t kMaxStripes = 16;
  const std::size_t stripes = ranks == 1 ? 1 : std::clamp<std::size_t>(bytes / (4 * kMiB), 1, kMaxStripes);
  return round_up(ceil_div(bytes + 1, stripes * ranks), kCacheLine);
}

// Neighbouring parts travel as one. Both ends must agree on that, so it goes by the parts and not by their addresses.
class Transfers {
 public:
  void add(const GpuExchange::Part& part, gpu::Transfer transfer) {
    const auto [found, is_first] = latest_.try_emplace({transfer.peer, transfer.sends});
    auto& [previous, index] = found->second;
    if (!is_first && previous + 1 == &part && part.adjoins_previous) {
      all_[index].bytes += transfer.bytes;
    } else {
      index = all_.size();
      all_.push_back(transfer);
    }
    previous = &part;
  }

  [[nodiscard]] const std::vector<gpu::Transfer>& all() const { return all_; }

 private:
  std::vector<gpu::Transfer> all_;
  std::map<std::pair<int, bool>, std::pair<const GpuExchange::Part*, std::size_t>> latest_;
};

}  // namespace

GpuExchange::GpuExchange(Worker& worker, Compression form)
    : worker_(worker),
      twin_(*worker.gpu),
      gpu_(twin_.gpu()),
      rank_(worker.group.rank()),
      form_(worker.group.size() > 1 ? form : Compression::none),
      slice_bytes_(choose_slice_bytes(worker.arena.bytes(), worker.group.size())),
      pieces_(worker.arena, worker.now().pieces.holdings, normalise_shares({}, worker.group.size()), slice_bytes_),
      order_(gpu::LaunchOrder::of(gpu_.driver())),
      fabric_(twin_.take_fabric()),
      is_wanted_(worker.arena.size()),
      is_offered_(worker.arena.size()) {
  constexpr std::size_t kAlignment = 16;
  const std::size_t ranks = worker.group.size();
  const std::vector<bool>& is_frozen = twin_.frozen_at_start();
  std::vector<std::size_t> plain(worker.arena.size());  // These three are bytes, by parameter.
  std::vector<std::size_t> encoded(plain.size());
  std::vector<std::size_t> inbox(plain.size());
  for (std::size_t parameter = 0; parameter < plain.size(); ++parameter) {
    std::vector<std::size_t> by_owner(ranks);
    for (const Piece& piece : pieces_.of_parameter[parameter]) {
      const std::size_t bytes = form_ == Compression::none
                                    ? piece.bytes
                                    : round_up(kernels::encoded_bytes(form_, piece.bytes / sizeof(float)), kAlignment);
      if (piece.offset >= borders_.size() * slice_bytes_ * ranks) borders_.push_back(parts_.size());
      const std::size_t previous = parts_.empty() ? parameter : parts_.back().parameter;
      const bool adjoins = previous == parameter || (!is_frozen[previous] && !is_frozen[parameter]);
      parts_.push_back({parameter, piece, encoded[parameter], bytes, by_owner[piece.owner], adjoins});
      plain[parameter] += piece.bytes;
      encoded[parameter] += bytes;
      by_owner[piece.owner] += bytes;
    }
    inbox[parameter] = by_owner[rank_];
  }
  held_ = borders_.size();
  borders_.push_back(parts_.size());
  if (!fabric_) return;
  inboxes_.assign(ranks, {gpu_, inbox, is_frozen});
  if (form_ != Compression::none) encoded_.emplace(gpu_, encoded, is_frozen);
  if (form_ != Compression::none) residuals_.emplace(gpu_, plain, is_frozen);
  for (std::size_t parameter = 0; parameter < plain.size(); ++parameter) {
    if (!is_frozen[parameter]) make_room(parameter);
  }
  queue_ = std::make_unique<gpu::NcclQueue>(worker.group, order_.unlaunched);
}

// This runs before the NCCL queue needs the memory, since the queue's thread must not allocate.
void GpuExchange::make_room(std::size_t parameter) {
  static_cast<void>(twin_.memory(Arena::gradients, parameter));
  for (int rank = 0; rank < std::ssize(inboxes_); ++rank) {
    if (rank != rank_ && inboxes_[rank].bytes(parameter) > 0) inboxes_[rank].of(parameter);
  }
  if (encoded_) encoded_->of(parameter);
  if (residuals_) residuals_->of(parameter);
}

gpu::KernelJob GpuExchange::job_on(const Part& part) const {
  const DType dtype = worker_.arena.parameter(part.parameter).dtype;
  return {.count = part.piece.bytes / size_of(dtype), .dtype = dtype};
}

std::span<const GpuExchange::Part> GpuExchange::parts_of(std::size_t stripe) const {
  return std::span(parts_).subspan(borders_[stripe], borders_[stripe + 1] - borders_[stripe]);
}

gpu::Term GpuExchange::term_of(int rank, const Part& part, double weight) {
  if (rank == rank_) return {twin_.at(Arena::gradients, part.parameter, part.piece.offset), weight};
  return {inboxes_[rank].of(part.parameter).get() + part.inbox_offset, weight, form_};
}

std::byte* GpuExchange::encoded_place(const Part& part) {
  return encoded_ ? encoded_->of(part.parameter).get() + part.encoded_offset : nullptr;
}

gpu::Term GpuExchange::encoded(const Part& part, double weight) { return {encoded_place(part), weight, form_}; }

std::byte* GpuExchange::changes_of(const Part& part) {
  if (!residuals_) return nullptr;
  return residuals_->of(part.parameter).get() + (part.piece.offset - worker_.arena.offsets()[part.parameter]);
}

bool GpuExchange::may_send_early() {
  if (order_.fabrics == 1) return true;
  if (rank_ == 0 && !std::exchange(has_told_of_holding_, true))
    log("several optimizers share a GPU, so gradients leave in step(), and not during the backward pass");
  return false;
}

void GpuExchange::send(std::size_t parameter) {
  if (!fabric_) return;
  is_offered_[parameter] = true;
  const std::vector<Piece>& pieces = pieces_.of_parameter[parameter];
  if (!pieces.empty() && pieces.back().offset >= held_ * slice_bytes_ * worker_.group.size()) is_stale_ = true;
  const auto is_there = [&](const Part& part) { return is_offered_[part.parameter] || !is_wanted_[part.parameter]; };
  while (held_ > 0 && std::ranges::all_of(parts_of(held_ - 1), is_there) && may_send_early()) release_stripe();
}

void GpuExchange::release_stripe() {
  queue_->add([this, stripe = --held_, written = gpu_.mark(Gpu::caller)] {
    gpu_.follow(Gpu::side, written);
    send_stripe(stripe);
  });
}

void GpuExchange::send_stripe(std::size_t stripe) {
  Transfers transfers;
  for (const Part& part : parts_of(stripe)) {
    if (!is_wanted_[part.parameter]) continue;
    const auto add = [&](const gpu::Term& term, int peer, bool sends) {
      transfers.add(part, {const_cast<std::byte*>(term.values), part.encoded_bytes, peer, sends});
    };
    if (part.piece.owner == rank_) {
      for (int peer = 0; peer < worker_.group.size(); ++peer) {
        if (peer != rank_) add(term_of(peer, part, 1), peer, false);
      }
      continue;
    }
    add(encoded_ ? encoded(part, 1) : term_of(rank_, part, 1), part.piece.owner, true);
    if (encoded_) encode(part, {term_of(rank_, part, 1), {changes_of(part)}});
  }
  gpu_.launch(Gpu::side, Kernel::encode, jobs_);
  fabric_->exchange(transfers.all());
}

void GpuExchange::encode(const Part& part, std::initializer_list<gpu::Term> terms) {
  gpu::KernelJob job = job_on(part);
  job.target = encoded_place(part);
  job.form = form_;
  jobs_.add(job, terms);
}

void GpuExchange::add_to(std::byte* target, const Part& part, std::initializer_list<gpu::Term> terms) {
  gpu::KernelJob job = job_on(part);
  job.target = target;
  std::vector<gpu::Term> all = {{target}};
  all.insert(all.end(), terms);
  jobs_.add(job, all);
}

void GpuExchange::finish_round() {
  while (held_ > 0) release_stripe();
  gpu_.wait_until([&] { return queue_->is_idle(); });
  held_ = borders_.size() - 1;
  is_offered_.assign(is_offered_.size(), false);
  is_stale_ = false;
}

void GpuExchange::describe(Report& own) const {
  own.news |= (held_ < borders_.size() - 1 ? kPushedEarly : 0) | (is_stale_ ? kPushedStale : 0);
}

void GpuExchange::hear(std::span<const Report> reports, std::span<const std::span<const std::uint8_t>> forms) {
  reports_ = reports;
  if (!fabric_) return;
  const auto any_has = [&](std::uint8_t flag) {
    return std::ranges::any_of(reports, [&](const Report& report) { return (report.news & flag) != 0; });
  };
  if (any_has(kPushedEarly)) finish_round();
  has_arrived_ = any_has(kPushedEarly) && !any_has(kPushedStale) && std::ranges::none_of(reports, &Report::reduced);
  has_kept_residuals_ = false;
  for (std::size_t parameter = 0; parameter < is_wanted_.size(); ++parameter) {
    if (is_wanted_[parameter] ||
        std::ranges::all_of(forms, [&](const auto& of) { return of[parameter] == kNoGradient; }))
      continue;
    make_room(parameter);
    is_wanted_[parameter] = true;
    has_arrived_ = false;
  }
  if (least_intent(reports) != Intent::finish) return;
  fabric_->finish();
  worker_.fence();  // Nobody ends NCCL while another may still be receiving.
}

void GpuExchange::deliver(const Contributions& from) {
  if (fabric_ && !from.reduced && !std::exchange(has_arrived_, true)) finish_round();
  gpu_.follow_other(Gpu::side);
  if (residuals_ && !from.reduced && !std::exchange(has_kept_residuals_, true)) keep_residuals(from);
}

void GpuExchange::keep_residuals(const Contributions& from) {
  const auto is_void = [](const Report& report) { return report.not_finite != 0 || report.reduced != 0; };
  if (std::ranges::any_of(reports_, is_void)) return;
  for (const Part& part : parts_) {
    if (part.piece.owner != rank_ && from.has_in_arena(rank_, part.parameter))
      add_to(changes_of(part), part, {term_of(rank_, part, 1), encoded(part, -1)});
  }
  gpu_.launch(Gpu::side, Kernel::combine, jobs_);
}

void GpuExchange::spread(Arena::Half half, bool is_encoded, const GpuArena::Chosen& is_new) {
  for (std::size_t stripe = 0; stripe + 1 < borders_.size(); ++stripe) {
    Transfers transfers;
    for (const Part& part : parts_of(stripe)) {
      const bool sends = part.piece.owner == rank_;
      for (int peer = 0; peer < worker_.group.size() && is_new(part.parameter); ++peer) {
        if (peer == rank_ || (!sends && peer != part.piece.owner)) continue;
        transfers.add(part, {is_encoded ? encoded_place(part) : twin_.at(half, part.parameter, part.piece.offset),
                             is_encoded ? part.encoded_bytes : part.piece.bytes, peer, sends});
      }
    }
    fabric_->exchange(transfers.all());
  }
}

void GpuExchange::publish(Arena::Half half, const GpuArena::Chosen& is_new) {
  if (encoded_ && half == Arena::weights) {
    // The owner takes the same lossy change as the others do.
    for (const Part& part : parts_) {
      if (part.piece.owner == rank_ && is_new(part.parameter)) encode(part, {{changes_of(part)}});
    }
    gpu_.launch(Gpu::side, Kernel::encode, jobs_);
    spread(half, true, is_new);
    for (const Part& part : parts_) {
      if (!is_new(part.parameter)) continue;
      add_to(twin_.at(half, part.parameter, part.piece.offset), part, {encoded(part, 1)});
      if (part.piece.owner == rank_) add_to(changes_of(part), part, {encoded(part, -1)});
    }
    gpu_.launch(Gpu::side, Kernel::combine, jobs_);
  } else if (fabric_) {
    spread(half, false, is_new);
  }
  gpu_.follow_other(Gpu::caller);
}

void GpuExchange::forget_residuals() {
  if (!residuals_) return;
  gpu::KernelJobs clearing;
  for (std::size_t parameter = 0; parameter < worker_.arena.size(); ++parameter) {
    if (residuals_->has(parameter))
      clearing.add({residuals_->of(parameter).get(), residuals_->bytes(parameter) / sizeof(float)}, {});
  }
  gpu_.launch(Gpu::caller, Kernel::combine, clearing);
}

}  // namespace covey
