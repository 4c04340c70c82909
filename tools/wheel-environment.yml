# What `pip install .` borrows on a machine that has conda and lacks the C++ libraries.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cxx-compiler
  - cli11
  - cpp-httplib
  - nlohmann_json
  - libhwy
  - libsqlite=*=*_10*  # The builds without ICU, which needs a newer C++ library than wheels may ask for.
  - openssl
  - zlib
