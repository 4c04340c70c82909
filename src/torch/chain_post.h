#pragma once

#include <ATen/core/Tensor.h>

#include "pipeline/mailbox.h"

namespace covey::torch {

/// The messages between the stages of a chain in one call.
class ChainPost {
 public:
  enum class Kind : std::uint8_t { rows, forward, backward, totals, failure };
  struct Header {
    Kind kind = Kind::rows;
    std::uint8_t wants_gradient = 0;
    std::int32_t micro_batch = 0;
    std::int32_t segment = 0;
    double number = 0;
  };
  struct Message {
    int sender = 0;
    Header header;
    std::vector<at::Tensor> tensors;
    std::string text;
  };

  explicit ChainPost(std::unique_ptr<pipeline::Mailbox> mailbox) : mailbox_(std::move(mailbox)) {}

  void send(int rank, const Header& header, const std::vector<at::Tensor>& tensors = {}, std::string_view text = "");
  std::optional<Message> receive(bool may_wait);
  void close() { mailbox_->close(); }

 private:
  std::unique_ptr<pipeline::Mailbox> mailbox_;
};

}  // namespace covey::torch
