#pragma once

#include <vector>

namespace covey::plan {

/// What one step did with a parameter. Times are fractions of the forward and backward passes.
struct Use {
  double rows = 0;     ///< The rows that went through its layer, summed over the workers.
  double touched = 0;  ///< Distinct rows of an embedding, summed over the workers.
  double calls = 0;
  double work = 1;  ///< The cost of multiplying its factors, relative to factors with no zeros.
  double input_at = 0;
  double gradient_at = -1;  ///< Negative if it got no gradient.
  int feeds = -1;           ///< The linear layer that its output reaches through element-wise functions alone.
  bool passes_gradient_back = false;
  bool is_read = false;         ///< The loop looked at this worker's own gradient.
  bool used_elsewhere = false;  ///< Some of its gradient did not come from its layer.
};

/// The operating system needs this long to send a byte and receive one, on the cores that also compute.
constexpr double kSecondsPerByte = 0.8e-9;
/// This factor covers headers and acknowledgements.
constexpr double kWireOverhead = 1.04;
constexpr double kSharedMemoryRate = 16e9;
/// Weights a second, for an update that has not been timed.
constexpr double kUnmeasuredUpdateRate = 5e8;

struct Machine {
  int host = 0;
  double speed = 1;        ///< The fastest has 1.
  double batch_share = 1;  ///< Its share of the batch when it was measured.
  double memory = 1e18;    ///< The most bytes that it may hold.
  double link_rate = 0;    ///< Bytes a second between its host and the others.
  double delay = 0;
  double passes_memory = 0;  ///< What its passes need for a while, which is mostly activations.
  double other_memory = 0;   ///< What it holds besides that and the model, such as its framework and data.
};

/// All that the planner knows. Rates and `seconds` are those of a worker of speed 1.
struct Profile {
  std::vector<Use> uses;  ///< By parameter.
  std::vector<Machine> machines;
  double seconds = 0;       ///< The time of the forward and backward passes over the global batch.
  double product_rate = 1;  ///< Multiplications and additions a second, in float32.
  double update_rate = 1;   ///< Weights a second.
  double state_slots = 2;   ///< How many values of state the optimizer keeps for each weight.
  double batch = 0;         ///< The global batch's rows, if a loader deals it by speed.
  double rows = 0;          ///< The global batch's rows, if they are known.
  bool reveals = false;     ///< The loop asks for the global gradient.
  bool overlaps = false;    ///< New weights may arrive during the next forward pass.
  bool may_choose = true;
  bool may_split = false;
  bool may_factor = true;
  std::vector<double> shares;  ///< They are empty unless the user fixed them.
  bool replicates = false;     ///< Owners only sum, and every worker runs the whole update, as in an elastic job.

  [[nodiscard]] bool spans_hosts() const {
    for (const Machine& machine : machines) {
      if (machine.host != machines[0].host) return true;
    }
    return false;
  }
};

}  // namespace covey::plan
