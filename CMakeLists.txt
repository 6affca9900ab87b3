# Builds and installs libwarpnorm with no Python, from the sources and flags in csrc/build.json.
#
#   cmake -B build/cmake -DCMAKE_PREFIX_PATH=<libtorch> [-DWARPNORM_CUDA=ON]
cmake_minimum_required(VERSION 3.24)
project(warpnorm LANGUAGES CXX)

# The ops share torch's threads through GNU OpenMP. clang would bring a second runtime.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU" OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  message(FATAL_ERROR
    "warpnorm: the compiler is ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}. "
    "Use g++ 11 or later: configure a new build folder with -DCMAKE_CXX_COMPILER=g++")
endif()

option(WARPNORM_CUDA "Build the CUDA kernels, for CMAKE_CUDA_ARCHITECTURES or the GPUs present" OFF)

include(cmake/warpnormTorch.cmake)
if(NOT TARGET warpnorm::torch)
  message(FATAL_ERROR
    "warpnorm needs torch: add libtorch or torch.utils.cmake_prefix_path to CMAKE_PREFIX_PATH")
endif()

set(CSRC "${PROJECT_SOURCE_DIR}/csrc")
file(READ "${CSRC}/build.json" BUILD)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${CSRC}/build.json")

# Sets `out` to the elements (GET) or keys (MEMBER) at the given path in build.json, if it exists.
function(read_build out operation)
  set(items "")
  string(JSON count ERROR_VARIABLE absent LENGTH "${BUILD}" ${ARGN})
  if(count)
    math(EXPR last "${count} - 1")
    foreach(index RANGE ${last})
      string(JSON item ${operation} "${BUILD}" ${ARGN} ${index})
      list(APPEND items "${item}")
    endforeach()
  endif()
  set(${out} "${items}" PARENT_SCOPE)
endfunction()

# Gives `target` the sources of one part of build.json, and that part's flags for `language`.
function(add_part target part language)
  read_build(patterns GET ${part} sources)
  list(TRANSFORM patterns PREPEND "${CSRC}/")
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  target_sources(${target} PRIVATE ${sources})
  read_build(flags GET ${part} flags)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:${language}>:${flags}>")
endfunction()

read_build(includes GET include)
list(TRANSFORM includes PREPEND "${CSRC}/")
include_directories(${includes})
add_compile_definitions(NDEBUG)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

add_library(warpnorm SHARED)
add_library(warpnorm::warpnorm ALIAS warpnorm)
add_part(warpnorm host CXX)
read_build(link_flags GET link)
target_link_options(warpnorm PRIVATE ${link_flags} "LINKER:--version-script=${CSRC}/exports.map")
target_link_libraries(warpnorm PUBLIC warpnorm::torch)
target_include_directories(warpnorm INTERFACE "${CSRC}/include")

# The CPU kernels are compiled once for each instruction set.
foreach(machine portable ${CMAKE_SYSTEM_PROCESSOR})
  read_build(instruction_sets MEMBER cpu ${machine})
  foreach(name ${instruction_sets})
    add_library(warpnorm_${name} OBJECT)
    add_part(warpnorm_${name} cpu CXX)
    read_build(flags GET cpu ${machine} ${name})
    target_compile_options(warpnorm_${name} PRIVATE ${flags})
    target_compile_definitions(warpnorm_${name} PRIVATE WARPNORM_ISA=${name})
    target_link_libraries(warpnorm PRIVATE warpnorm_${name})
  endforeach()
endforeach()

if(WARPNORM_CUDA)
  if(NOT EXISTS "${WARPNORM_TORCH_DIR}/lib/libc10_cuda.so")
    message(FATAL_ERROR "WARPNORM_CUDA is on, but the torch in ${WARPNORM_TORCH_DIR} has no CUDA")
  endif()
  set(CMAKE_CUDA_ARCHITECTURES native CACHE STRING "CUDA architectures, such as 80;90")
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  add_part(warpnorm cuda CUDA)
  set_target_properties(warpnorm PROPERTIES
    CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_RUNTIME_LIBRARY Shared)
  target_compile_definitions(warpnorm PRIVATE WARPNORM_WITH_CUDA)
  target_link_libraries(warpnorm PRIVATE CUDA::cudart "${WARPNORM_TORCH_DIR}/lib/libc10_cuda.so")
endif()

install(TARGETS warpnorm LIBRARY DESTINATION lib)
install(DIRECTORY csrc/include/ DESTINATION include)
install(DIRECTORY cmake/ DESTINATION lib/cmake/warpnorm)
