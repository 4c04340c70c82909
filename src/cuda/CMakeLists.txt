# libcovey_cuda.so, which the core loads when it meets a model on a GPU. It builds by itself too, with only CUDA and NCCL's header.
cmake_minimum_required(VERSION 3.25)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)  # Later GPUs compile the last for themselves.
endif()
project(CoveyCuda LANGUAGES CXX CUDA)
find_package(CUDAToolkit REQUIRED)

# PyTorch's CUDA wheels bring the header.
find_program(NCCL_PYTHON NAMES ${Python_EXECUTABLE} python3 python)
execute_process(COMMAND ${NCCL_PYTHON} -c "import nvidia.nccl as n; print(n.__path__[0])"
                OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${package}/include REQUIRED)

add_library(covey_cuda MODULE driver.cpp kernels.cu)
set_target_properties(covey_cuda PROPERTIES
  CXX_STANDARD 20 CUDA_STANDARD 20 CXX_SCAN_FOR_MODULES OFF CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
target_include_directories(covey_cuda PRIVATE ../../include)
target_include_directories(covey_cuda SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
# Only for "quoted" includes: src/cuda must not shadow <cuda/...>. Without FMA the GPU's bits are the CPU's.
target_compile_options(covey_cuda PRIVATE -O3
  $<$<COMPILE_LANGUAGE:CXX>:-iquote${CMAKE_CURRENT_SOURCE_DIR}/..>
  $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-iquote${CMAKE_CURRENT_SOURCE_DIR}/.. --fmad=false>)
target_link_libraries(covey_cuda PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
target_link_options(covey_cuda PRIVATE -static-libstdc++ -static-libgcc LINKER:--no-undefined LINKER:--exclude-libs,ALL)
if(SKBUILD)
  install(TARGETS covey_cuda DESTINATION covey COMPONENT wheel)
else()
  include(GNUInstallDirs)
  install(TARGETS covey_cuda DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
