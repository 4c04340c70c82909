#pragma once

#include "gpu/fabric.h"
#include "gpu/gpu_arena.h"
#include "gpu/nccl_queue.h"
#include "worker/report.h"
#include "worker/worker.h"

namespace covey {

/// Moves a resident model's gradients to the owners of its pieces, and their results back, through NCCL.
///
/// NCCL needs the same calls on all ranks, while backward passes may differ. So the arena is cut into fixed *stripes*,
/// each with a slice for every rank, and in a *round* every rank sends each stripe once, from the last to the first.
/// A rank *releases* a stripe as soon as its gradients are there, or else after the reports, and it leaves once all
/// have. If the reports show that something has changed since its release, or was left out, a second round follows.
/// Where several optimizers share a GPU, every stripe waits for the reports; `gpu::LaunchOrder` says why.
class GpuExchange {
 public:
  /// A piece of a parameter, with its place when encoded: among all of the parameter's pieces, and among its owner's.
  struct Part {
    std::size_t parameter = 0;
    Piece piece;
    std::size_t encoded_offset = 0;
    std::size_t encoded_bytes = 0;
    std::size_t inbox_offset = 0;
    bool adjoins_previous = false;  ///< It directly follows the previous part in every kind of memory, on every rank.
  };

  /// Collective.
  GpuExchange(Worker& worker, Compression form);

  [[nodiscard]] const Pieces& pieces() const { return pieces_; }
  [[nodiscard]] const std::vector<Part>& parts() const { return parts_; }
  /// Returns a kernel job on that part, with no target yet.
  [[nodiscard]] gpu::KernelJob job_on(const Part& part) const;

  void send(std::size_t parameter);

  /// The first is called before each swap of reports, and the second after it.
  void describe(Report& own) const;
  void hear(std::span<const Report> reports, std::span<const std::span<const std::uint8_t>> forms);
  /// After this call, work on the side lane may read the terms.
  void deliver(const Contributions& from);
  [[nodiscard]] gpu::Term term_of(int rank, const Part& part, double weight);

  /// Returns where an update of this rank's part leaves its change, if changes are compressed.
  [[nodiscard]] std::byte* changes_of(const Part& part);
  /// Sends every owner's results to all ranks, and makes the caller's stream wait for them.
  void publish(Arena::Half half, const GpuArena::Chosen& is_new);
  void forget_residuals();

 private:
  void make_room(std::size_t parameter);
  [[nodiscard]] bool may_send_early();
  void release_stripe();
  void send_stripe(std::size_t stripe);
  void finish_round();
  void spread(Arena::Half half, bool is_encoded, const GpuArena::Chosen& is_new);
  /// These two add a job to `jobs_`.
  void encode(const Part& part, std::initializer_list<gpu::Term> terms);
  void add_to(std::byte* target, const Part& part, std::initializer_list<gpu::Term> terms);
  void keep_residuals(const Contributions& from);
  [[nodiscard]] std::span<const Part> parts_of(std::size_t stripe) const;
  [[nodiscard]] gpu::Term encoded(const Part& part, double weight);
  [[nodiscard]] std::byte* encoded_place(const Part& part);

  Worker& worker_;
  GpuArena& twin_;
  gpu::Gpu& gpu_;
  int rank_;
  Compression form_;
  std::size_t slice_bytes_;
  Pieces pieces_;
  std::vector<Part> parts_;
  std::vector<std::size_t> borders_;           // Each stripe's first part, followed by the number of parts.
  std::vector<gpu::ParameterMemory> inboxes_;  // By sender.
  std::optional<gpu::ParameterMemory> encoded_;
  std::optional<gpu::ParameterMemory>
      residuals_;  // Of weights where this rank is the owner, and of gradients elsewhere.
  gpu::LaunchOrder& order_;
  std::unique_ptr<gpu::Fabric> fabric_;
  gpu::KernelJobs jobs_;

  std::span<const Report> reports_;
  std::vector<bool> is_wanted_;  // Some rank has had a gradient for it.
  std::vector<bool> is_offered_;
  std::size_t held_;  // Stripes that this round has yet to release.
  bool is_stale_ = false;
  bool has_arrived_ = false;
  bool has_kept_residuals_ = false;
  bool has_told_of_holding_ = false;
  std::unique_ptr<gpu::NcclQueue> queue_;  // It owns the side lane and `jobs_` until the round is finished.
};

}  // namespace covey
