#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "covey/follower.h"
#include "state/checkpoint_folder.h"
#include "trainer/commands.h"
#include "trainer/evaluation.h"
#include "trainer/record.h"

namespace covey::trainer {

void follow_run(JobFile job, const std::filesystem::path& out, const GroupOptions& options) {
  // Saves are due every so often, and each may be late by a whole start.
  const double patience = job.save_every_seconds + options.start_timeout;
  Follower follower(out / RunFolder::kLatest);
  auto checkpoint = follower.next(options.timeout);
  if (!checkpoint && std::filesystem::exists(out)) checkpoint = follower.next(patience);
  if (!checkpoint)
    return log("the evaluator found no checkpoint in ", out.string(), "; it must share that folder with the chief");
  const Group alone = init({});
  Dataset data = load_dataset(job, alone);
  if (data.test.indices.empty()) fail(job.data.place, ": an evaluator needs a test file or a holdout");
  Learner learner(job.model, data.encoding, 0, job.device);
  for (; checkpoint; checkpoint = follower.next(patience)) {
    learner.load_weights(checkpoint->folder);
    const Evaluation test = evaluate(alone, learner, data, job);
    nlohmann::ordered_json line = {{"step", checkpoint->step}};
    const std::string words = describe(test, job.model.task, line);
    const bool is_best = follower.export_if_best(score_of(test, job.model.task), out / RunFolder::kExport);
    if (!(std::ofstream(out / "evaluations.jsonl", std::ios::app) << line.dump() << "\n"))
      fail_errno("cannot write in " + out.string());
    std::cout << "step " << checkpoint->step << words << (is_best ? "  exported\n" : "\n") << std::flush;
    const auto position = CheckpointFolder(checkpoint->folder).read_manifest().data;
    if (position && position->position.epoch >= job.epochs) return;
  }
}

}  // namespace covey::trainer
