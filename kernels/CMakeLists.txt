cmake_minimum_required(VERSION 3.18)
project(microengine_kernels LANGUAGES CXX)

# The source also uses vector types and designated initializers, which GCC and Clang add to C++17.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
find_package(nanobind CONFIG REQUIRED)

# One module for each instruction set, all from one source. In a single module the linker could
# hand the portable code a copy of some inline function that was compiled for AVX-512.
function(add_kernels isa)
  nanobind_add_module(_${isa} NOMINSIZE csrc/module.cpp)
  target_compile_definitions(_${isa} PRIVATE ISA=${isa} MODULE=_${isa})
  # Contraction would let the compiler round one tile shape differently from another.
  target_compile_options(_${isa} PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall ${ARGN})
  target_link_libraries(_${isa} PRIVATE Threads::Threads)
  install(TARGETS _${isa} LIBRARY DESTINATION microengine_kernels)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 ${AVX2})
  add_kernels(avx512 ${AVX512})
  add_kernels(avx512_vnni ${AVX512} -mavx512vnni)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavx512bf16 HAS_AVX512_BF16)
  if(HAS_AVX512_BF16)
    add_kernels(avx512_bf16 ${AVX512} -mavx512bf16 -mavx512vnni)
    target_compile_definitions(_portable PRIVATE HAS_AVX512_BF16)
  endif()
endif()
