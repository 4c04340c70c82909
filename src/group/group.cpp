#include "covey/group.h"

#include <array>

#include "base/log.h"
#include "group/communicator.h"
#include "group/forks.h"

namespace covey {

Work::Work(std::shared_ptr<Communicator> communicator, std::shared_ptr<net::Operation> operation)
    : communicator_(std::move(communicator)), operation_(std::move(operation)) {}

Work& Work::operator=(Work&& other) noexcept {
  const Work previous(std::move(*this));
  communicator_ = std::move(other.communicator_);
  operation_ = std::move(other.operation_);
  return *this;
}

Work::~Work() {
  if (!operation_ || communicator_->engine().is_forked_copy()) return;
  try {
    // While an exception unwinds, the other ranks may never make this call.
    if (std::uncaught_exceptions() > 0 && !done()) communicator_->engine().abort("an exception ended a call early");
    if (communicator_->engine().usable()) wait();
  } catch (const std::exception& error) {
    log(error.what());
  }
}

void Work::wait() {
  if (!operation_) return;
  refuse_inherited_group(communicator_->engine(), communicator_->size());
  communicator_->engine().wait(*operation_);
}

bool Work::done() const { return !operation_ || communicator_->engine().is_done(*operation_); }

Group::Group(std::shared_ptr<Communicator> communicator) : communicator_(std::move(communicator)) {}

int Group::rank() const { return communicator_->rank(); }
int Group::size() const { return communicator_->size(); }
Role Group::role() const { return communicator_->role(); }

void Group::all_reduce(Buffer values, Op op) const {
  communicator_->run_forgiving(communicator_->all_reduce(values, op), values);
}
void Group::reduce_scatter(Buffer input, Buffer output, Op op) const {
  communicator_->run(communicator_->reduce_scatter(input, output, op));
}
void Group::all_gather(Buffer input, Buffer output) const {
  communicator_->run(communicator_->all_gather(input, output));
}
void Group::broadcast(Buffer values, int root) const { communicator_->run(communicator_->broadcast(values, root)); }
void Group::all_to_all(Buffer input, Buffer output) const {
  communicator_->run(communicator_->all_to_all(input, output));
}
void Group::barrier() const { communicator_->run_forgiving(communicator_->barrier()); }
void Group::send(Buffer values, int to, int tag) const { communicator_->run(communicator_->send(values, to, tag)); }
void Group::receive(Buffer values, int from, int tag) const {
  communicator_->run(communicator_->receive(values, from, tag));
}

Work Group::all_reduce_async(Buffer values, Op op) const {
  return communicator_->start(communicator_->all_reduce(values, op));
}
Work Group::reduce_scatter_async(Buffer input, Buffer output, Op op) const {
  return communicator_->start(communicator_->reduce_scatter(input, output, op));
}
Work Group::all_gather_async(Buffer input, Buffer output) const {
  return communicator_->start(communicator_->all_gather(input, output));
}
Work Group::broadcast_async(Buffer values, int root) const {
  return communicator_->start(communicator_->broadcast(values, root));
}
Work Group::all_to_all_async(Buffer input, Buffer output) const {
  return communicator_->start(communicator_->all_to_all(input, output));
}
Work Group::barrier_async() const { return communicator_->start(communicator_->barrier()); }
Work Group::send_async(Buffer values, int to, int tag) const {
  return communicator_->start(communicator_->send(values, to, tag));
}
Work Group::receive_async(Buffer values, int from, int tag) const {
  return communicator_->start(communicator_->receive(values, from, tag));
}

Group Group::subgroup(const std::vector<int>& ranks) const { return Group(communicator_->subgroup(ranks)); }

Group Group::split(int color) const {
  std::array own = {color};
  std::vector<int> colors(size());
  all_gather(own, colors);
  std::vector<int> ranks;
  for (int member = 0; member < size(); ++member) {
    if (colors[member] == color) ranks.push_back(member);
  }
  return subgroup(ranks);
}

void Group::abort(const std::string& reason) const {
  refuse_inherited_group(communicator_->engine(), size());
  communicator_->engine().abort(reason);
}

void Group::close() const { communicator_->close(); }

}  // namespace covey
