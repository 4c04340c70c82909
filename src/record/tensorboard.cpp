#include "record/tensorboard.h"

#include <unistd.h>

#include <iomanip>

#include "base/bytes.h"
#include "net/address.h"

namespace covey::record {
namespace {

// The numbers of the fields in TensorFlow's event.proto and summary.proto.
constexpr unsigned kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7;
constexpr unsigned kStatus = 1, kStarted = 1, kValue = 1, kTag = 1, kSimpleValue = 2;

enum Wire : unsigned { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

std::string varint(std::uint64_t value) {
  std::string bytes;
  for (; value >= 0x80U; value >>= 7U) bytes += static_cast<char>(value | 0x80U);
  return bytes + static_cast<char>(value);
}

std::string field(unsigned number, Wire wire, std::string_view value) {
  return cat(varint(number << 3U | wire), wire == kBytes ? varint(value.size()) : "", value);
}

// Returns CRC-32C, masked as the TFRecord format requires.
std::uint32_t masked_checksum(std::string_view bytes) {
  std::uint32_t sum = ~0U;
  for (const char byte : bytes) {
    sum ^= static_cast<std::uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) sum = (sum >> 1U) ^ ((sum & 1U) * 0x82f63b78U);
  }
  return std::rotr(~sum, 15) + 0xa282ead8U;
}

}  // namespace

// Readers take a folder's files in the order of their names.
TensorBoard::TensorBoard(const std::filesystem::path& folder, double time, std::int64_t first_step)
    : file_(folder / cat("events.out.tfevents.", std::fixed, std::setprecision(6), time, ".", net::host_name(), ".",
                         getpid()),
            std::ios::trunc) {
  add_event(time, 0, field(kFileVersion, kBytes, "brain.Event:2"));
  add_event(time, first_step, field(kSessionLog, kBytes, field(kStatus, kVarint, varint(kStarted))));
}

void TensorBoard::add_scalar(double time, std::int64_t step, std::string_view name, double value) {
  const std::string entry =
      field(kTag, kBytes, name) + field(kSimpleValue, kFixed32, Writer().put(static_cast<float>(value)).bytes());
  add_event(time, step, field(kSummary, kBytes, field(kValue, kBytes, entry)));
}

void TensorBoard::add_event(double time, std::int64_t step, std::string_view content) {
  const std::string event =
      cat(field(kWallTime, kFixed64, Writer().put(time).bytes()), field(kStep, kVarint, varint(step)), content);
  for (const std::string& part : {Writer().put<std::uint64_t>(event.size()).bytes(), event})
    file_.add(part + Writer().put(masked_checksum(part)).bytes());
}

}  // namespace covey::record
