#include "step/report_table.h"

#include <cstring>

#include "base/bytes.h"

namespace covey {

ReportTable::ReportTable(const Worker& worker, std::size_t buffers)
    : reports(worker.group.size()),
      worker_(worker),
      buffers_(buffers),
      messages_(reports.size() * (sizeof(Report) + worker.arena.size() + buffers)) {
  for (int rank = 0; rank < worker.group.size(); ++rank) {
    forms.emplace_back(forms_of(rank));
    buffer_flags.emplace_back(message_of(rank).last(buffers));
  }
}

std::span<std::uint8_t> ReportTable::message_of(int rank) {
  const std::size_t length = messages_.size() / reports.size();
  return std::span(messages_).subspan(rank * length, length);
}

std::span<std::uint8_t> ReportTable::forms_of(int rank) {
  return message_of(rank).subspan(sizeof(Report), worker_.arena.size());
}

std::span<std::uint8_t> ReportTable::own_buffer_flags() { return message_of(worker_.group.rank()).last(buffers_); }

void ReportTable::swap_reports(const Report& own) {
  FactorBuffer& factors = worker_.now().factors;
  const std::span<std::uint8_t> message = message_of(worker_.group.rank());
  factors.publish_table();
  std::memcpy(message.data(), &own, sizeof own);
  worker_.fence(message, messages_);
  factors.read_tables();
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    reports[rank] = Reader(as_text(std::as_bytes(message_of(rank)))).get<Report>();
    if (reports[rank].has_gradients != 0 && !factors.is_finite(rank)) reports[rank].not_finite = 1;
  }
}

void ReportTable::adopt_forms_of(int rank) {
  for (int other = 0; other < std::ssize(reports); ++other) {
    if (other != rank) std::ranges::copy(forms[rank], forms_of(other).begin());
  }
}

}  // namespace covey
