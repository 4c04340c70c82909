#include "group/store_rendezvous.h"

#include <thread>

#include "base/bytes.h"
#include "base/digest.h"
#include "base/text.h"
#include "base/time.h"

// The store outlives a restart of the workers, and no count tells which of its keys are current: each of torchrun's
// agents counts only its own workers' failures, and a worker may die before it has joined. So rank 0 opens a *round*
// under a random name. The others report to whichever round is open, until rank 0 has heard from all and closes it.
namespace covey {
namespace {

class StoreRendezvous final : public Rendezvous {
 public:
  StoreRendezvous(GroupOptions options, KeyValueStore store, const std::string& purpose, std::string own_address)
      : options_(std::move(options)),
        store_(std::move(store)),
        latest_round_(cat("covey/", purpose, "/round")),
        own_address_(std::move(own_address)),
        deadline_(options_.start_timeout) {
    options_.rank == 0 ? lead_round() : follow_round();
    if (options_.key.empty()) options_.key = fetch("key", 0);
  }

  std::string key() override { return options_.key; }

  std::vector<Card> exchange(const std::string& card) override {
    store_.set(in_round(cat("card/", options_.rank)), Writer().put_text(card).put_text(own_address_).bytes());
    std::vector<Card> cards(options_.size);
    for (int rank = 0; rank < options_.size; ++rank) {
      const std::string entry = fetch(cat("card/", rank), rank);
      Reader reader(entry);
      cards[rank] = {reader.get_text(), reader.get_text()};
    }
    return cards;
  }

 private:
  [[nodiscard]] std::string in_round(const std::string& name) const {
    return cat(latest_round_, "/", round_, "/", name);
  }

  void lead_round() {
    round_ = to_hex(random_bytes(16));
    if (options_.key.empty()) store_.set(in_round("key"), to_hex(random_bytes(32)));
    store_.set(latest_round_, round_);
    for (int rank = 1; rank < options_.size; ++rank) fetch(cat("present/", rank), rank);
    store_.set(in_round("closed"), "yes");
  }

  // A round that was closed before this rank reported to it belongs to earlier workers.
  void follow_round() {
    bool has_reported = false;
    while (!has_reported || !store_.get(in_round("closed"))) {
      if (const auto latest = store_.get(latest_round_); latest && *latest != round_) {
        round_ = *latest;
        has_reported = !store_.get(in_round("closed"));
        if (has_reported) store_.set(in_round(cat("present/", options_.rank)), "yes");
      }
      pause(has_reported && deadline_.passed() ? first_absent() : 0);
    }
  }

  [[nodiscard]] int first_absent() const {
    for (int rank = 1; rank < options_.size; ++rank) {
      if (!store_.get(in_round(cat("present/", rank)))) return rank;
    }
    return 0;
  }

  std::string fetch(const std::string& name, int giver) {
    for (;; pause(giver)) {
      if (auto value = store_.get(in_round(name))) return std::move(*value);
    }
  }

  // The store's own waits would not heed Ctrl-C.
  void pause(int awaited) const {
    if (deadline_.passed())
      throw PeerError(cat("rank ", awaited, " never came in ", options_.start_timeout, " s (COVEY_START_TIMEOUT)"));
    if (options_.interrupt) options_.interrupt();
    std::this_thread::sleep_for(Seconds(0.01));
  }

  GroupOptions options_;
  KeyValueStore store_;
  std::string latest_round_;  // The key that holds its name.
  std::string own_address_;
  Deadline deadline_;
  std::string round_;
};

}  // namespace

std::shared_ptr<Rendezvous> make_store_rendezvous(const GroupOptions& options, KeyValueStore store,
                                                  const std::string& purpose, std::string own_address) {
  return std::make_shared<StoreRendezvous>(options, std::move(store), purpose, std::move(own_address));
}

}  // namespace covey
