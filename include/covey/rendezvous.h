#pragma once

#include <string>
#include <vector>

namespace covey {

/// How one rank can be reached.
struct Card {
  std::string bytes;
  std::string seen_at;  ///< A numeric address that is known to lead to that rank, or empty.
};

/// The way in which ranks first swap addresses and the job's key. Covey has its own; a store or MPI can replace it.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;
  /// The job's secret, the same on every rank. With an empty one, Covey listens on loopback only.
  virtual std::string key() = 0;
  /// Gives this rank's card to all ranks and returns everyone's, by rank.
  virtual std::vector<Card> exchange(const std::string& card) = 0;
};

}  // namespace covey
