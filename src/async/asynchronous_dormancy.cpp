#include "async/asynchronous.h"

namespace covey {

bool Asynchronous::has_stored_values(const server::Mirror& mirror, std::size_t tensor) const {
  const std::size_t first = chunks().first_of[tensor];
  return std::ranges::all_of(std::span(mirror.versions).subspan(first, chunks().first_of[tensor + 1] - first),
                             [](std::int64_t version) { return version > server::kUnstored; });
}

void Asynchronous::take_conclusion() {
  for (std::size_t tensor = 0; tensor + 1 < chunks().first_of.size(); ++tensor) {
    const bool was_roused_elsewhere = is_dormant(tensor) && has_stored_values(*mirror_, tensor);
    if (was_roused_elsewhere) is_dormant_[tensor] = false;
    if (!was_roused_elsewhere && !is_exchanged(tensor)) continue;
    for (std::size_t chunk = chunks().first_of[tensor]; chunk < chunks().first_of[tensor + 1]; ++chunk) take(chunk);
  }
}

void Asynchronous::rouse(std::size_t parameter) {
  is_dormant_[parameter] = false;
  if (!traits_.stores_dormant)
    remote_->store_all(
        arena_.data(Arena::weights), [&](std::size_t one) { return one == parameter; }, server::kIfUnstored);
  for (std::size_t chunk = chunks().first_of[parameter]; chunk < chunks().first_of[parameter + 1]; ++chunk) {
    if (!traits_.mirrors_in_arena)
      std::copy_n(weights_of(chunk), chunks()[chunk].bytes, mirror_->data + chunks()[chunk].offset);
    mirror_->versions[chunk] = server::kNoVersion;
  }
}

void Asynchronous::push_nothing(std::size_t chunk, double weight, server::Remote::Then then) {
  remote_->push(
      chunk, weight, [] { return server::Message{}; }, [then = std::move(then)](const server::Message&) { then(); });
}

void Asynchronous::rouse_those_with_gradients() {
  for (std::size_t parameter = 0; parameter < is_dormant_.size(); ++parameter) {
    // An optimizer of the caller's own gives no rules.
    const bool may_train = is_trained(parameter) || !traits_.pushes_gradients;
    if (!is_dormant_[parameter] || !may_train || !gradients_.exists(parameter)) continue;
    prints_.has_changed(parameter) ? rouse_edited(parameter) : rouse(parameter);
  }
}

// Reading all dormant weights would slow each step, so they take turns.
void Asynchronous::look_for_an_edit() {
  if (is_dormant_.empty()) return;
  const std::size_t parameter = last_looked_at_ = (last_looked_at_ + 1) % is_dormant_.size();
  if (is_dormant_[parameter] && prints_.has_changed(parameter)) rouse_edited(parameter);
}

void Asynchronous::rouse_all_edited() {
  for (std::size_t parameter = 0; parameter < is_dormant_.size(); ++parameter) {
    if (is_dormant_[parameter] && prints_.has_changed(parameter)) rouse_edited(parameter);
  }
}

}  // namespace covey
