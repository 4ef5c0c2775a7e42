cmake_minimum_required(VERSION 3.18...3.31)
project(draftline LANGUAGES CXX)

option(DRAFTLINE_KERNEL_TESTS "Build tests/kernels, which needs no Python, instead of the extension")
set(DRAFTLINE_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)

add_library(core STATIC
  csrc/cache/kv_cache.cpp csrc/cache/recurrent_cache.cpp csrc/gemm/matrix.cpp csrc/gemm/portable.cpp
  csrc/layers/attention.cpp csrc/layers/delta_net.cpp csrc/layers/linear.cpp csrc/layers/moe.cpp
  csrc/layers/output.cpp csrc/runtime/memory.cpp csrc/runtime/model.cpp csrc/runtime/pass.cpp
  csrc/runtime/pool.cpp csrc/runtime/self_check.cpp)
# One unit reads the standard headers once. Kernels have flags of their own, and stay out of it.
set_target_properties(core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(csrc/gemm/portable.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(core PUBLIC csrc)
target_link_libraries(core PUBLIC Threads::Threads)

# Batch invariance needs every operation to round as written, whatever the tile's shape.
target_compile_options(core PUBLIC -ffp-contract=off -fno-fast-math -fno-math-errno -Wall -Wextra)

if(DRAFTLINE_SANITIZE)
  target_compile_options(core PUBLIC -O2 -g1 -fsanitize=${DRAFTLINE_SANITIZE} -fno-sanitize-recover=all
    -fno-sanitize-address-use-after-scope)  # which would keep every vector of a tile in memory
  target_link_options(core PUBLIC -fsanitize=${DRAFTLINE_SANITIZE})
  target_compile_definitions(core PUBLIC DRAFTLINE_CHECKED_MEMORY)
else()
  target_compile_options(core PUBLIC -O3)
endif()

set(processor "${CMAKE_SYSTEM_PROCESSOR}")
if(CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
endif()
if(processor MATCHES "^(x86_64|AMD64)$")
  file(GLOB generator csrc/gemm/x86/*.py)
  foreach(set avx2 avx512)
    add_custom_command(OUTPUT ${set}_tiles.h DEPENDS ${generator}
      COMMAND Python::Interpreter -B ${CMAKE_SOURCE_DIR}/csrc/gemm/x86 ${set} ${set}_tiles.h)
    target_sources(core PRIVATE csrc/gemm/${set}.cpp ${set}_tiles.h)
  endforeach()
  target_include_directories(core PRIVATE ${CMAKE_BINARY_DIR})
  target_compile_definitions(core PUBLIC DRAFTLINE_X86)
  set_source_files_properties(csrc/gemm/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(csrc/gemm/avx512.cpp
    PROPERTIES COMPILE_OPTIONS "-mavx512bw;-mavx512dq;-mavx512vl;-mfma;-mf16c")
elseif(processor MATCHES "^(aarch64|arm64)$")
  target_sources(core PRIVATE csrc/gemm/neon.cpp)
  target_compile_definitions(core PUBLIC DRAFTLINE_ARM)
  set_source_files_properties(csrc/gemm/neon.cpp PROPERTIES COMPILE_OPTIONS "-march=armv8.2-a+dotprod")
endif()

if(DRAFTLINE_KERNEL_TESTS)
  add_executable(kernel_tests tests/kernels/kernel_tests.cpp)
  target_link_libraries(kernel_tests PRIVATE core)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_kernels NOMINSIZE csrc/bindings.cpp)
target_link_libraries(_kernels PRIVATE core)
install(TARGETS _kernels LIBRARY DESTINATION draftline/backends/native)

nanobind_add_module(_loops NOMINSIZE csrc/step/bindings.cpp csrc/step/draft_tree.cpp
  csrc/step/next_token_table.cpp csrc/step/sampler.cpp)
set_target_properties(_loops PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(_loops PRIVATE core)  # for its options alone
install(TARGETS _loops LIBRARY DESTINATION draftline)
