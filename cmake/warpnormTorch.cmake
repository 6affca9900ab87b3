# Defines warpnorm::torch, the headers and libraries of the torch that warpnorm works with.
#
# It stands in for find_package(Torch), which demands a full CUDA toolkit whenever torch has CUDA.
# A project may call both. torch is looked for where find_package(Torch) found it, under
# CMAKE_PREFIX_PATH, and beside this package in site-packages. WARPNORM_TORCH_DIR overrides all three.

find_path(WARPNORM_TORCH_DIR include/ATen/core/Tensor.h
  HINTS ${TORCH_INSTALL_PREFIX} ${CMAKE_PREFIX_PATH} "${CMAKE_CURRENT_LIST_DIR}/../../../../torch"
  PATH_SUFFIXES . ../.. # torch.utils.cmake_prefix_path is two levels down
  NO_DEFAULT_PATH
  DOC "The directory that holds torch's include/ and lib/")

if(WARPNORM_TORCH_DIR AND NOT TARGET warpnorm::torch)
  add_library(warpnorm::torch INTERFACE IMPORTED)
  target_compile_features(warpnorm::torch INTERFACE cxx_std_20)
  target_include_directories(warpnorm::torch INTERFACE
    "${WARPNORM_TORCH_DIR}/include" "${WARPNORM_TORCH_DIR}/include/torch/csrc/api/include")
  target_link_libraries(warpnorm::torch INTERFACE
    "${WARPNORM_TORCH_DIR}/lib/libtorch_cpu.so" "${WARPNORM_TORCH_DIR}/lib/libc10.so")

  # Loaded first, these register torch's CUDA backend and bring in the CUDA runtime that torch uses.
  file(GLOB _warpnorm_cuda "${WARPNORM_TORCH_DIR}/lib/libtorch_cuda.so"
                           "${WARPNORM_TORCH_DIR}/lib/libc10_cuda.so")
  foreach(_warpnorm_library ${_warpnorm_cuda})
    target_link_options(warpnorm::torch INTERFACE
      "LINKER:--push-state,--no-as-needed,${_warpnorm_library},--pop-state")
  endforeach()
  unset(_warpnorm_cuda)
endif()
