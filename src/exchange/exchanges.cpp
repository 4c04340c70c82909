#include "exchange/exchanges.h"

#include "exchange/compression.h"
#include "exchange/factors.h"

namespace covey {
namespace {

template <class Kind>
std::unique_ptr<Exchange> make(ExchangeContext context) {
  return std::make_unique<Kind>(std::move(context));
}

}  // namespace

Exchanges::Exchanges(const ExchangeContext& context, const plan::Model& model, const plan::Plan& plan)
    : by_parameter_(model.size()) {
  // Each exchange takes those of the remaining parameters that it is chosen for.
  const auto add = [&](MakeExchange* make_exchange, const auto& is_chosen) {
    ExchangeContext own = context;
    for (std::size_t parameter = 0; parameter < model.size(); ++parameter) {
      if (by_parameter_[parameter] == nullptr && is_chosen(parameter)) own.parameters.push_back(parameter);
    }
    if (own.parameters.empty()) return;
    Exchange* const exchange = all_.emplace_back(make_exchange(own)).get();
    for (const std::size_t parameter : own.parameters) by_parameter_[parameter] = exchange;
  };
  add(kind_of(context.options.compression).make, [&](std::size_t index) { return plan.compresses(model, index); });
  add(make<FactorExchange>,
      [&](std::size_t index) { return context.pieces.holdings[index].factors != Holding::Factors::none; });
  add(make<DenseExchange>, [](std::size_t) { return true; });
}

void Exchanges::commit(const Contributions& from, bool overwrites) const {
  for (const auto& exchange : all_) exchange->commit(from, overwrites);
}

void Exchanges::reset() const {
  for (const auto& exchange : all_) exchange->reset();
}

}  // namespace covey
