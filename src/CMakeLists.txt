# One target for each folder. A folder links only those above it, so a wrong dependency fails to link.
function(covey_library folder)
  cmake_parse_arguments(ARG "" "" "PUBLIC;PRIVATE" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_library(covey_${folder} STATIC ${sources})
  target_compile_features(covey_${folder} PUBLIC cxx_std_20)
  target_include_directories(covey_${folder} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  # Only for "quoted" includes: src/torch must not shadow <torch/...>.
  target_compile_options(covey_${folder} PUBLIC $<BUILD_INTERFACE:-iquote${CMAKE_CURRENT_SOURCE_DIR}>)
  target_link_libraries(covey_${folder} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
  set_target_properties(covey_${folder} PROPERTIES EXPORT_NAME ${folder})
endfunction()

set(json $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

covey_library(base PUBLIC Threads::Threads PRIVATE OpenSSL::Crypto ZLIB::ZLIB ${CMAKE_DL_LIBS})
covey_library(kernels PUBLIC covey_base PRIVATE hwy::hwy)
target_include_directories(covey_kernels PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})  # Highway includes each source again.
target_compile_options(covey_kernels PRIVATE -ffp-contract=off)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
  # The kernels keep vectors in arrays, which SVE's cannot be in. Every CPU that has SVE has NEON too.
  target_compile_definitions(covey_kernels PRIVATE "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
endif()
covey_library(net PUBLIC covey_kernels PRIVATE OpenSSL::SSL ${CMAKE_DL_LIBS})
# Where dlopen() finds libcovey_mpi.so and libcovey_cuda.so, if they are there.
target_link_options(covey_net INTERFACE $<BUILD_INTERFACE:-Wl,-rpath,${PROJECT_BINARY_DIR}/lib>
                    $<INSTALL_INTERFACE:-Wl,-rpath,$<INSTALL_PREFIX>/${CMAKE_INSTALL_LIBDIR}>)
if(COVEY_MPI)
  add_library(covey_mpi MODULE mpi/calls.cpp)
  target_compile_options(covey_mpi PRIVATE -iquote${CMAKE_CURRENT_SOURCE_DIR})
  target_compile_definitions(covey_mpi PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
  target_link_libraries(covey_mpi PRIVATE MPI::MPI_C)
  if(SKBUILD)
    install(TARGETS covey_mpi DESTINATION covey COMPONENT wheel)
  else()
    install(TARGETS covey_mpi DESTINATION ${CMAKE_INSTALL_LIBDIR})
  endif()
endif()
covey_library(store PUBLIC covey_net PRIVATE $<IF:$<TARGET_EXISTS:SQLite3::SQLite3>,SQLite3::SQLite3,SQLite::SQLite3>)
covey_library(group PUBLIC covey_store PRIVATE ${json})
covey_library(plan PUBLIC covey_base)
covey_library(state PUBLIC covey_group covey_plan PRIVATE ${json})
covey_library(gpu PUBLIC covey_state PRIVATE ${CMAKE_DL_LIBS})
covey_library(server PUBLIC covey_state PRIVATE ${json})
covey_library(record PUBLIC covey_state PRIVATE ${json})

# The training layer.
covey_library(exchange PUBLIC covey_state)
covey_library(config PUBLIC covey_exchange covey_server)
covey_library(worker PUBLIC covey_config covey_gpu)
covey_library(layers PUBLIC covey_worker)
covey_library(tuning PUBLIC covey_worker)
covey_library(pipeline PUBLIC covey_tuning)
covey_library(strategy PUBLIC covey_layers covey_pipeline)
covey_library(step PUBLIC covey_strategy)
covey_library(async PUBLIC covey_step)
covey_library(elastic PUBLIC covey_async)
covey_library(gpu_step PUBLIC covey_step)
covey_library(engine PUBLIC covey_elastic covey_gpu_step covey_record)

add_library(covey_covey INTERFACE)
target_link_libraries(covey_covey INTERFACE covey_engine)
set_target_properties(covey_covey PROPERTIES EXPORT_NAME covey)
add_library(Covey::covey ALIAS covey_covey)
set(installed base kernels net store group plan state gpu server record exchange config worker layers tuning pipeline
    strategy step async elastic gpu_step engine covey)
list(TRANSFORM installed PREPEND covey_)
install(TARGETS ${installed} EXPORT CoveyTargets)

covey_library(cluster PUBLIC covey_record PRIVATE ${json})

# Optimising CLI11 anew for each verb takes minutes, and gains nothing. But of a template's copies the linker keeps the
# first, so the core's objects must come before the verbs'.
covey_library(cli PUBLIC covey_cluster covey_server covey_record PRIVATE CLI11::CLI11 httplib::httplib ${json})
target_compile_definitions(covey_cli PRIVATE COVEY_VERSION="${PROJECT_VERSION}")
target_compile_options(covey_cli PRIVATE -O0)
set_source_files_properties(cli/bench.cpp PROPERTIES COMPILE_OPTIONS -O3)
set(core base kernels net store group state plan server record cluster)
list(TRANSFORM core REPLACE ".+" "$<TARGET_OBJECTS:covey_\\0>")
add_executable(covey ${core})
set_target_properties(covey PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(covey PRIVATE covey_cli)
set_target_properties(covey PROPERTIES INSTALL_RPATH $ORIGIN/../${CMAKE_INSTALL_LIBDIR})
install(TARGETS covey)

if(COVEY_TORCH)
  covey_library(torch PUBLIC covey_engine LibTorch::cpu)
  add_library(Covey::torch ALIAS covey_torch)
  install(TARGETS covey_torch EXPORT CoveyTargets)

  find_package(tomlplusplus CONFIG REQUIRED)
  file(GLOB trainer_sources CONFIGURE_DEPENDS trainer/*.cpp)
  add_executable(covey-trainer ${trainer_sources})
  target_link_libraries(covey-trainer PRIVATE covey_torch tomlplusplus::tomlplusplus ZLIB::ZLIB ${json})
  set_target_properties(covey-trainer PROPERTIES INSTALL_RPATH $ORIGIN/../${CMAKE_INSTALL_LIBDIR})
  install(TARGETS covey-trainer)
endif()
