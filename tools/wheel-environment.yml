# What `./dev wheel` builds with, and what `pip install .` borrows where the C++ libraries are missing or too old.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx=14
  - sysroot_linux-64=2.28
  - cli11
  - cpp-httplib
  - nlohmann_json
  - libhwy
  - libsqlite=*=*_10*  # The builds without ICU, which needs a newer C++ library than wheels may ask for.
  - openssl
  - zlib
