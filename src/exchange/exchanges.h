#pragma once

#include "exchange/exchange.h"
#include "plan/plan.h"

namespace covey {

/// The exchange of each parameter under one plan.
class Exchanges {
 public:
  /// `context.parameters` must be empty: each exchange gets a copy with its own parameters.
  Exchanges(const ExchangeContext& context, const plan::Model& model, const plan::Plan& plan);

  [[nodiscard]] Exchange& of(std::size_t parameter) const { return *by_parameter_[parameter]; }

  /// These two call the method of that name on each exchange.
  void commit(const Contributions& from, bool overwrites) const;
  void reset() const;

 private:
  std::vector<std::unique_ptr<Exchange>> all_;
  std::vector<Exchange*> by_parameter_;
};

}  // namespace covey
