cmake_minimum_required(VERSION 3.18...3.31)
project(draftline LANGUAGES CXX)

option(DRAFTLINE_KERNEL_TESTS "Build tests/kernels, which needs no Python, instead of the extension")
set(DRAFTLINE_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Threads REQUIRED)

add_library(core STATIC
  csrc/cache/kv_cache.cpp csrc/cache/recurrent_cache.cpp csrc/gemm/matrix.cpp csrc/gemm/portable.cpp
  csrc/layers/attention.cpp csrc/layers/delta_net.cpp csrc/layers/linear.cpp csrc/layers/moe.cpp
  csrc/layers/output.cpp csrc/runtime/memory.cpp csrc/runtime/model.cpp csrc/runtime/pass.cpp
  csrc/runtime/pool.cpp csrc/runtime/self_check.cpp)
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
  target_sources(core PRIVATE
    csrc/gemm/avx2.cpp csrc/gemm/avx512.cpp csrc/gemm/avx512amd.cpp csrc/gemm/avx512bw.cpp)
  target_compile_definitions(core PUBLIC DRAFTLINE_X86)
  set_source_files_properties(csrc/gemm/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set(avx512 "-mavx512bw;-mavx512dq;-mavx512vl;-mfma;-mf16c")
  set_source_files_properties(csrc/gemm/avx512bw.cpp PROPERTIES COMPILE_OPTIONS "${avx512}")
  set_source_files_properties(csrc/gemm/avx512.cpp csrc/gemm/avx512amd.cpp
    PROPERTIES COMPILE_OPTIONS "${avx512};-mavx512vnni")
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
