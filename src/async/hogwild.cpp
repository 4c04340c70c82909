#include "async/asynchronous.h"
#include "base/bytes.h"

namespace covey {
namespace {

// Every worker steps by itself, on weights that all share. A server with no model only passes on a request to stop.
class Hogwild final : public Asynchronous {
 public:
  Hogwild(const Group& group, const ModelDescription& model, const Configuration& options)
      : Asynchronous(group, model, options, {.saves_own_weights = true}) {}

  void connect() {
    use(groups_.open({}, server::Presence::of(groups_.group).servers_beside(groups_.group, std::array{0})));
  }

 private:
  [[nodiscard]] std::vector<Rule> server_rules() const override { return {}; }
  void exchange(StepResult& /*result*/) override {}
  void wake() override {}
  void adopt_weights() override {}
};

}  // namespace

std::unique_ptr<Resumable> make_hogwild(const Group& group, const ModelDescription& model,
                                        const Configuration& options) {
  Communicator& communicator = *group.communicator();
  const std::vector<int>& islands = communicator.topology().islands;
  if (const auto other = std::ranges::find_if(islands, [&](int island) { return island != islands[0]; });
      other != islands.end()) {
    fail("hogwild needs all workers in one host's memory, and ",
         communicator.name(static_cast<int>(other - islands.begin())), " shares none with ", communicator.name(0),
         "; use distributed-hogwild");
  }
  const std::uint64_t id = mix(mix(communicator.context(), communicator.next_optimizer()), 0);
  net::Regions& regions = communicator.engine().regions();
  ModelDescription shared = model;
  if (group.rank() == 0) {
    if (!shared.shared_weights) shared.shared_weights = Arena(model.parameters).memory(Arena::weights);
    for (int rank = 1; rank < group.size(); ++rank)
      regions.offer(communicator.job_rank(rank), id, *shared.shared_weights);
  } else {
    const auto attached = regions.attach(communicator.job_rank(0), id, Arena::bytes_for(model.parameters));
    // The framework's tensors may point into an arena already, as in an elastic job.
    if (shared.shared_weights) shared.shared_weights->become(*attached);
    if (!shared.shared_weights) shared.shared_weights = attached;
  }
  auto strategy = std::make_unique<Hogwild>(group, shared, options);
  strategy->connect();
  return strategy;
}

}  // namespace covey
