// MPI's side of `covey bench allreduce --json`, timed in the same way.
#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <vector>

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  for (const int bytes : {4 << 10, 1 << 20, 64 << 20}) {
    constexpr int kWarmUp = 2;
    const int calls = kWarmUp + std::clamp((256 << 20) / bytes, 5, 2000);
    std::vector<float> values(bytes / sizeof(float));
    std::vector<double> times(calls);
    for (double& time : times) {
      std::ranges::fill(values, static_cast<float>(rank + 1));
      MPI_Barrier(MPI_COMM_WORLD);
      const auto start = std::chrono::steady_clock::now();
      MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
    }
    const int sum = size * (size + 1) / 2;
    if (std::ranges::count(values, static_cast<float>(sum)) != std::ssize(values)) MPI_Abort(MPI_COMM_WORLD, 1);
    MPI_Allreduce(MPI_IN_PLACE, times.data(), calls, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    std::sort(times.begin() + kWarmUp, times.end());
    if (rank == 0) std::cout << R"({"bytes": )" << bytes << R"(, "us": )" << times[(kWarmUp + calls) / 2] << "}\n";
  }
  MPI_Finalize();
}
