cmake_minimum_required(VERSION 3.18)
project(longstride LANGUAGES CXX)

option(LONGSTRIDE_EMULATE "Build the AVX-512 sets on SIMDe, to test them on a machine with AVX2 only" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

include_directories(csrc)
nanobind_add_module(_native NB_STATIC csrc/runtime/module.cpp csrc/runtime/sets.cpp csrc/runtime/team.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)
set_source_files_properties(csrc/runtime/team.cpp PROPERTIES COMPILE_OPTIONS -O2)
install(TARGETS _native LIBRARY DESTINATION longstride/kernels/cpu)

# Compiles every kernel into the namespace longstride::NAME, over the vector header csrc/simd/HEADER.
file(GLOB kernels CONFIGURE_DEPENDS csrc/kernels/*.cpp)
function(add_instruction_set name header)
  add_library(${name} OBJECT ${kernels})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_definitions(${name} PRIVATE ISA=${name} ISA_HEADER="simd/${header}")
  # A product and a sum fuse only where the source says so: otherwise a row's bits could depend on its tile.
  target_compile_options(${name} PRIVATE -O2 -ffp-contract=off -fno-math-errno -fno-strict-aliasing
                                         -Wall -Wextra -Wno-psabi ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_instruction_set(portable portable.h)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  if(LONGSTRIDE_EMULATE)
    find_path(SIMDE_INCLUDE_DIR simde/x86/avx512.h REQUIRED)
    include_directories(SYSTEM ${SIMDE_INCLUDE_DIR})
    set(avx512 ${avx2} -DLONGSTRIDE_EMULATE -O1)
    target_compile_definitions(_native PRIVATE LONGSTRIDE_EMULATE)
  else()
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    set(dots -mavx512vnni -mavx512bf16)
  endif()
  add_instruction_set(avx2 avx2.h ${avx2})
  add_instruction_set(avx512 avx512.h ${avx512})
  add_instruction_set(avx512_vnni_bf16 avx512.h ${avx512} ${dots} -DISA_BYTE_DOT -DISA_BFLOAT_DOT)
  target_compile_definitions(_native PRIVATE LONGSTRIDE_X86)
endif()
