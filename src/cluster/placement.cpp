#include "cluster/placement.h"

#include "net/address.h"

namespace covey::cluster {

Floor::Floor(std::vector<Node> nodes, std::span<const Job> jobs) : nodes_(std::move(nodes)) {
  std::ranges::sort(nodes_, {}, [](const Node& node) { return std::tie(node.name, node.id); });
  for (const Job& job : jobs) {
    for (const Task& task : job.tasks) {
      if (task.is_active()) take(job.request, task);
    }
  }
}

// Servers and evaluators mostly wait, so they reserve no resources.
void Floor::take(const Request& request, const Task& task) {
  if (!task.is_worker()) return;
  Resources& used = used_[task.life];
  used.cores += std::max(1, request.each.cores);
  used.memory_mib += request.each.memory_mib;
  used.gpus += request.each.gpus;
  for (const int gpu : task.gpus) used_gpus_.emplace(task.life, gpu);
}

Resources Floor::free_on(const Node& node) const {
  const Resources used = used_.contains(node.life) ? used_.at(node.life) : Resources();
  return {node.offered.cores - used.cores, node.offered.memory_mib - used.memory_mib, node.offered.gpus - used.gpus};
}

bool Floor::has_room(const Node& node, const Request& request) const {
  const Resources left = free_on(node);
  const Resources& each = request.each;
  return left.cores >= std::max(1, each.cores) && left.memory_mib >= each.memory_mib && left.gpus >= each.gpus;
}

const Node* Floor::node_of(const Task& task) const {
  const auto found = std::ranges::find(nodes_, task.life, &Node::life);
  return found == nodes_.end() ? nullptr : &*found;
}

const Node* Floor::beside(const store::ignite::Holder& holder, const Request& request) const {
  const auto is_local = [](const std::string& address) {
    return address.starts_with("127.") || address == "localhost";
  };
  const auto shared = [&](const Node& node) {
    return std::ranges::count_if(holder.addresses, [&](const std::string& address) {
      return address == node.name || std::ranges::count(node.addresses, address) > 0;
    });
  };
  // Hosts can have an address in common, such as that of a bridge for containers, so the most matches win.
  std::ptrdiff_t most = 0;
  for (const Node& node : nodes_) most = std::max(most, shared(node));
  if (most == 0 && !std::ranges::all_of(holder.addresses, is_local)) return nullptr;
  for (const Node& node : nodes_) {
    // Only an agent on the same host can reach a node that listens on loopback alone.
    if ((most > 0 ? shared(node) == most : node.address.empty()) && has_room(node, request)) return &node;
  }
  return nullptr;
}

// An agent on the store's own host cannot tell which address others reach it by. This picks the one that is most like
// another node's.
std::string Floor::address_of(const Node& node) const {
  if (!node.address.empty()) return node.address;
  std::string best = net::kLoopback;
  std::ptrdiff_t longest = -1;
  for (const Node& other : nodes_) {
    for (const std::string& own : other.address.empty() ? std::vector<std::string>() : node.addresses) {
      const auto alike = std::ranges::mismatch(own, other.address).in1 - own.begin();
      if (alike > std::exchange(longest, std::max(longest, alike))) best = own;
    }
  }
  return best;
}

bool Floor::place(Job& job, Task& task, double now, const Node* node) {
  const auto crowding = [&](const Node& one) {
    const auto company = std::ranges::count_if(
        job.tasks, [&](const Task& other) { return other.is_active() && other.life == one.life; });
    return std::pair(company, -free_on(one).cores);
  };
  for (const Node& other : node == nullptr ? std::span(nodes_) : std::span<Node>()) {
    const bool fits = task.is_worker() ? has_room(other, job.request) : other.offered.cores > 0;
    if (fits && (node == nullptr || crowding(other) < crowding(*node))) node = &other;
  }
  if (node == nullptr) return false;
  task.number = job.starts++;
  task.phase = Task::Phase::placed;
  task.node = node->id;
  task.life = node->life;
  task.node_name = node->name;
  task.address = address_of(*node);
  task.since = now;
  const auto [first, last] = used_gpus_.equal_range(node->life);
  for (int gpu = 0; task.is_worker() && std::ssize(task.gpus) < job.request.each.gpus; ++gpu) {
    if (std::none_of(first, last, [&](const auto& used) { return used.second == gpu; })) task.gpus.push_back(gpu);
  }
  take(job.request, task);
  if (std::ranges::count(job.nodes, node->id) == 0) job.nodes.push_back(node->id);
  return true;
}

}  // namespace covey::cluster
