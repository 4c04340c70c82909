#pragma once

#include <functional>

#include "base/time.h"
#include "cluster/process.h"
#include "cluster/shepherd.h"

namespace covey::cluster {

/// The launcher's connection to one shepherd, locally or over ssh. Each start of a worker has its own.
class ShepherdLink {
 public:
  struct End {
    int status = 0;
    bool victim = false;
    bool hopeless = false;
    bool lost = false;         ///< The connection failed, so the status is not the worker's.
    bool turned_away = false;  ///< A busy sshd dropped the connection before the login.
  };
  using Listener = std::function<void(News, std::string_view)>;

  /// An empty `host` is this one.
  ShepherdLink(const std::string& host, const Assignment& assignment);

  void order(Order order, std::string_view text = {}) const;
  /// Passes the news that has arrived to `listener`. Once it has returned an End, the shepherd is gone.
  std::optional<End> listen(const Listener& listener);
  /// Closes the connection to a shepherd that does not answer.
  End abandon(const Listener& listener);

  [[nodiscard]] std::array<pollfd, 2> entries() const;
  [[nodiscard]] bool has_answered() const { return has_answered_; }
  [[nodiscard]] double seconds_silent() const { return seconds_since(heard_); }
  /// What ssh said if the shepherd never answered, which is not passed on as news.
  [[nodiscard]] const std::vector<std::string>& refusal() const { return refusal_; }

 private:
  void read_complaints(const Listener& listener);

  bool remote_;
  pid_t pid_ = 0;
  net::Fd orders_;
  LineReader news_;
  LineReader complaints_;  // Of ssh.
  std::vector<std::string> refusal_;
  Clock::time_point heard_ = Clock::now();
  bool has_answered_ = false;
  std::optional<End> end_;
};

}  // namespace covey::cluster
