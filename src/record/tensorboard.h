#pragma once

#include "record/growing_file.h"

namespace covey::record {

/// An event file of TensorBoard. Times are seconds since 1970.
class TensorBoard {
 public:
  /// TensorBoard drops what earlier files of the folder hold from `first_step` on.
  TensorBoard(const std::filesystem::path& folder, double time, std::int64_t first_step);

  void add_scalar(double time, std::int64_t step, std::string_view name, double value);
  void flush() { file_.flush(); }

 private:
  void add_event(double time, std::int64_t step, std::string_view content);

  GrowingFile file_;
};

}  // namespace covey::record
