#pragma once

#include "exchange/dense.h"

namespace covey {

/// Sufficient factors: each owner rebuilds its rows of a layer's gradient from all workers' inputs and output
/// gradients, which the layers put in the `FactorBuffer`. Any other part of the gradient travels as it is.
class FactorExchange final : public DenseExchange {
 public:
  using DenseExchange::DenseExchange;

  void prepare(const Contributions& from, std::size_t parameter, bool comes_again) override;
  void add_terms(const Contributions& from, std::size_t parameter, const Piece& piece, Scratch& scratch) override;

 private:
  std::optional<kernels::Product> product_;  // It is empty if the result is in `kept_` already.
  // A norm needs the products before the update does, so they are kept in between.
  std::shared_ptr<net::Memory> kept_;
  std::vector<bool> is_kept_ = std::vector<bool>(context_.arena.size());
  bool uses_kept_ = false;
};

}  // namespace covey
