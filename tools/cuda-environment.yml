# What `./dev cuda` builds libcovey_cuda.so with.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cuda-nvcc=13.0
  - cuda-version=13.0
  - nccl
