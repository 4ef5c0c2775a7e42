# Builds with the Clang in PyPI's ziglang, for DRAFTLINE_TARGET, such as x86_64-windows-gnu. It has every
# target's headers and libraries, and takes the same options for all, so CMake is told of no system.
set(CMAKE_SYSTEM_NAME Generic)
string(REGEX MATCH "^[^-]+" CMAKE_SYSTEM_PROCESSOR "$ENV{DRAFTLINE_TARGET}")
file(TO_CMAKE_PATH "$ENV{DRAFTLINE_ZIG}" zig)
set(CMAKE_CXX_COMPILER "${zig}" c++ -target $ENV{DRAFTLINE_TARGET})
set(CMAKE_CXX_COMPILER_WORKS ON)
# -c keeps CMake's probes from linking, for which zig would spend minutes on a debug build of libc++.
set(CMAKE_CXX_FLAGS_INIT "-fPIC -g0 -c")
set(CMAKE_CXX_CREATE_SHARED_MODULE "<CMAKE_CXX_COMPILER> -O2 -shared -s <LINK_FLAGS> -o <TARGET> <OBJECTS> <LINK_LIBRARIES>")
set(ZIG_TARGET $ENV{DRAFTLINE_TARGET})
