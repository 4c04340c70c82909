#pragma once

#include "covey/error.h"

namespace covey::net {

/// The connection could not be made or ended early; a later try may work.
class ConnectionError : public Error {
 public:
  using Error::Error;
};

/// The listener has another key, job or wire version; trying again will not help.
class RefusedError : public Error {
 public:
  using Error::Error;
};

}  // namespace covey::net
