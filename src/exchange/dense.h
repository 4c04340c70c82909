#pragma once

#include "exchange/replicas.h"

namespace covey {

/// How one parameter's gradient gets from every worker to the owners of its pieces.
class GradientExchange {
 public:
  virtual ~GradientExchange() = default;
  /// Starts making this worker's gradient available. A later offer in the same step replaces an earlier one.
  virtual void offer(std::size_t parameter) = 0;
  /// What `rank` offered for a piece that this worker owns. Valid between the reports and the end of the step.
  /// Only an exchange that ends in this worker's own memory has that.
  virtual const std::byte* offered(int rank, std::size_t parameter, const Piece& piece);
};

/// Each owner's inbox has a place for every sender's part of each of its pieces. Keeping them apart until the update
/// lets the sum have a fixed order, and weights that are known only then.
class GradientInbox {
 public:
  GradientInbox(std::shared_ptr<Communicator> communicator, std::uint64_t id, const Pieces& pieces);
  GradientInbox(const GradientInbox&) = delete;
  GradientInbox& operator=(const GradientInbox&) = delete;
  ~GradientInbox();

  /// Room in which to prepare what goes to the piece's owner.
  [[nodiscard]] std::byte* draft(const Piece& piece) const;
  /// `bytes` must stay as they are until the reports.
  void post(const Piece& piece, std::span<const std::byte> bytes) const;
  [[nodiscard]] const std::byte* received(int sender, const Piece& piece) const;
  [[nodiscard]] const std::shared_ptr<Communicator>& communicator() const { return communicator_; }

 private:
  [[nodiscard]] std::size_t place_in_inbox(int sender, const Piece& piece) const;

  std::shared_ptr<Communicator> communicator_;
  std::uint64_t id_;
  const Pieces& pieces_;
  std::vector<std::size_t> drafts_begin_;
  std::shared_ptr<net::Memory> inbox_;
  std::shared_ptr<net::Memory> drafts_;
};

/// Sends the gradient itself. The owner of a slice reads a neighbour's in place.
class DenseExchange final : public GradientExchange {
 public:
  DenseExchange(const Arena& arena, const Pieces& pieces, const Replicas& replicas, const GradientInbox& mail)
      : rank_(mail.communicator()->rank()), arena_(arena), pieces_(pieces), replicas_(replicas), mail_(mail) {}

  void offer(std::size_t parameter) override;
  const std::byte* offered(int rank, std::size_t parameter, const Piece& piece) override;

 private:
  [[nodiscard]] bool read_in_place(int other, std::size_t parameter) const;

  int rank_;
  const Arena& arena_;
  const Pieces& pieces_;
  const Replicas& replicas_;
  const GradientInbox& mail_;
};

/// Copies the rows of a split parameter's piece out of its whole gradient in the arena.
void copy_piece_out(const Arena& arena, const Pieces& pieces, std::size_t parameter, const Piece& piece, std::byte* to);

}  // namespace covey
