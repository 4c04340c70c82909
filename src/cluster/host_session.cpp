#include "cluster/host_session.h"

#include <csignal>

#include "base/text.h"
#include "cluster/hosts.h"
#include "cluster/shepherd.h"

namespace covey::cluster {

HostSession::HostSession(const std::string& host, const std::string& verb, double timeout) {
  Pipe requests;
  Pipe answers;
  Pipe complaints;
  pid_ = spawn({.arguments = covey_on(host, verb, timeout),
                .input = requests.read.get(),
                .output = answers.write.get(),
                .errors = complaints.write.get(),
                .detached = true});
  requests_ = std::move(requests.write);
  answers_ = LineReader(std::move(answers.read));
  complaints_ = LineReader(std::move(complaints.read));
}

HostSession::~HostSession() {
  if (status_) return;
  kill(pid_, SIGKILL);
  wait_for_exit(pid_);
}

void HostSession::ask(const nlohmann::json& request) const { write_all(requests_.get(), request.dump() + "\n"); }

std::optional<nlohmann::json> HostSession::answer(Deadline deadline) {
  while (unread_.empty() && !status_) {
    std::array entries = {pollfd{.fd = answers_.fd(), .events = POLLIN},
                          pollfd{.fd = complaints_.fd(), .events = POLLIN}};
    net::poll_for(entries, deadline.seconds_left());
    for (const std::string& line : answers_.read()) {
      if (const auto mark = line.find(kMark); mark != std::string::npos) unread_.push_back(line.substr(mark + 1));
    }
    if (answers_.fd() < 0) status_ = wait_for_exit(pid_);
    for (const std::string& line : complaints_.read()) {
      if (!trim(line).empty()) complaint_ = trim(line);
    }
    if (deadline.passed()) break;
  }
  if (unread_.empty()) return std::nullopt;
  const std::string line = std::move(unread_.front());
  unread_.pop_front();
  nlohmann::json reply = nlohmann::json::parse(line, nullptr, false);
  return reply.is_object() ? std::optional(std::move(reply)) : std::nullopt;  // A connection may end within a line.
}

void answer_session(const nlohmann::json& reply) {
  write_all(STDOUT_FILENO, cat(kMark, reply.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace), "\n"));
}

}  // namespace covey::cluster
