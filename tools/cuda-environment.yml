# What libcovey_cuda.so is built with, by `./dev cuda` and for wheels.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cuda-nvcc=12.0  # The oldest 12, whose code every driver for CUDA 12 or later can run and compile.
  - cuda-version=12.0
  - sysroot_linux-64=2.28
  - nccl
