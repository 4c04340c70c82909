#pragma once

#include "covey/training.h"
#include "exchange/dense.h"

namespace covey {

/// Sends gradients to the owners, and the weights' changes back, in a lossy form. Each sender keeps what the form
/// dropped, its *error*, and adds it to what it sends next. Owners sum in float32.
class CompressedExchange final : public GradientExchange {
 public:
  CompressedExchange(Compression form, std::uint64_t id, const Arena& arena, const Pieces& pieces,
                     const GradientInbox& mail);
  CompressedExchange(const CompressedExchange&) = delete;
  CompressedExchange& operator=(const CompressedExchange&) = delete;
  ~CompressedExchange() override;

  void offer(std::size_t parameter) override;
  const std::byte* offered(int rank, std::size_t parameter, const Piece& piece) override;
  /// The last offer has been used, so its error now counts.
  void commit(std::size_t parameter);

  void forget_residuals() { residuals_ = net::Memory::make_private(arena_.bytes()); }

  /// For an owner that has updated a piece from `before`. It takes the same lossy change as the others will.
  void publish(const Piece& piece, const std::byte* before);
  /// Once the other owners' changes have arrived.
  void take_changes(std::size_t parameter);

 private:
  [[nodiscard]] float* error_of(const Piece& piece) const;
  [[nodiscard]] float* room(int rank) const;

  Compression form_;
  std::uint64_t id_;
  Communicator& communicator_;
  const Arena& arena_;
  const Pieces& pieces_;
  const GradientInbox& mail_;
  std::shared_ptr<net::Memory> residuals_;  // Of weights where this rank is the owner, and of gradients elsewhere.
  std::shared_ptr<net::Memory> changes_;
  std::shared_ptr<net::Memory> rooms_;  // One piece for each rank.
};

}  // namespace covey
