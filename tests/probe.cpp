// One rank of the system tests' jobs.
//
//   sum BYTES         all-reduces once and checks every element
//   loop BYTES        says "ready" and all-reduces until something fails
//   late SECONDS      rank 1 is busy for so long before a barrier
//   save DIR STEPS N  trains and saves, and is killed before the save's Nth write, sync or rename
//   load DIR          prints the steps of a checkpoint, once it is sure that all its parts are of that step
//   bits              prints a hash of the weights after each of several ways of training, and of a product of factors
#include <dlfcn.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <thread>

#include "base/bytes.h"
#include "base/digest.h"
#include "base/log.h"
#include "base/time.h"
#include "kernels/product.h"
#include "toy.h"

namespace {

using covey::fail;

int calls_until_kill = 0;

template <class Function>
Function* survive_and_find(const char* name) {
  if (--calls_until_kill == 0) kill(getpid(), SIGKILL);
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

void sum(const covey::Group& group, std::vector<std::uint8_t>& values) {
  constexpr std::size_t kPeriod = 251;
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<std::uint8_t>(i % kPeriod + group.rank());
  group.all_reduce(values);
  const std::size_t size = group.size();
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i] != static_cast<std::uint8_t>(i % kPeriod * size + size * (size - 1) / 2))
      fail("element ", i, " is wrong");
  }
}

void checkpoint(const covey::Group& group, const std::vector<std::string>& words) {
  covey::test::Toy toy(group, {3, 10'000}, covey::SGD{.lr = 1, .momentum = 1});
  if (words[0] == "save") {
    for (int step = 0; step < std::stoi(words.at(2)); ++step) {
      toy.backward([](double, std::size_t) { return 1; });
      toy.step();
    }
    calls_until_kill = std::stoi(words.at(3));
    return toy.strategy->save(words[1], toy.state());
  }
  toy.strategy->load(words[1], toy.state());
  const auto steps = static_cast<float>(toy.strategy->steps());
  std::vector<float> velocity(3);
  toy.strategy->optimizer_state().read(0, 0, std::as_writable_bytes(std::span(velocity)));
  if (toy.weights(1).back() != -steps * (steps + 1) / 2 || velocity[2] != steps)
    fail("the parts are of different steps");
  std::cout << steps << "\n";
}

void print_hash(std::string_view what, std::span<const std::byte> bytes) {
  std::cout << covey::cat(what, ": ", covey::Sha256().add(covey::as_text(bytes)).hex(), "\n") << std::flush;
}

void print_bits(const covey::Group& group) {
  using covey::Compression;
  const std::vector<covey::TrainingOptions> ways = {{.strategy = "allreduce", .clip_norm = 0.3},
                                                    {.strategy = "allreduce", .compression = Compression::int8},
                                                    {.strategy = "allreduce", .compression = Compression::powersgd},
                                                    {.strategy = "reduction-server"},
                                                    {.strategy = "local-sgd", .local_steps = 4}};
  for (const covey::TrainingOptions& options : ways) {
    covey::test::Toy toy(group, {7, {130, 301}}, covey::AdamW{.lr = 0.01}, options);
    for (int step = 0; step < 12; ++step) {
      toy.strategy->set_samples(3 + group.rank());
      toy.backward(
          [&](double weight, std::size_t i) { return weight - double((i * (step + group.rank() + 1)) % 13) / 7; });
      toy.step();
    }
    while (toy.strategy->stand_in()) continue;
    print_hash(options.strategy, std::as_bytes(toy.weights(1)));
  }
  for (const covey::DType dtype : {covey::DType::float32, covey::DType::float64}) {
    const covey::kernels::Factors term = {covey::kernels::noise(37, 96, dtype, 1),
                                          covey::kernels::noise(37, 211, dtype, 2), 0.3};
    const covey::Matrix product = covey::Matrix::allocate(96, 211, dtype);
    covey::kernels::Product({term}, 211, dtype, true).compute(0, product);
    print_hash("product", product.span());
  }
}

void run(const std::vector<std::string>& words) {
  const covey::Group group = covey::init();
  if (words.at(0) == "save" || words[0] == "load") return checkpoint(group, words);
  if (words[0] == "bits") return print_bits(group);
  if (words[0] == "late") {
    if (group.rank() == 1) std::this_thread::sleep_for(covey::Seconds(std::stod(words.at(1))));
    return group.barrier();
  }
  std::vector<std::uint8_t> values(std::stoull(words.at(1)));
  sum(group, values);
  std::cout << "ready: rank " << group.rank() << " of " << group.size() << ", pid " << getpid() << "\n" << std::flush;
  while (words[0] == "loop") sum(group, values);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's own names are reserved.
extern "C" int fsync(int fd) { return survive_and_find<int(int)>("fsync")(fd); }
extern "C" int rename(const char* from, const char* to) noexcept {
  return survive_and_find<int(const char*, const char*)>("rename")(from, to);
}
extern "C" std::size_t fwrite(const void* data, std::size_t size, std::size_t count, FILE* file) {
  return survive_and_find<std::size_t(const void*, std::size_t, std::size_t, FILE*)>("fwrite")(data, size, count, file);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

int main(int argc, char** argv) {
  try {
    run({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    covey::log(error.what());
    return 1;
  }
}
