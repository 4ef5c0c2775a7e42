cmake_minimum_required(VERSION 3.18...3.31)
project(draftline LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_kernels NOMINSIZE
  csrc/bindings.cpp csrc/cache.cpp csrc/linear.cpp csrc/matrix.cpp csrc/memory.cpp csrc/model.cpp
  csrc/pool.cpp csrc/kernels/portable.cpp)
target_link_libraries(_kernels PRIVATE Threads::Threads)

# Row invariance needs every operation to round as written, whatever the tile's shape.
target_compile_options(_kernels PRIVATE -O3 -ffp-contract=off -fno-fast-math -fno-math-errno -Wall -Wextra)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  target_sources(_kernels PRIVATE csrc/kernels/avx2.cpp csrc/kernels/avx512.cpp)
  target_compile_definitions(_kernels PRIVATE DRAFTLINE_X86)
  set_source_files_properties(csrc/kernels/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(csrc/kernels/avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512bw;-mavx512dq;-mavx512vl;-mavx512vnni;-mfma;-mf16c")
endif()

install(TARGETS _kernels LIBRARY DESTINATION draftline/backends/native)
