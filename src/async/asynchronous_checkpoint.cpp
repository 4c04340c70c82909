#include "async/asynchronous.h"
#include "base/bytes.h"

namespace covey {
namespace {

// The state of the servers' own rules, as tensors of a checkpoint.
class OuterState {
 public:
  OuterState(ServerState& state, std::span<const Rule> rules) : state_(state), updates_(state.size()) {
    for (std::size_t parameter = 0; parameter < state.size() && !rules.empty(); ++parameter) {
      const auto names = state_names(rules[parameter]);
      if (names[0].empty()) continue;  // Adagrad and momentum both keep one slot.
      Tensor tensor = state.describe(parameter);
      tensor.name = cat("/servers/", tensor.name, "/", names[0]);
      // Memory that a load leaves untouched costs nothing.
      tensor.data = slots_.emplace_back(parameter, net::Memory::make_private(tensor.bytes())).second->data();
      tensors.push_back(std::move(tensor));
    }
    if (tensors.empty()) return;
    tensors.push_back(
        {"/servers/updates", DType::int64, {std::ssize(updates_)}, {}, reinterpret_cast<std::byte*>(updates_.data())});
  }

  void fetch() {
    for (const auto& [parameter, memory] : slots_) {
      state_.read(parameter, 0, bytes_of(parameter, *memory));
      updates_[parameter] = state_.updates(parameter);
    }
  }

  void store() {
    for (const auto& [parameter, memory] : slots_) {
      const std::span<const std::byte> bytes = bytes_of(parameter, *memory);
      const bool is_blank = all_zero(bytes);
      state_.write(parameter, 0, is_blank ? bytes.first(0) : bytes);
      state_.set_updates(parameter, is_blank ? 0 : updates_[parameter]);
    }
  }

  std::vector<Tensor> tensors;

 private:
  [[nodiscard]] std::span<std::byte> bytes_of(std::size_t parameter, const net::Memory& memory) const {
    return {memory.data(), state_.describe(parameter).bytes()};
  }

  ServerState& state_;
  std::vector<std::pair<std::size_t, std::shared_ptr<net::Memory>>> slots_;
  std::vector<std::int64_t> updates_;
};

}  // namespace

void Asynchronous::save(const std::filesystem::path& folder, TrainingState state) {
  state.step = steps();
  if (groups_.group.rank() == 0) write(folder, std::move(state));
}

void Asynchronous::write(const std::filesystem::path& folder, TrainingState state) {
  inner_.prepare(state);
  state.optimizer = &optimizer_state();
  state.rules = rules_;
  std::vector<Rule> outer_rules = has_outer_state() ? server_rules() : std::vector<Rule>();
  for (std::size_t tensor = 0; tensor < outer_rules.size(); ++tensor) {
    // After a load or a recovery, one that has trained before is dormant again.
    if (is_dormant(tensor) && server_state_->updates(tensor) == 0) outer_rules[tensor] = {};
  }
  OuterState outer(*server_state_, outer_rules);
  outer.fetch();
  state.of_servers = outer.tensors;
  std::ranges::copy(outer_settings(), std::back_inserter(state.of_servers));
  const auto fetched = net::Memory::make_private(chunks().bytes, arena_.is_sparse());
  if (!resting_ && !traits_.saves_own_weights) {
    server::Mirror mirror(fetched->data(), chunks());
    remote_->fetch_all(mirror, [&](std::size_t tensor) {
      // Another worker may have roused a dormant one. Where the servers have them all, so does the chief's arena.
      return is_exchanged(tensor) || (is_dormant(tensor) && !traits_.stores_dormant);
    });
    std::map<std::byte*, std::byte*> places;
    for (std::size_t index = 0; index < arena_.size(); ++index) {
      if (is_exchanged(index) || (is_dormant(index) && has_stored_values(mirror, index)))
        places[arena_.parameter(index).data] = mirror.data + arena_.offsets()[index];
    }
    for (Tensor& tensor : state.model) tensor.data = places.try_emplace(tensor.data, tensor.data).first->second;
  }
  save_checkpoint(folder, state);
}

std::string Asynchronous::load(const std::filesystem::path& folder, TrainingState state) {
  // No push may still be on its way. Federated clients that have not begun need not be waited for.
  while ((!resting_ || preset_of(options_) != Preset::federated) && stand_in()) continue;
  inner_.prepare(state);
  state.optimizer = &optimizer_state();
  state.rules = rules_;
  OuterState outer(*server_state_, has_outer_state() ? server_rules() : std::vector<Rule>());
  state.of_servers = outer.tensors;
  std::ranges::copy(outer_settings(), std::back_inserter(state.of_servers));
  load_checkpoint(folder, groups_.group, state);
  outer.store();  // It is zeros for what was frozen, and if another strategy saved the checkpoint.
  inner_.resume_from(state.step);
  buffers_.remember();
  finite_buffers_.remember();
  adopt_weights();
  return std::move(state.extra);
}

void Asynchronous::copy_state_out(CarriedState& state) {
  copy_state(optimizer_state(), state.own, rules_);
  if (has_outer_state()) copy_state(*server_state_, state.outer, server_rules());
  for (const Tensor& tensor : outer_settings()) state.outer_settings += as_text(tensor.span());
}

void Asynchronous::resume(const CarriedState& state, std::int64_t steps) {
  inner_.resume_from(steps);
  Reader reader(state.outer_settings);
  for (const Tensor& tensor : state.outer_settings.empty() ? std::vector<Tensor>() : outer_settings())
    std::memcpy(tensor.data, reader.get_raw(tensor.bytes()).data(), tensor.bytes());
  copy_state(state.own, optimizer_state(), rules_);
  if (has_outer_state()) copy_state(state.outer, *server_state_, server_rules());
  groups_.group.barrier();
}

}  // namespace covey
