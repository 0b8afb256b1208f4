cmake_minimum_required(VERSION 3.22)
project(engine_native LANGUAGES NONE)

set(HOW_TO_GET_TOOLS
    "On Debian and Ubuntu: apt install g++ python3-dev. On Fedora: dnf install gcc-c++ python3-devel.")
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "engine-native needs a C++ compiler. ${HOW_TO_GET_TOOLS}")
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

# Where several files hold a copy of one inline function, the linker keeps the first. So the files
# are listed in rising order of the instructions that they may use.
add_library(
  kernels OBJECT
  csrc/attention.cpp
  csrc/dispatch.cpp
  csrc/linear.cpp
  csrc/lora.cpp
  csrc/matrix.cpp
  csrc/micro_batch.cpp
  csrc/operations/layers.cpp
  csrc/operations/primitives.cpp
  csrc/operations/products.cpp
  csrc/operations/rows.cpp
  csrc/packing.cpp
  csrc/program.cpp
  csrc/recurrent.cpp
  csrc/routing.cpp
  csrc/stack_part.cpp
  csrc/thread_pool.cpp
  csrc/isa/portable.cpp)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  target_sources(kernels PRIVATE csrc/isa/avx2.cpp csrc/isa/avx512.cpp)
  set_source_files_properties(csrc/isa/avx2.cpp PROPERTIES COMPILE_FLAGS "-mavx2 -mfma -mf16c")
  set_source_files_properties(
    csrc/isa/avx512.cpp PROPERTIES COMPILE_FLAGS
    "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mprfchw -mfma -mf16c")
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  target_sources(kernels PRIVATE csrc/isa/neon.cpp)
  set_source_files_properties(csrc/isa/neon.cpp PROPERTIES COMPILE_FLAGS "-march=armv8.2-a+dotprod")
endif()
target_include_directories(kernels PUBLIC csrc)
target_link_libraries(kernels PUBLIC Threads::Threads)
# Without FMA contraction a token's result is the same in a tile of any size.
target_compile_options(kernels PUBLIC -Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno
                                      -fno-trapping-math -fopenmp-simd)
# Off in a user's pip install, whose compiler may know newer warnings.
if(NOT SKBUILD)
  set(NATIVE_WERROR ON)
endif()
if(NATIVE_WERROR)
  target_compile_options(kernels PUBLIC -Werror)
endif()

option(NATIVE_MODULE "Build the Python module" ON)
if(NATIVE_MODULE)
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
  if(NOT Python_FOUND)
    message(FATAL_ERROR "engine-native needs Python's headers. ${HOW_TO_GET_TOOLS}")
  endif()
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_kernels NB_SUPPRESS_WARNINGS csrc/bindings.cpp)
  target_link_libraries(_kernels PRIVATE kernels)
  install(TARGETS _kernels LIBRARY DESTINATION engine_native)
endif()

option(NATIVE_TESTS "Build the kernels' tests" OFF)
if(NATIVE_TESTS)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/csrc/*.cpp)
  add_executable(kernel_tests ${test_sources})
  target_link_libraries(kernel_tests PRIVATE kernels)
endif()
