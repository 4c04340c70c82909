#pragma once

#include <span>

#include "cluster/records.h"
#include "store/cache.h"

namespace covey::cluster {

/// The cluster's nodes, and the resources that are still free on each.
class Floor {
 public:
  Floor(std::vector<Node> nodes, std::span<const Job> jobs);

  [[nodiscard]] const std::vector<Node>& nodes() const { return nodes_; }
  [[nodiscard]] Resources free_on(const Node& node) const;
  [[nodiscard]] bool has_room(const Node& node, const Request& request) const;
  [[nodiscard]] std::string address_of(const Node& node) const;
  /// Returns null if the task's node is gone, or its agent has restarted.
  [[nodiscard]] const Node* node_of(const Task& task) const;
  /// Returns the node on the same host as the Ignite node `holder`, or null if there is none.
  [[nodiscard]] const Node* beside(const store::ignite::Holder& holder, const Request& request) const;

  /// Places the task on `node` if that is given. Otherwise it prefers the node with the fewest of the job's tasks, and
  /// then the one with the most room. Returns false if the task does not fit.
  bool place(Job& job, Task& task, double now, const Node* node = nullptr);

 private:
  void take(const Request& request, const Task& task);

  std::vector<Node> nodes_;
  std::map<std::string, Resources> used_;
  std::multimap<std::string, int> used_gpus_;
};

}  // namespace covey::cluster
