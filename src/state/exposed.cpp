#include "state/exposed.h"

#include <algorithm>

#include "group/forks.h"

namespace covey {

Exposed::Exposed(std::shared_ptr<Communicator> communicator, std::uint64_t id, std::size_t bytes,
                 net::Regions::Refresh refresh)
    : Exposed(std::move(communicator), id, net::Memory::make_private(bytes), std::move(refresh)) {}

Exposed::Exposed(std::shared_ptr<Communicator> communicator, std::uint64_t id, std::shared_ptr<net::Memory> memory,
                 net::Regions::Refresh refresh)
    : communicator_(std::move(communicator)), id_(id), memory_(std::move(memory)), refresh_(std::move(refresh)) {
  communicator_->engine().regions().expose(id_, memory_, communicator_->members(), refresh_);
}

Exposed::~Exposed() {
  if (!communicator_->engine().is_forked_copy()) communicator_->engine().regions().release(id_);
}

void Exposed::read(int rank, std::size_t offset, std::span<std::byte> into) const {
  if (rank == communicator_->rank()) {
    if (refresh_) refresh_(offset, {data() + offset, into.size()});
    std::copy_n(data() + offset, into.size(), into.begin());
  } else {
    refuse_inherited_group(communicator_->engine(), communicator_->size());
    communicator_->engine().regions().read(communicator_->job_rank(rank), id_, offset, into);
  }
}

void Exposed::read_block(int rank, std::size_t offset, const Block& block, const Matrix& whole) const {
  if (block.columns == whole.columns) return read(rank, offset, whole.slice(block.first_row, block.rows).span());
  const Matrix alone = Matrix::allocate(block.rows, block.columns, whole.dtype);
  read(rank, offset, alone.span());
  whole.copy_in(block, alone.data);
}

}  // namespace covey
