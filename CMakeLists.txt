cmake_minimum_required(VERSION 3.26)
project(floatx LANGUAGES C)

option(FLOATX_WERROR "Treat C warnings as errors" OFF)

if(NOT CMAKE_C_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "floatx needs GCC or Clang (on Windows, clang-cl: pass -TClangCL)")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(Threads REQUIRED)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(include src/floatx/cpu)

# Results are exact to the bit, so the compiler may never fuse a multiplication and an addition.
set(c_options -Wall -Wextra -Wshadow -ffp-contract=off -fno-math-errno -fno-strict-aliasing)
if(MSVC)
  list(TRANSFORM c_options PREPEND "/clang:")
endif()
if(FLOATX_WERROR)
  list(APPEND c_options -Werror)
endif()

# runtime/ and each verb's plan.c are built for the baseline CPU. Only the rest sees wider
# instructions: it is compiled once per ISA, and dispatch.c picks among the copies at run time.
file(GLOB library_sources CONFIGURE_DEPENDS src/floatx/cpu/runtime/*.c src/floatx/cpu/ops/*/plan.c)
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS src/floatx/cpu/*.c)
list(REMOVE_ITEM kernel_sources ${library_sources})
add_library(floatx STATIC ${library_sources})
target_compile_options(floatx PRIVATE ${c_options})
target_link_libraries(floatx PUBLIC Threads::Threads $<$<BOOL:${UNIX}>:m>)

function(add_isa isa)
  add_library(kernels_${isa} OBJECT ${kernel_sources})
  target_compile_definitions(kernels_${isa} PRIVATE FX_ISA=${isa})
  target_compile_options(kernels_${isa} PRIVATE ${c_options} ${ARGN})
  target_sources(floatx PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

# The int8 products once more, for CPUs that add a dot-product instruction to that ISA.
function(add_dot_product isa)
  file(GLOB sources src/floatx/cpu/ops/linear/int8_*.c)
  add_library(kernels_${isa}_dot OBJECT ${sources})
  target_compile_definitions(kernels_${isa}_dot PRIVATE FX_ISA=${isa} FX_DOT_PRODUCT)
  target_compile_options(kernels_${isa}_dot PRIVATE ${c_options} ${ARGN})
  target_sources(floatx PRIVATE $<TARGET_OBJECTS:kernels_${isa}_dot>)
endfunction()

include(CheckSymbolExists)
check_symbol_exists(__x86_64__ "" TARGET_IS_X86_64)
check_symbol_exists(__aarch64__ "" TARGET_IS_AARCH64)
add_isa(scalar)
if(TARGET_IS_X86_64)
  set(avx2_options -mavx2 -mf16c -mfma)
  set(avx512_options ${avx2_options} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_isa(avx2 ${avx2_options})
  add_isa(avx512 ${avx512_options})
  add_dot_product(avx2 ${avx2_options} -mavxvnni)
  add_dot_product(avx512 ${avx512_options} -mavx512vnni)
elseif(TARGET_IS_AARCH64)
  add_isa(neon)
  add_dot_product(neon -march=armv8.2-a+dotprod)
endif()

function(add_cython_module package name)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/src/${package}/${name}.pyx)
  add_custom_command(
    OUTPUT ${name}.c
    COMMAND Python::Interpreter -m cython -M -I ${CMAKE_CURRENT_SOURCE_DIR}/src ${source} -o ${name}.c
    DEPENDS ${source}
    DEPFILE ${name}.c.dep
    VERBATIM)
  if(SKBUILD_SABI_VERSION)
    set(stable_abi USE_SABI ${SKBUILD_SABI_VERSION})
  endif()
  python_add_library(${name} MODULE WITH_SOABI ${stable_abi} ${CMAKE_CURRENT_BINARY_DIR}/${name}.c)
  install(TARGETS ${name} DESTINATION ${package})
endfunction()

add_cython_module(floatx/_registry table)
add_cython_module(floatx/_interop dlpack)
add_cython_module(floatx _cpu)
target_link_libraries(_cpu PRIVATE floatx)
install(DIRECTORY include DESTINATION floatx)
