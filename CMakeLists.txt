cmake_minimum_required(VERSION 3.18...3.31)
project(draftline LANGUAGES CXX)

option(DRAFTLINE_KERNEL_TESTS "Build tests/kernels, which needs no Python, instead of the extension")
set(DRAFTLINE_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)

include_directories(csrc)
add_link_options(-pthread)

# Batch invariance needs every operation to round as written, whatever the tile's shape.
add_compile_options(-ffp-contract=off -fno-fast-math -fno-math-errno -Wall -Wextra)

if(DRAFTLINE_SANITIZE)
  add_compile_options(-O2 -g1 -fsanitize=${DRAFTLINE_SANITIZE} -fno-sanitize-recover=all
    -fno-sanitize-address-use-after-scope)  # which would keep every vector of a tile in memory
  add_link_options(-fsanitize=${DRAFTLINE_SANITIZE})
  add_compile_definitions(DRAFTLINE_CHECKED_MEMORY)
else()
  add_compile_options(-O3)
endif()

add_library(core OBJECT
  csrc/cache/kv_cache.cpp csrc/cache/recurrent_cache.cpp csrc/gemm/matrix.cpp csrc/gemm/portable.cpp
  csrc/layers/attention.cpp csrc/layers/delta_net.cpp csrc/layers/linear.cpp csrc/layers/moe.cpp
  csrc/layers/output.cpp csrc/runtime/memory.cpp csrc/runtime/model.cpp csrc/runtime/pass.cpp
  csrc/runtime/pool.cpp csrc/runtime/self_check.cpp csrc/runtime/system.cpp)
# One unit reads the standard headers once. Kernels have flags of their own, and stay out of it.
set_target_properties(core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(csrc/gemm/portable.cpp csrc/runtime/system.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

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
  if(NOT ZIG_TARGET)
    set_source_files_properties(csrc/gemm/neon.cpp PROPERTIES COMPILE_OPTIONS "-march=armv8.2-a+dotprod")
  elseif(ZIG_TARGET MATCHES linux)  # every Mac has them
    set_source_files_properties(csrc/gemm/neon.cpp PROPERTIES COMPILE_OPTIONS "-mcpu=generic+v8_2a+dotprod")
  endif()
endif()

if(DRAFTLINE_KERNEL_TESTS)
  add_executable(kernel_tests tests/kernels/kernel_tests.cpp)
  target_link_libraries(kernel_tests PRIVATE core)
  return()
endif()

# The modules are put together here, since FindPython and nanobind's helpers cannot be given another
# system's Python. scikit-build-core names this one's, and packaging/wheels.py any other.
if(NOT PYTHON_HEADERS)
  file(TO_CMAKE_PATH "${Python_INCLUDE_DIR}" PYTHON_HEADERS)
  set(STABLE_ABI "${SKBUILD_SABI_COMPONENT}")
endif()
if(NOT EXISTS "${PYTHON_HEADERS}/Python.h")
  message(FATAL_ERROR "This Python has no headers. Install them (python3-dev or python3-devel), or use a wheel.")
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -c "import nanobind; print(nanobind.__path__[0], end='')"
  OUTPUT_VARIABLE nanobind)
file(TO_CMAKE_PATH "${nanobind}" nanobind)

add_library(nanobind OBJECT "${nanobind}/src/nb_combined.cpp")
target_include_directories(nanobind SYSTEM PUBLIC
  "${PYTHON_HEADERS}" "${nanobind}/include" "${nanobind}/ext/robin_map/include")
target_compile_definitions(nanobind PRIVATE NB_COMPACT_ASSERTIONS)
if(STABLE_ABI)
  target_compile_definitions(nanobind PUBLIC Py_LIMITED_API=0x030C0000)
  target_compile_options(nanobind PUBLIC -include stdio.h)  # nanobind expects it of Python.h
endif()
target_compile_options(nanobind PRIVATE -fno-strict-aliasing -w)

set_property(GLOBAL PROPERTY TARGET_SUPPORTS_SHARED_LIBS ON)
function(add_module name destination)
  add_library(${name} MODULE ${ARGN})
  target_link_libraries(${name} PRIVATE nanobind)
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX .so UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  if(ZIG_TARGET MATCHES windows)
    set_target_properties(${name} PROPERTIES SUFFIX .pyd)
    target_link_libraries(${name} PRIVATE "${PYTHON_HEADERS}/../libs/python$<IF:$<BOOL:${STABLE_ABI}>,3,311>.lib")
  elseif(APPLE OR ZIG_TARGET MATCHES macos)
    target_link_options(${name} PRIVATE "SHELL:-undefined dynamic_lookup")
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION ${destination})
endfunction()

add_module(_kernels draftline/backends/native csrc/bindings.cpp)
target_link_libraries(_kernels PRIVATE core)
add_module(_loops draftline
  csrc/step/bindings.cpp csrc/step/draft_tree.cpp csrc/step/next_token_table.cpp csrc/step/sampler.cpp)
