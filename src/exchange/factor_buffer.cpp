#include "exchange/factor_buffer.h"

#include <map>

#include "base/bytes.h"
#include "kernels/bounds.h"

namespace covey {
namespace {

// Two tables take turns, since a worker may send its next one while another still reads the last.
constexpr std::size_t kTableBytes = 2 * kMiB;

}  // namespace

FactorBuffer::FactorBuffer(std::shared_ptr<Communicator> communicator, std::uint64_t id, const Arena& arena,
                           const Pieces& pieces)
    : communicator_(std::move(communicator)),
      id_(id),
      arena_(arena),
      pieces_(pieces),
      counted_(arena.size()),
      finite_(communicator_->size(), true) {
  static_assert(sizeof(std::uint64_t) + kMaxEntries * sizeof(Line) <= kTableBytes);
  if (std::ranges::all_of(pieces.holdings,
                          [](const Holding& holding) { return holding.factors == Holding::Factors::none; }))
    return;
  for (int rank = 0; rank < communicator_->size(); ++rank) {
    books_.push_back(net::Memory::make_private(2 * kTableBytes + std::max(kLeastCapacity, arena.bytes())));
    if (rank == communicator_->rank()) continue;
    communicator_->engine().with_router([&](net::Router& router) { router.open_window(mix(id_, rank), books_[rank]); });
  }
}

FactorBuffer::~FactorBuffer() {
  communicator_->engine().with_router([&](net::Router& router) {
    for (std::size_t rank = 0; rank < books_.size(); ++rank) router.close_window(mix(id_, rank));
  });
}

std::optional<Matrix> FactorBuffer::reserve(std::size_t rows, std::size_t columns, DType dtype) {
  const auto& book = books_.at(communicator_->rank());
  const std::size_t bytes = round_up(rows * columns * size_of(dtype), kCacheLine);
  std::erase_if(leases_, [](const Lease& lease) { return lease.keeper.expired(); });
  std::size_t offset = 2 * kTableBytes;
  auto next = leases_.begin();
  for (; next != leases_.end() && next->offset < offset + bytes; ++next) offset = next->offset + next->bytes;
  const bool table_is_full = passes_.size() + held_.size() + 2 * (books_.size() + 1) > kMaxEntries;
  if (bytes > book->size() - offset || table_is_full) return std::nullopt;
  Matrix room{book->data() + offset, rows, columns, dtype, std::make_shared<std::shared_ptr<net::Memory>>(book)};
  leases_.insert(next, {offset, bytes, room.keeper});
  return room;
}

void FactorBuffer::put(int rank, std::span<const std::byte> bytes) const {
  const int own = communicator_->rank();
  if (rank == own) return;
  communicator_->engine().with_router([&](net::Router& router) {
    router.put(communicator_->job_rank(rank), mix(id_, own), bytes.data() - books_[own]->data(), bytes);
  });
}

void FactorBuffer::send(std::size_t parameter, const Matrix& reserved) const {
  const Holding& holding = pieces_.holdings[parameter];
  const int own = communicator_->rank();
  for (int distance = 1; distance < communicator_->size(); ++distance) {
    const int rank = (own + distance) % communicator_->size();
    if (holding.block(rank) == holding.block(own) && holding.block(own).count() > 0) put(rank, reserved.span());
  }
}

void FactorBuffer::open_pass(std::size_t parameter, std::uint64_t number) {
  passes_.push_back({.parameter = static_cast<std::uint32_t>(parameter),
                     .origin = communicator_->rank(),
                     .number = number,
                     .scale = 1});
}

void FactorBuffer::hold(std::size_t parameter, int origin, std::uint64_t number, Matrix left, Matrix right) {
  if (left.count() == 0 || right.count() == 0) return;
  const std::byte* const book = books_[communicator_->rank()]->data();
  const Line line{.parameter = static_cast<std::uint32_t>(parameter),
                  .origin = origin,
                  .number = number,
                  .rows = left.rows,
                  .left = static_cast<std::uint64_t>(left.data - book),
                  .right = static_cast<std::uint64_t>(right.data - book),
                  .is_term = 1,
                  .finite = kernels::bounds_product({left.data, left.count(), left.dtype},
                                                    {right.data, right.count(), right.dtype})};
  held_.push_back({line, std::move(left), std::move(right)});
}

void FactorBuffer::scale_passes(std::size_t parameter, double ratio) {
  if (ratio == 0) return drop_passes(parameter);
  for (Line& pass : passes_) pass.scale *= pass.parameter == parameter ? ratio : 1;
}

void FactorBuffer::drop_passes(std::size_t parameter) {
  if (std::erase_if(passes_, [&](const Line& pass) { return pass.parameter == parameter; }) == 0) return;
  std::erase_if(held_, [&](const Held& term) {
    return term.line.parameter == parameter && term.line.origin == communicator_->rank();
  });
}

std::uint64_t FactorBuffer::oldest_split_pass(std::uint64_t otherwise) const {
  const auto found =
      std::ranges::find_if(passes_, [&](const Line& pass) { return pieces_.holdings[pass.parameter].is_split(); });
  return found == passes_.end() ? otherwise : found->number;
}

void FactorBuffer::forget_split_passes(int origin, std::uint64_t before) {
  std::erase_if(held_, [&](const Held& term) {
    return term.line.origin == origin && term.line.number < before && pieces_.holdings[term.line.parameter].is_split();
  });
}

std::vector<kernels::Factors> FactorBuffer::own_factors(std::size_t parameter) const {
  std::vector<kernels::Factors> result;
  for (const Held& term : held_) {
    if (term.line.parameter != parameter) continue;
    const auto pass = std::ranges::find_if(
        passes_, [&](const Line& line) { return line.parameter == parameter && line.number == term.line.number; });
    result.push_back({term.left, term.right, pass->scale});
  }
  return result;
}

std::size_t FactorBuffer::table_offset() const { return tables_ % 2 * kTableBytes; }

void FactorBuffer::publish_table() {
  if (books_.empty()) return;
  ++tables_;
  Writer table;
  table.put<std::uint64_t>(passes_.size() + held_.size());
  for (const Line& pass : passes_) table.put(pass);
  for (const Held& term : held_) table.put(term.line);
  const std::span place(books_[communicator_->rank()]->data() + table_offset(), table.bytes().size());
  std::memcpy(place.data(), table.bytes().data(), place.size());
  for (int rank = 0; rank < communicator_->size(); ++rank) put(rank, place);
}

std::span<const FactorBuffer::Line> FactorBuffer::table_of(int rank) const {
  const std::byte* const table = books_[rank]->data() + table_offset();
  const auto count = Reader(as_text({table, kTableBytes})).get<std::uint64_t>();
  if (count > kMaxEntries) fail(communicator_->name(rank), " sent a table of ", count, " factors");
  return {reinterpret_cast<const Line*>(table + sizeof count), count};
}

kernels::Factors FactorBuffer::locate(int holder, const Line& term) const {
  const Holding& holding = pieces_.holdings[term.parameter];
  const Block block = holding.block(holder);
  const DType dtype = arena_.parameter(term.parameter).dtype;
  const auto matrix = [&](std::size_t offset, std::size_t columns, DType type) {
    const std::size_t size = books_[holder]->size();
    if (offset > size || offset % size_of(type) != 0 || term.rows > (size - offset) / (columns * size_of(type))) {
      fail(communicator_->name(holder), " sent factors that lie outside its buffer");
    }
    return Matrix{books_[holder]->data() + offset, term.rows, columns, type};
  };
  const bool numbered = holding.factors == Holding::Factors::numbered_rows;
  return {numbered ? matrix(term.left, 1, DType::int64) : matrix(term.left, block.rows, dtype),
          matrix(term.right, block.columns, dtype)};
}

void FactorBuffer::read_tables() {
  if (books_.empty()) return;
  using Key = std::tuple<std::uint32_t, int, std::uint64_t>;
  std::map<Key, double> scales;
  for (int rank = 0; rank < communicator_->size(); ++rank) {
    for (const Line& line : table_of(rank)) {
      if (line.is_term == 0) scales[{line.parameter, rank, line.number}] = line.scale;
    }
  }
  const auto scale_of = [&](const Line& term) { return scales.find({term.parameter, term.origin, term.number}); };
  for (auto& terms : counted_) terms.clear();
  finite_.assign(finite_.size(), true);
  for (int holder = 0; holder < communicator_->size(); ++holder) {
    for (const Line& line : table_of(holder)) {
      const auto scale = scale_of(line);
      if (line.is_term == 0 || scale == scales.end()) continue;
      if (line.finite == 0) finite_[line.origin] = false;
      const Holding& holding = pieces_.holdings.at(line.parameter);
      const Block block = holding.block(holder);
      if (block != holding.block(communicator_->rank()) || block.count() == 0) continue;
      counted_[line.parameter].push_back({line.origin, locate(holder, line)});
      counted_[line.parameter].back().factors.weight = scale->second;
    }
  }
  std::erase_if(held_, [&](const Held& term) { return scale_of(term.line) == scales.end(); });
}

std::vector<kernels::Factors> FactorBuffer::factors(std::size_t parameter, std::span<const double> weights) const {
  std::vector<kernels::Factors> result;
  for (const auto& [origin, term] : counted_[parameter]) {
    if (weights[origin] != 0) result.push_back({term.left, term.right, term.weight * weights[origin]});
  }
  return result;
}

}  // namespace covey
