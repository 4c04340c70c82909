#pragma once

namespace covey::cluster {

/// Follows the Recipe in kRecipeVariable, in the job's folder, and prints the interpreter that the job is to use.
int run_environment_builder();

}  // namespace covey::cluster
