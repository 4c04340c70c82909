#pragma once

#include <memory>

#include "covey/group.h"
#include "trainer/samples.h"

namespace covey::trainer {

/// (value - mean) / scale, for each of a run of equally long parts of a sample.
struct Scaling {
  std::vector<float> mean{0};
  std::vector<float> scale{1};

  void apply(std::span<float> sample) const;
  void undo(std::span<float> sample) const;
};

/// How files become a model's inputs, and its outputs become answers. Checkpoints carry it for `covey predict`.
struct Encoding {
  Columns columns;
  Shape shape;
  Scaling inputs;
  Scaling targets;
  std::vector<std::string> classes;

  /// Returns a copy whose class names do not depend on how the labels were spelt, so that two runs can be compared.
  [[nodiscard]] Encoding without_spellings() const;
  /// Refuses samples that the layers cannot take.
  void check(const Samples& samples, const ModelPlan& model) const;
  void gather_inputs(const Samples& samples, std::span<const std::int64_t> indices, float* to) const;
};

/// Some of the samples of a file, with their targets as numbers.
struct Split {
  std::shared_ptr<const Samples> samples;
  std::vector<std::int64_t> indices;
  std::vector<float> targets;  ///< By position in the file: a class's number, or scaled values.

  /// Collective: how many samples each worker has, if they have different ones; and how many there are in all.
  [[nodiscard]] std::vector<std::int64_t> parts(const Group& group) const;
  [[nodiscard]] std::int64_t size(const Group& group) const;
};

struct Dataset {
  Encoding encoding;
  Split train;
  Split test;                  ///< May be empty.
  std::uint32_t checksum = 0;  ///< Tells whether all workers have the same files.
};

/// Reads the job's data and fits the model's shapes to it. Collective if each worker has a part of it.
Dataset load_dataset(JobFile& job, const Group& group);

}  // namespace covey::trainer
