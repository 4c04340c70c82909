#pragma once

#include <deque>
#include <nlohmann/json.hpp>

#include "base/time.h"
#include "cluster/process.h"

namespace covey::cluster {

/// A connection to `covey VERB` on one host, which reads and writes lines of JSON. The doctor's probe and the
/// launcher's gateway are such verbs.
class HostSession {
 public:
  /// An empty `host` is this one.
  HostSession(const std::string& host, const std::string& verb, double timeout);
  HostSession(const HostSession&) = delete;
  HostSession& operator=(const HostSession&) = delete;
  ~HostSession();

  void ask(const nlohmann::json& request) const;
  /// Returns nothing if the verb has ended or is silent. status() and last_complaint() then say why.
  std::optional<nlohmann::json> answer(Deadline deadline);
  [[nodiscard]] std::optional<int> status() const { return status_; }
  [[nodiscard]] const std::string& last_complaint() const { return complaint_; }

 private:
  pid_t pid_;
  net::Fd requests_;
  LineReader answers_;
  LineReader complaints_;
  std::deque<std::string> unread_;
  std::optional<int> status_;
  std::string complaint_;
};

/// The verb's side of answer().
void answer_session(const nlohmann::json& reply);

}  // namespace covey::cluster
