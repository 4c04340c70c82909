#pragma once

#include "exchange/contributions.h"
#include "exchange/factor_buffer.h"
#include "exchange/gradient_inbox.h"
#include "exchange/replicas.h"
#include "kernels/update.h"

namespace covey {

/// The memory and the transport that an exchange may use. All of it outlives the exchange.
struct ExchangeContext {
  Group group;
  std::uint64_t id;  ///< The exchange may open a window of its own under this id.
  const Arena& arena;
  const Pieces& pieces;
  const Replicas& replicas;
  const GradientInbox& inbox;
  const FactorBuffer& factors;
  const TrainingOptions& options;
  std::size_t threads;
  bool fuses;                           ///< Products may use FMA, since it rounds alike on all workers.
  std::vector<std::size_t> parameters;  ///< Those that travel through this exchange, in order.
};

/// What one thread uses while it works on a piece.
class Scratch {
 public:
  /// Returns scratch memory for the piece, with zeros in the padding after its last row. `Owner` reserves index 0.
  std::byte* room(std::size_t index, const Piece& piece);

  std::vector<kernels::Term> terms;
  std::vector<std::byte*> targets;

 private:
  std::vector<Matrix> rooms_;
};

/// One way in which parameters travel. An exchange owns their whole round trip, in the order of the methods below.
class Exchange {
 public:
  explicit Exchange(ExchangeContext context) : context_(std::move(context)), rank_(context_.group.rank()) {}
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  virtual ~Exchange() = default;

  /// This worker's gradient is in the arena, usually in the middle of a backward pass. A later call in the same step
  /// replaces an earlier one.
  virtual void send(std::size_t parameter) = 0;

  /// Collective. The workers have agreed to combine these gradients. With `overwrites`, owners will then write the
  /// result over every worker's own gradients.
  virtual void commit(const Contributions& /*from*/, bool /*overwrites*/) {}

  /// This comes before add_terms() is called for the parameter's pieces. With `comes_again`, the same pieces will be
  /// asked for once more in this step.
  virtual void prepare(const Contributions& /*from*/, std::size_t /*parameter*/, bool /*comes_again*/) {}
  /// Appends the terms whose sum is the combined gradient of a piece that this worker owns.
  /// Several threads call this method and update() at once, each with its own piece.
  virtual void add_terms(const Contributions& from, std::size_t parameter, const Piece& piece, Scratch& scratch) = 0;

  /// Updates a piece, and starts sending the result to the workers that do not compute it themselves.
  virtual void update(std::size_t parameter, const Piece& piece, const Rule& rule, const kernels::Gradient& gradient,
                      kernels::Weights weights, Scratch& scratch);
  /// This is called once the other owners' results for an updated parameter have arrived.
  virtual void receive(std::size_t /*parameter*/) {}

  /// Forgets what it has kept from earlier steps, since the weights were replaced or a batch was rejected.
  virtual void reset() {}

 protected:
  ExchangeContext context_;
  int rank_;
};

}  // namespace covey
