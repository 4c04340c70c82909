#include <cmath>
#include <numeric>

#include "step/owner.h"
#include "step/owners.h"

namespace covey {
namespace {

class PeerOwners final : public Owners {
 public:
  PeerOwners(Worker& worker, bool overlap_forward)
      : worker_(worker),
        arena_(worker.arena),
        owner_(worker),
        overlap_forward_(overlap_forward),
        neighbours_(worker.group.subgroup(worker.replicas.near_ranks())),
        squares_(worker.group.size()) {}

  void send(std::size_t parameter) override { worker_.now().exchanges.of(parameter).send(parameter); }

  void publish_gradients(const Contributions& from) override {
    worker_.now().exchanges.commit(from, true);
    for (std::size_t parameter = 0; parameter < arena_.size(); ++parameter) {
      if (from.is_used(parameter)) owner_.publish_gradient(from, parameter);
    }
    worker_.fence();
  }

  void commit(const Contributions& from) override { worker_.now().exchanges.commit(from, false); }

  double gradient_norm(const Contributions& from, std::span<const Rule> rules) override {
    std::array own = {0.0};
    for (std::size_t parameter = 0; parameter < arena_.size(); ++parameter) {
      if (is_updated(from, rules, parameter)) own[0] += owner_.squared_norm(from, parameter);
    }
    worker_.fence(own, squares_);
    return std::sqrt(std::accumulate(squares_.begin(), squares_.end(), 0.0));
  }

  void update(const Contributions& from, std::span<const Rule> rules, double scale) override {
    constexpr std::size_t kStages = 16;
    Communicator& communicator = *worker_.communicator;
    const bool overlap = overlap_forward_ && worker_.replicas.any_far();
    const double began = thread_seconds();  // Wall time would also count the sending of the new weights.
    net::Regions& regions = communicator.engine().regions();
    regions.synchronise();
    std::size_t first = 0;
    for (std::size_t parameter = 0; parameter < arena_.size(); ++parameter) {
      if (is_updated(from, rules, parameter)) {
        owner_.update(from, parameter, rules[parameter], scale);
        regions.synchronise();
      }
      const std::size_t staged = arena_.offsets()[parameter + 1] - arena_.offsets()[first];
      if (overlap && (staged > arena_.bytes() / kStages || parameter + 1 == arena_.size())) {
        worker_.arrivals.expect(first, communicator.start(communicator.fence(worker_.number)));
        first = parameter + 1;
      }
    }
    update_seconds_ = thread_seconds() - began;
    // Neighbours read this worker's gradients in place, so they must be done before it may write new ones.
    overlap ? neighbours_.barrier() : worker_.fence();
    for (std::size_t parameter = 0; parameter < arena_.size(); ++parameter) {
      if (is_updated(from, rules, parameter)) worker_.now().exchanges.of(parameter).receive(parameter);
    }
  }

  void reset() override { worker_.now().exchanges.reset(); }
  OptimizerState& state() override { return worker_.now().state; }
  [[nodiscard]] double update_seconds() const override { return update_seconds_; }

 private:
  Worker& worker_;
  const Arena& arena_;
  Owner owner_;
  bool overlap_forward_;
  Group neighbours_;
  std::vector<double> squares_;
  double update_seconds_ = 0;
};

}  // namespace

std::unique_ptr<Owners> make_peer_owners(Worker& worker, bool overlap_forward) {
  return std::make_unique<PeerOwners>(worker, overlap_forward);
}

}  // namespace covey
