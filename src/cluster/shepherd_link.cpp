#include "cluster/shepherd_link.h"

#include <fcntl.h>

#include <csignal>

#include "base/text.h"
#include "cluster/hosts.h"
#include "cluster/supervisor.h"

namespace covey::cluster {

ShepherdLink::ShepherdLink(const std::string& host, const Assignment& assignment) : remote_(!host.empty()) {
  const std::string line = assignment.to_line();
  Pipe orders;
  Pipe news;
  Pipe complaints;
  pid_ = spawn({.arguments = covey_on(host, "shepherd", assignment.timeout),
                .input = orders.read.get(),
                .output = news.write.get(),
                .errors = complaints.write.get(),
                .detached = true});
  orders.read.close();
  write_all(orders.write.get(), line);
  fcntl(orders.write.get(), F_SETFL, O_NONBLOCK);
  orders_ = std::move(orders.write);
  news_ = LineReader(std::move(news.read));
  complaints_ = LineReader(std::move(complaints.read));
}

void ShepherdLink::order(Order order, std::string_view text) const {
  write_all(orders_.get(), cat(static_cast<char>(order), text, "\n"));
}

std::array<pollfd, 2> ShepherdLink::entries() const {
  return {pollfd{.fd = news_.fd(), .events = POLLIN}, pollfd{.fd = complaints_.fd(), .events = POLLIN}};
}

void ShepherdLink::read_complaints(const Listener& listener) {
  std::ranges::move(complaints_.read(), std::back_inserter(refusal_));
  if (!has_answered_) return;
  for (const std::string& line : std::exchange(refusal_, {})) listener(News::errors, line);
}

std::optional<ShepherdLink::End> ShepherdLink::listen(const Listener& listener) {
  for (const std::string& marked : news_.read()) {
    heard_ = Clock::now();
    has_answered_ = has_answered_ || marked.find(kMark) != std::string::npos;
    const auto [news, line] = read_news(marked);
    if (news == News::exited || news == News::victim || news == News::hopeless) {
      end_ = End{parse_number<int>(line).value_or(kLostStatus), news == News::victim, news == News::hopeless};
    } else {
      listener(news, line);
    }
  }
  read_complaints(listener);
  if (news_.fd() >= 0) return std::nullopt;
  const int status = wait_for_exit(pid_);
  read_complaints(listener);
  const bool lost = remote_ && (status == 0 || status == kLostStatus);
  return end_.value_or(End{.status = status == 0 ? kLostStatus : status,
                           .lost = lost,
                           .turned_away = lost && std::ranges::any_of(refusal_, is_turned_away)});
}

ShepherdLink::End ShepherdLink::abandon(const Listener& listener) {
  kill(pid_, SIGKILL);
  wait_for_exit(pid_);
  refusal_.emplace_back("covey: its host does not answer");
  read_complaints(listener);
  return end_.value_or(End{.status = kLostStatus, .lost = remote_});
}

}  // namespace covey::cluster
