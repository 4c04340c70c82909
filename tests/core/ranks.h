#pragma once

#include <gmock/gmock.h>

#include <barrier>
#include <thread>

#include "base/text.h"
#include "covey/group.h"

namespace covey::test {

/// How ranks lie on hosts: all on one, each on its own, or two to a host. Hosts talk by TCP over loopback.
enum class Spread : std::uint8_t { one_host, own_hosts, pairs };

struct Job {
  int size = 2;
  Spread spread = Spread::one_host;
  Algorithm algorithm = Algorithm::automatic;
};

inline std::ostream& operator<<(std::ostream& out, const Job& job) {
  return out << job.size << " ranks, spread " << static_cast<int>(job.spread) << ", algorithm "
             << static_cast<int>(job.algorithm);
}

inline std::vector<Job> jobs(std::initializer_list<int> sizes) {
  std::vector<Job> all;
  for (const int size : sizes) {
    all.push_back({size, Spread::one_host});
    if (size > 1) all.push_back({size, Spread::own_hosts});
    if (size > 2) all.push_back({size, Spread::pairs});
  }
  return all;
}

class TableRendezvous final : public Rendezvous {
 public:
  TableRendezvous(std::vector<Card>& cards, std::barrier<>& all_there, int rank)
      : cards_(cards), all_there_(all_there), rank_(rank) {}
  std::string key() override { return ""; }
  std::vector<Card> exchange(const std::string& card) override {
    cards_[rank_].bytes = card;
    all_there_.arrive_and_wait();
    return cards_;
  }

 private:
  std::vector<Card>& cards_;
  std::barrier<>& all_there_;
  int rank_;
};

/// The message of the error that `body` throws; empty if it throws none.
inline std::string error_of(const std::function<void()>& body) {
  try {
    body();
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

/// Runs `body(rank)` on a thread for each rank, and returns their errors.
inline std::vector<std::string> on_threads(int size, const std::function<void(int)>& body) {
  std::vector<std::string> errors(size);
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank)
    threads.emplace_back([&, rank] { errors[rank] = error_of([&] { body(rank); }); });
  threads.clear();
  return errors;
}

inline std::vector<std::string> errors_of(const Job& job, const std::function<void(const Group&)>& body) {
  std::vector<Card> cards(job.size);
  std::barrier all_there(job.size);
  std::vector<std::string> errors(job.size);
  const auto start_errors = on_threads(job.size, [&](int rank) {
    const int host = job.spread == Spread::one_host ? 0 : job.spread == Spread::pairs ? rank / 2 : rank;
    const Group group = init({.rank = rank,
                              .size = job.size,
                              .host = cat("host", host),
                              .algorithm = job.algorithm,
                              .rendezvous = std::make_shared<TableRendezvous>(cards, all_there, rank)});
    // Caught while the group lives: an exception that ends it would abort the job, and might overtake others' errors.
    errors[rank] = error_of([&] { body(group); });
  });
  EXPECT_THAT(start_errors, testing::Each(""));
  return errors;
}

inline void run(const Job& job, const std::function<void(const Group&)>& body) {
  EXPECT_THAT(errors_of(job, body), testing::Each("")) << job;
}

}  // namespace covey::test
