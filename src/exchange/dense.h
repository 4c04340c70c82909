#pragma once

#include "exchange/exchange.h"

namespace covey {

/// Sends the dense gradient to the owners of its pieces. An owner on the same host reads a slice of it in place.
class DenseExchange : public Exchange {
 public:
  using Exchange::Exchange;

  void send(std::size_t parameter) override;
  void add_terms(const Contributions& from, std::size_t parameter, const Piece& piece, Scratch& scratch) override;

 private:
  [[nodiscard]] bool reads_in_place(int other, std::size_t parameter) const;
  [[nodiscard]] const std::byte* sent_by(int rank, std::size_t parameter, const Piece& piece) const;
};

}  // namespace covey
