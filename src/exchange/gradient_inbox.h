#pragma once

#include "group/communicator.h"
#include "state/slices.h"

namespace covey {

/// Each owner's inbox has a place for every sender's part of each of its pieces. Keeping them apart until the update
/// lets the sum have a fixed order, and weights that are known only then.
class GradientInbox {
 public:
  GradientInbox(std::shared_ptr<Communicator> communicator, std::uint64_t id, const Pieces& pieces);
  GradientInbox(const GradientInbox&) = delete;
  GradientInbox& operator=(const GradientInbox&) = delete;
  ~GradientInbox();

  /// Returns memory in which to prepare the message for the piece's owner.
  [[nodiscard]] std::byte* draft(const Piece& piece) const;
  /// `bytes` must stay unchanged until the reports have been swapped.
  void post(const Piece& piece, std::span<const std::byte> bytes) const;
  [[nodiscard]] const std::byte* received(int sender, const Piece& piece) const;
  /// Gives back the memory, between two steps.
  void release() const { inbox_->release(0, inbox_->size()); }

 private:
  [[nodiscard]] std::size_t place_in_inbox(int sender, const Piece& piece) const;

  std::shared_ptr<Communicator> communicator_;
  std::uint64_t id_;
  const Pieces& pieces_;
  std::vector<std::size_t> drafts_begin_;
  std::shared_ptr<net::Memory> inbox_;
  std::shared_ptr<net::Memory> drafts_;
};

}  // namespace covey
