#pragma once

#include <span>

#include "cluster/records.h"
#include "store/cache.h"

namespace covey::cluster {

/// The nodes, and what is left of them.
class Floor {
 public:
  Floor(std::vector<Node> nodes, std::span<const Job> jobs);

  [[nodiscard]] const std::vector<Node>& nodes() const { return nodes_; }
  [[nodiscard]] Resources free_on(const Node& node) const;
  [[nodiscard]] bool has_room(const Node& node, const Request& request) const;
  [[nodiscard]] std::string address_of(const Node& node) const;
  /// Null if the node is gone, or its agent has been started again.
  [[nodiscard]] const Node* node_of(const Task& task) const;
  /// The one on the same host as that node of Ignite; null if there is none.
  [[nodiscard]] const Node* beside(const store::ignite::Holder& holder, const Request& request) const;

  /// On `node`; or else where the job has the fewest tasks, and then where most is free. False if it does not fit.
  bool place(Job& job, Task& task, double now, const Node* node = nullptr);

 private:
  void take(const Request& request, const Task& task);

  std::vector<Node> nodes_;
  std::map<std::string, Resources> used_;
  std::multimap<std::string, int> used_gpus_;
};

}  // namespace covey::cluster
