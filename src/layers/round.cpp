#include "layers/round.h"

#include "base/text.h"

namespace covey {

Round::Round(Communicator& world, const Group& line, std::size_t parameter, bool backward, Answer own)
    : line_(line), answers_(world.size()), receives_(line.size()) {
  answers_[world.rank()] = own;
  const auto all = std::as_writable_bytes(std::span(answers_));
  roll_call_ =
      world.start(world.roll_call(parameter, backward, all.subspan(world.rank() * sizeof own, sizeof own), all));
}

std::span<const Round::Answer> Round::answers() {
  constexpr std::uint64_t kMaxRows = 1U << 28U;
  roll_call_.wait();
  for (const Answer& answer : answers_) {
    if (answer.rows > kMaxRows) fail("a worker has ", answer.rows, " rows for a split layer; the limit is ", kMaxRows);
  }
  return answers_;
}

void Round::send(int member, const Matrix& matrix) {
  in_use_.push_back(matrix);
  sends_.push_back(line_.send_async(matrix.span(), member));
}

void Round::receive(int member, const Matrix& matrix) {
  in_use_.push_back(matrix);
  receives_[member] = line_.receive_async(matrix.span(), member);
}

void Round::finish() {
  roll_call_.wait();
  for (auto* works : {&receives_, &sends_}) {
    for (Work& work : *works) work.wait();
  }
}

std::vector<int> Round::others() const {
  std::vector<int> members(line_.size() - 1);
  for (int distance = 1; distance < line_.size(); ++distance) members[distance - 1] = (own() + distance) % line_.size();
  return members;
}

}  // namespace covey
