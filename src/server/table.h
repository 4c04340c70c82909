#pragma once

#include "server/gate.h"
#include "server/rounds.h"

namespace covey::server {

/// A worker's connection, as a server sees it.
struct Guest {
  net::Channel channel;
  std::string name = "a worker";
  int seat = kNoSeat;
  std::uint64_t gate_request = 0;
};

/// One model on one server: hands each request to the rounds or the gate, and their answers to the guests.
class Table {
 public:
  /// `server` says which of the spec's servers this is. Waits longer than `patience` seconds are logged.
  Table(Spec spec, int server, double patience, std::shared_ptr<Accountant> accountant = {});

  /// Throws if the guest's spec differs or its seat is taken. The guest must live until dismiss().
  void admit(Guest& guest, const Spec& spec, int server, std::int64_t seat);
  /// Throws if the request breaks the protocol.
  void handle(Guest& guest, Message request);
  /// `fault` is empty if the guest said goodbye.
  void dismiss(Guest& guest, const std::string& fault);
  /// Call this after every change, and ten times a second.
  void advance();
  [[nodiscard]] const Spec& spec() const { return spec_; }

 private:
  void answer(int seat, std::uint64_t id, Message message);
  void tell_all(const Message& message) const;
  void log_long_wait();

  Spec spec_;
  int server_;
  double patience_;
  Chunks chunks_;
  Rounds rounds_;
  std::unique_ptr<Gate> gate_;
  std::vector<Guest*> guests_;
  std::map<int, Guest*> seated_;  // A seat's entry is null once its guest has left.
  bool stopped_ = false;
  Clock::time_point began_ = Clock::now();
  Clock::time_point moved_ = Clock::now();
  double next_log_;
};

}  // namespace covey::server
