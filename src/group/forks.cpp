#include "group/forks.h"

#include "base/text.h"
#include "group/discovery.h"

namespace covey {

void refuse_inherited_group(const net::ProgressEngine& engine, int size) {
  if (!engine.is_forked_copy() || (size == 1 && discover().size == 1)) return;
  fail("this process was forked from ", engine.name(engine.rank()),
       " and cannot make calls on its parent's group; make them in the parent, or give the child a RANK of its own "
       "and use the group that init() returns there");
}

}  // namespace covey
