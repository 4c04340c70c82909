#pragma once

#include <nlohmann/json.hpp>

#include "base/time.h"
#include "cluster/process.h"

namespace covey::cluster {

/// The doctor's connection to its probe on one host.
class HostCheck {
 public:
  /// An empty `host` is this one.
  HostCheck(const std::string& host, double timeout);
  HostCheck(const HostCheck&) = delete;
  HostCheck& operator=(const HostCheck&) = delete;
  ~HostCheck();

  void ask(const nlohmann::json& request) const;
  /// Returns nothing if the probe has ended or is silent. status() and last_complaint() then say why.
  std::optional<nlohmann::json> answer(Deadline deadline);
  [[nodiscard]] std::optional<int> status() const { return status_; }
  [[nodiscard]] const std::string& last_complaint() const { return complaint_; }

 private:
  pid_t pid_;
  net::Fd requests_;
  LineReader answers_;
  LineReader complaints_;
  std::optional<int> status_;
  std::string complaint_;
};

}  // namespace covey::cluster
