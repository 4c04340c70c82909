#include "group/communicator.h"

#include <algorithm>
#include <set>

#include "base/bytes.h"
#include "group/forks.h"

namespace covey {
namespace {

using Kind = net::Call::Kind;

// Up to here a call's time is mostly latency, so fewer rounds beat fewer bytes.
constexpr std::size_t kSmallBytes = 16 * kKiB;
// Within a host, parts stay in the cache between one rank's write and the other's read.
constexpr std::size_t kLocalPartBytes = 64 * kKiB;
constexpr std::size_t kLocalLanes = 4;

void check(std::string_view call, const Buffer& buffer) {
  if (buffer.device.type != Device::Type::cpu)
    fail(call, ": the buffer is on a GPU; copy it to the host's memory for this call");
  if (buffer.count > 0 && buffer.data == nullptr) fail(call, ": the buffer is null");
  if (reinterpret_cast<std::uintptr_t>(buffer.data) % size_of(buffer.dtype) != 0) {
    fail(call, ": the buffer is not aligned for ", name_of(buffer.dtype));
  }
  if (buffer.ready != nullptr) buffer.ready->wait();
}

// `whole` must be `blocks` times as long as `block`, and apart from it unless `block` is its block number `own`.
void check_pair(std::string_view call, const Buffer& block, const Buffer& whole, int blocks, int own) {
  check(call, block);
  check(call, whole);
  if (block.dtype != whole.dtype || block.count * blocks != whole.count) {
    fail(call, ": one buffer has ", block.count, " ", name_of(block.dtype), ", so the other must have ",
         block.count * blocks, " of that type; it has ", whole.count, " ", name_of(whole.dtype));
  }
  const std::less<> before;
  const bool overlap = before(block.begin_bytes(), whole.begin_bytes() + whole.bytes()) &&
                       before(whole.begin_bytes(), block.begin_bytes() + block.bytes());
  if (overlap && (own < 0 || block.begin_bytes() != whole.begin_bytes() + own * block.bytes())) {
    fail(call, ": the input and the output overlap");
  }
}

int divisor_for(std::string_view call, Op op, DType dtype, int size) {
  if (op == Op::mean && !is_float(dtype)) fail(call, ": mean needs a floating-point type, not ", name_of(dtype));
  return op == Op::mean ? size : 1;
}

}  // namespace

Communicator::Communicator(std::shared_ptr<net::ProgressEngine> engine, std::vector<int> members, std::uint64_t context,
                           Role role, Algorithm algorithm)
    : engine_(std::move(engine)),
      members_(std::make_shared<std::vector<int>>(std::move(members))),
      context_(context),
      role_(role),
      algorithm_(algorithm) {
  topology_.rank = static_cast<int>(std::ranges::find(*members_, engine_->rank()) - members_->begin());
  for (const int member : *members_) topology_.islands.push_back(engine_->island(member));
  islands_ = topology_.island_count();
}

Communicator::Method Communicator::choose_all_reduce(std::size_t bytes) const {
  const bool small = bytes <= kSmallBytes;
  const bool mixed = islands_ > 1 && islands_ < size();
  if (algorithm_ == Algorithm::two_level || (algorithm_ == Algorithm::automatic && mixed)) {
    return small ? Method::two_level_doubling : Method::two_level_ring;
  }
  if (algorithm_ != Algorithm::automatic) return algorithm_ == Algorithm::ring ? Method::ring : Method::doubling;
  return small ? Method::doubling : Method::ring;
}

Communicator::Prepared Communicator::all_reduce(const Buffer& values, Op op) {
  check("all_reduce", values);
  return prepare({.kind = Kind::all_reduce, .dtype = values.dtype, .op = op, .count = values.count},
                 choose_all_reduce(values.bytes()),
                 {.output = values.begin_bytes(), .divisor = divisor_for("all_reduce", op, values.dtype, size())});
}

Communicator::Prepared Communicator::reduce_scatter(const Buffer& input, const Buffer& output, Op op) {
  check_pair("reduce_scatter", output, input, size(), rank());
  return prepare({.kind = Kind::reduce_scatter, .dtype = input.dtype, .op = op, .count = output.count},
                 Method::reduce_scatter,
                 {.input = input.begin_bytes(),
                  .output = output.begin_bytes(),
                  .blocks = true,
                  .divisor = divisor_for("reduce_scatter", op, input.dtype, size())});
}

Communicator::Prepared Communicator::all_gather(const Buffer& input, const Buffer& output) {
  check_pair("all_gather", input, output, size(), rank());
  return prepare({.kind = Kind::all_gather, .dtype = input.dtype, .count = input.count},
                 input.bytes() <= kSmallBytes ? Method::direct_gather : Method::ring_gather,
                 {.input = input.begin_bytes(), .output = output.begin_bytes(), .blocks = true});
}

Communicator::Prepared Communicator::fence(int optimizer, const Buffer& input, const Buffer& output) {
  check_pair("step", input, output, size(), rank());
  return prepare({.kind = Kind::step, .root = optimizer, .count = input.bytes()}, Method::direct_gather,
                 {.input = input.begin_bytes(), .output = output.begin_bytes(), .blocks = true});
}

Communicator::Prepared Communicator::roll_call(std::size_t parameter, bool backward, const Buffer& input,
                                               const Buffer& output) {
  return prepare({.kind = Kind::split_layer,
                  .root = static_cast<std::int32_t>(2 * parameter + (backward ? 1 : 0)),
                  .count = input.bytes()},
                 Method::direct_gather, {.input = input.begin_bytes(), .output = output.begin_bytes(), .blocks = true});
}

Communicator::Prepared Communicator::broadcast(const Buffer& values, int root) {
  check("broadcast", values);
  check_rank("broadcast: root", root);
  return prepare({.kind = Kind::broadcast, .dtype = values.dtype, .root = root, .count = values.count},
                 values.bytes() <= kSmallBytes ? Method::tree : Method::chain, {.output = values.begin_bytes()}, root);
}

Communicator::Prepared Communicator::all_to_all(const Buffer& input, const Buffer& output) {
  check_pair("all_to_all", input, output, 1, -1);
  if (input.count % size() != 0) fail("all_to_all: ", input.count, " elements do not divide among ", size(), " ranks");
  return prepare({.kind = Kind::all_to_all, .dtype = input.dtype, .count = input.count / size()}, Method::all_to_all,
                 {.input = input.begin_bytes(), .output = output.begin_bytes(), .blocks = true});
}

Communicator::Prepared Communicator::barrier() { return prepare({.kind = Kind::barrier}, Method::barrier, {}); }

Communicator::Prepared Communicator::send(const Buffer& values, int to, int tag) {
  return message(values, Method::send, to, tag);
}

Communicator::Prepared Communicator::receive(const Buffer& values, int from, int tag) {
  return message(values, Method::receive, from, tag);
}

Communicator::Prepared Communicator::message(const Buffer& values, Method method, int peer, int tag) {
  const bool sends = method == Method::send;
  check(sends ? "send" : "receive", values);
  check_rank(sends ? "send: the destination" : "receive: the source", peer);
  if (peer == rank()) fail("rank ", peer, " cannot send to or receive from itself");
  Prepared operation = prepare({.kind = Kind::message, .dtype = values.dtype, .count = values.count}, method,
                               {.output = values.begin_bytes()}, peer);
  const std::scoped_lock lock(mutex_);
  operation->context = mix(mix(mix(context_, sends ? rank() : peer), sends ? peer : rank()), tag);
  operation->sequence = uses_[operation->context]++;
  return operation;
}

Communicator::Prepared Communicator::prepare(net::Call call, Method method, Layout layout, int peer) {
  refuse_inherited_group(*engine_, size());
  const bool collective = call.kind != Kind::message;
  if (collective) call.algorithm = static_cast<std::uint8_t>(method);
  layout.part_bytes = islands_ == 1 ? kLocalPartBytes : net::kMaxPayload;
  layout.lanes = islands_ == 1 ? kLocalLanes : Executor::kMaxLanes;
  const std::scoped_lock lock(mutex_);
  auto& schedule = schedules_[{method, peer}];
  if (!schedule) schedule = std::make_shared<schedules::Schedule>(make_schedule(method, peer));
  auto operation = std::make_shared<Executor>(call, layout, schedule, members_);
  operation->context = context_;
  if (collective) operation->sequence = sequence_++;
  return operation;
}

schedules::Schedule Communicator::make_schedule(Method method, int peer) const {
  switch (method) {
    case Method::ring: return schedules::ring_all_reduce(topology_);
    case Method::doubling: return schedules::doubling_all_reduce(topology_);
    case Method::two_level_ring: return schedules::two_level_all_reduce(topology_, false);
    case Method::two_level_doubling: return schedules::two_level_all_reduce(topology_, true);
    case Method::reduce_scatter: return schedules::reduce_scatter(topology_);
    case Method::ring_gather: return schedules::ring_all_gather(topology_);
    case Method::direct_gather: return schedules::direct_all_gather(topology_);
    case Method::all_to_all: return schedules::all_to_all(topology_);
    case Method::tree: return schedules::tree_broadcast(topology_, peer);
    case Method::chain: return schedules::chain_broadcast(topology_, peer);
    case Method::send: return schedules::send(peer);
    case Method::receive: return schedules::receive(peer);
    case Method::barrier: break;
  }
  return schedules::barrier(topology_);
}

std::shared_ptr<Communicator> Communicator::subgroup(const std::vector<int>& ranks) {
  if (std::set(ranks.begin(), ranks.end()).size() != ranks.size() || std::ranges::count(ranks, rank()) == 0) {
    fail("subgroup: [", join(ranks), "] must name each rank once, and the caller, rank ", rank(), ", among them");
  }
  std::vector<int> members;
  std::uint64_t context = mix(context_, ~0ULL);
  for (const int member : ranks) {
    check_rank("subgroup: a member", member);
    members.push_back(job_rank(member));
    context = mix(context, member);
  }
  const std::scoped_lock lock(mutex_);
  return std::make_shared<Communicator>(engine_, std::move(members), mix(context, ~uses_[context]++), role_,
                                        algorithm_);
}

void Communicator::run_forgiving(const Prepared& operation, const Buffer& values) const {
  try {
    run(operation);
  } catch (const PeerError&) {
    if (!is_elastic() || (values.count > 0 && !is_float(values.dtype))) throw;
    std::fill_n(values.begin_bytes(), values.bytes(), std::byte{0xff});  // NaN, in every floating-point type.
  }
}

void Communicator::follow(const Communicator& other) {
  const std::scoped_lock lock(mutex_);
  engine_ = other.engine_;
  members_ = other.members_;
  context_ = mix(other.context_, 1);
  topology_ = other.topology_;
  islands_ = other.islands_;
  sequence_ = 0;
  schedules_.clear();
  uses_.clear();
}

void Communicator::close() const {
  if (engine_->is_forked_copy()) return;
  engine_->close();
  if (leave_) leave_();
}

int Communicator::next_optimizer() {
  const std::scoped_lock lock(mutex_);
  return optimizers_++;
}

void Communicator::check_rank(std::string_view what, int rank) const {
  if (rank < 0 || rank >= size()) fail(what, " is ", rank, "; this group has ranks 0 to ", size() - 1);
}

}  // namespace covey
