#pragma once

#include "strategy/replicas.h"

namespace covey {

/// How one parameter's gradient gets from every worker to the owners of its pieces.
class GradientExchange {
 public:
  virtual ~GradientExchange() = default;
  /// Starts making this worker's gradient available. A later offer in the same step replaces an earlier one.
  virtual void offer(std::size_t parameter) = 0;
  /// What `rank` offered for a piece that this worker owns. Valid between the reports and the end of the step.
  [[nodiscard]] virtual const std::byte* offered(int rank, const Piece& piece) const = 0;
};

/// Sends the gradient itself. An owner reads a neighbour's in place; other hosts put theirs into its inbox.
/// Keeping them apart until the update lets the sum have a fixed order, and weights that are known only then.
class DenseExchange final : public GradientExchange {
 public:
  DenseExchange(std::shared_ptr<Communicator> communicator, std::uint64_t id, const Pieces& pieces,
                const Replicas& replicas);
  DenseExchange(const DenseExchange&) = delete;
  DenseExchange& operator=(const DenseExchange&) = delete;
  ~DenseExchange() override;

  void offer(std::size_t parameter) override;
  [[nodiscard]] const std::byte* offered(int rank, const Piece& piece) const override;

 private:
  [[nodiscard]] std::size_t place_in_inbox(int sender, const Piece& piece) const;

  std::shared_ptr<Communicator> communicator_;
  std::uint64_t id_;
  const Pieces& pieces_;
  const Replicas& replicas_;
  std::shared_ptr<net::Memory> inbox_;
};

}  // namespace covey
