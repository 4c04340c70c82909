#include "covey/sampler.h"

#include <numeric>

#include "base/bytes.h"
#include "plan/shares.h"

namespace covey {
namespace {

// Checkpoints store only the seed, so this order is part of their format; std::shuffle's differs between libraries.
std::vector<std::int64_t> permutation(std::int64_t samples, std::uint64_t seed, std::int64_t epoch) {
  std::vector<std::int64_t> order(samples);
  std::iota(order.begin(), order.end(), 0);
  const std::uint64_t stream = mix(mix(1, seed), epoch);
  for (std::size_t left = order.size(); left > 1; --left) std::swap(order[left - 1], order[mix(stream, left) % left]);
  return order;
}

// How many of the first `count` samples of an epoch are that worker's. It never falls as `count` rises.
std::int64_t taken_from(std::span<const std::int64_t> parts, int rank, std::int64_t count) {
  std::int64_t left = std::accumulate(parts.begin(), parts.end(), std::int64_t{0});
  for (int other = 0;; left -= parts[other++]) {
    const auto taken = left == 0 ? 0 : static_cast<std::int64_t>(static_cast<__int128>(count) * parts[other] / left);
    if (other == rank) return taken;
    count -= taken;
  }
}

}  // namespace

Sampler::Sampler(int rank, int size, std::int64_t samples, SamplerOptions options)
    : rank_(rank), samples_(samples), options_(std::move(options)), fixed_(!options_.shares.empty()) {
  if (options_.batch_size < 1) fail("batch_size is ", options_.batch_size, "; it must be 1 or more");
  if (options_.multiple_of < 1 || options_.batch_size % options_.multiple_of != 0)
    fail("multiple_of is ", options_.multiple_of, "; it must divide batch_size, which is ", options_.batch_size);
  if (options_.multiple_of > 1 && !options_.parts.empty())
    fail("multiple_of cannot be used when each worker has its own part of the data set");
  if (samples < 0 || rank < 0 || rank >= size)
    fail("cannot make a sampler for rank ", rank, " of ", size, " on ", samples, " samples");
  if (const auto& parts = options_.parts; !parts.empty()) {
    if (std::ssize(parts) != size || std::ranges::min(parts) < 0 ||
        std::accumulate(parts.begin(), parts.end(), std::int64_t{0}) != samples)
      fail("parts of [", join(parts), "] samples are not those of ", size, " workers in a data set of ", samples);
    options_.shares.assign(parts.begin(), parts.end());
    if (samples == 0) options_.shares.clear();
    fixed_ = true;
  }
  if (options_.own_data) {
    options_.shares.assign(size, 0);
    options_.shares[rank] = 1;
    fixed_ = true;
  }
  options_.shares = normalise_shares(options_.shares, size);
  shares_[{}] = options_.shares;
}

void Sampler::reshare(Position from, std::vector<double> shares) {
  if (from < dealt_) fail("the shares of a batch cannot change once it has been handed out");
  shares_[from] = normalise_shares(shares, static_cast<int>(options_.shares.size()));
  while (shares_.size() > 2 && std::next(shares_.begin(), 2)->first.epoch < from.epoch - 1) {
    shares_.erase(std::next(shares_.begin()));
  }
}

std::optional<Share> Sampler::at(Position position) {
  const std::int64_t total = std::min(options_.batch_size, samples_ - position.offset);
  if (total <= 0 || (options_.drop_last && total < options_.batch_size)) return std::nullopt;
  if (options_.shuffle && order_epoch_ != position.epoch) {
    order_ = permutation(options_.parts.empty() ? samples_ : options_.parts[rank_], options_.seed, position.epoch);
    order_epoch_ = position.epoch;
  }
  Share share{.total = total};
  dealt_ = std::max(dealt_, {position.epoch, position.offset + 1});
  const std::vector<double>& shares = std::prev(shares_.upper_bound(std::max(position, {})))->second;
  const std::int64_t unit = options_.multiple_of;
  const auto [first_unit, last_unit] = share_range(shares, rank_, (total + unit - 1) / unit);
  std::int64_t first = std::min(first_unit * unit, total);
  std::int64_t last = std::min(last_unit * unit, total);
  first = options_.parts.empty() ? position.offset + first : taken_from(options_.parts, rank_, position.offset);
  last = options_.parts.empty() ? position.offset + last : taken_from(options_.parts, rank_, position.offset + total);
  for (std::int64_t i = first; i < last; ++i) share.indices.push_back(options_.shuffle ? order_.at(i) : i);
  return share;
}

std::optional<Share> Sampler::next() {
  auto share = at(position_);
  position_ = share ? Position{position_.epoch, position_.offset + share->total} : Position{position_.epoch + 1, 0};
  return share;
}

void Sampler::seek(Position position) {
  if (position.epoch < 0 || position.offset < 0 || position.offset > samples_) {
    fail("sample ", position.offset, " of epoch ", position.epoch, " is outside a data set of ", samples_);
  }
  position_ = position;
}

void Sampler::resume(std::uint64_t seed, Position position) {
  seek(position);
  options_.seed = seed;
  order_epoch_ = -1;
}

std::int64_t Sampler::batches_per_epoch() const {
  return samples_ / options_.batch_size + (!options_.drop_last && samples_ % options_.batch_size != 0 ? 1 : 0);
}

}  // namespace covey
