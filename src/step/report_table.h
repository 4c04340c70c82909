#pragma once

#include "worker/report.h"
#include "worker/worker.h"

namespace covey {

/// Every worker's report in the last swap, each with a flag for every parameter and buffer.
/// Its memory is kept, so that a steady step allocates none.
class ReportTable {
 public:
  ReportTable(const Worker& worker, std::size_t buffers);

  /// This worker fills in these two before each swap.
  [[nodiscard]] std::span<std::uint8_t> own_forms() { return forms_of(worker_.group.rank()); }
  [[nodiscard]] std::span<std::uint8_t> own_buffer_flags();
  /// Collective. The tables of sufficient factors travel with the reports.
  void swap_reports(const Report& own);
  /// Replaces every worker's forms with those that `rank` reported.
  void adopt_forms_of(int rank);

  // These three are by rank.
  std::vector<Report> reports;
  std::vector<std::span<const std::uint8_t>> forms;
  std::vector<std::span<const std::uint8_t>> buffer_flags;

 private:
  [[nodiscard]] std::span<std::uint8_t> message_of(int rank);
  [[nodiscard]] std::span<std::uint8_t> forms_of(int rank);

  const Worker& worker_;
  std::size_t buffers_;
  std::vector<std::uint8_t> messages_;
};

}  // namespace covey
