#include "net/frame.h"

#include "base/text.h"

namespace covey::net {

std::string describe(const Call& call) {
  const std::string elements = cat(call.count, " ", name_of(call.dtype));
  switch (call.kind) {
    case Call::Kind::barrier: return "barrier()";
    case Call::Kind::all_reduce: return cat("all_reduce(", elements, ", ", name_of(call.op), ")");
    case Call::Kind::reduce_scatter: return cat("reduce_scatter(", elements, " per rank, ", name_of(call.op), ")");
    case Call::Kind::all_gather: return cat("all_gather(", elements, " per rank)");
    case Call::Kind::broadcast: return cat("broadcast(", elements, ", root ", call.root, ")");
    case Call::Kind::all_to_all: return cat("all_to_all(", elements, " per rank)");
    case Call::Kind::message: return cat("send or receive(", elements, ")");
    case Call::Kind::step: return cat("step() of optimizer ", call.root);
    case Call::Kind::pipeline: return "a pipeline's pass";
    case Call::Kind::split_layer:
      return cat(call.root % 2 == 0 ? "forward" : "backward", " of a split layer (parameter ", call.root / 2, ")");
  }
  return "an unknown call";
}

}  // namespace covey::net
