#pragma once

#include "trainer/array.h"
#include "trainer/job_file.h"

namespace covey::trainer {

/// Which columns of a table are what. The training file settles them, and later files are matched by name.
struct Columns {
  std::vector<std::string> inputs;
  std::vector<std::string> targets;
  std::vector<std::size_t> places;  ///< Of the inputs and then the targets, for files that have no names.
  std::size_t count = 0;
  bool named = false;
};

/// What a data file, or a pair of them, holds.
struct Samples {
  std::string file;
  Array inputs;
  std::vector<std::string> labels;  ///< For classification, as they are written.
  std::vector<float> values;        ///< For regression.
  bool is_partitioned = false;      ///< Other workers have other samples of the same data set.
  std::vector<std::uint32_t> keys;  ///< Their checksums, if a job's tasks do not all see the same samples.
  std::vector<int> lines;           ///< Empty unless the inputs are a table.

  /// "train.csv:12", or "images.npy: sample 11".
  [[nodiscard]] std::string place(std::int64_t sample) const;
};

/// Returns the class label for a number that was read from an array.
std::string label_for(double number);
/// Returns the number in a label that is a plain integer: 7, but not 007 or +7.
std::optional<std::int64_t> number_in_label(const std::string& label);
/// Whether the label is an integer that pandas or NumPy wrote as a float, such as 2.0 or 2.000000000000000000e+00.
bool is_whole_float(const std::string& label);

/// Fills `columns` in if it is empty, and otherwise follows it.
Samples read_labelled(const DataFiles& files, const DataPlan& plan, Task task, Columns& columns);
Samples read_unlabelled(const std::filesystem::path& path, const Columns& columns);

}  // namespace covey::trainer
