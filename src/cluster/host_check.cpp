#include "cluster/host_check.h"

#include <csignal>

#include "base/text.h"
#include "cluster/hosts.h"
#include "cluster/shepherd.h"

namespace covey::cluster {

HostCheck::HostCheck(const std::string& host, double timeout) {
  Pipe requests;
  Pipe answers;
  Pipe complaints;
  pid_ = spawn({.arguments = covey_on(host, "examinee", timeout),
                .input = requests.read.get(),
                .output = answers.write.get(),
                .errors = complaints.write.get()});
  requests_ = std::move(requests.write);
  answers_ = LineReader(std::move(answers.read));
  complaints_ = LineReader(std::move(complaints.read));
}

HostCheck::~HostCheck() {
  if (status_) return;
  kill(pid_, SIGKILL);
  wait_for_exit(pid_);
}

void HostCheck::ask(const nlohmann::json& request) const { write_all(requests_.get(), request.dump() + "\n"); }

std::optional<nlohmann::json> HostCheck::answer(Deadline deadline) {
  while (!status_) {
    std::array entries = {pollfd{.fd = answers_.fd(), .events = POLLIN},
                          pollfd{.fd = complaints_.fd(), .events = POLLIN}};
    net::poll_for(entries, deadline.seconds_left());
    for (const std::string& line : answers_.read()) {
      if (line.starts_with(kMark)) return nlohmann::json::parse(line.substr(1));
    }
    if (answers_.fd() < 0) status_ = wait_for_exit(pid_);
    for (const std::string& line : complaints_.read()) {
      if (!trim(line).empty()) complaint_ = trim(line);
    }
    if (deadline.passed()) break;
  }
  return std::nullopt;
}

}  // namespace covey::cluster
