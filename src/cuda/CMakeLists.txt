# libcovey_cuda.so, which the core loads when it meets a model on a GPU. It builds by itself too, with only CUDA and NCCL's header.
cmake_minimum_required(VERSION 3.25)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)  # Later GPUs compile the last for themselves.
endif()
project(CoveyCuda LANGUAGES CXX CUDA)

# PyTorch's CUDA wheels bring the header.
find_program(NCCL_PYTHON NAMES ${Python_EXECUTABLE} python3 python)
execute_process(COMMAND ${NCCL_PYTHON} -c "import nvidia.nccl as n; print(n.__path__[0])"
                OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${package}/include REQUIRED)

add_library(covey_cuda MODULE driver.cpp kernels.cu)
set_target_properties(covey_cuda PROPERTIES
  CUDA_RUNTIME_LIBRARY Static
  CXX_STANDARD 20 CXX_SCAN_FOR_MODULES OFF CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
target_include_directories(covey_cuda PRIVATE ../../include)
# The compiler knows its toolkit. Debian 12's FindCUDAToolkit fails on one that lacks libnvToolsExt.
target_include_directories(covey_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${NCCL_INCLUDE_DIR})
# Only for "quoted" includes: src/cuda must not shadow <cuda/...>. Without FMA the GPU's bits are the CPU's.
target_compile_options(covey_cuda PRIVATE -O3
  $<$<COMPILE_LANGUAGE:CXX>:-iquote${CMAKE_CURRENT_SOURCE_DIR}/..>
  $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-iquote${CMAKE_CURRENT_SOURCE_DIR}/.. --fmad=false>)
# Debian 12's CMake turns CUDA_STANDARD 20 into C++17.
target_compile_options(covey_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
target_link_libraries(covey_cuda PRIVATE ${CMAKE_DL_LIBS})
target_link_options(covey_cuda PRIVATE -static-libstdc++ -static-libgcc LINKER:--no-undefined LINKER:--exclude-libs,ALL)
if(SKBUILD)
  install(TARGETS covey_cuda DESTINATION covey COMPONENT wheel)
else()
  include(GNUInstallDirs)
  install(TARGETS covey_cuda DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
