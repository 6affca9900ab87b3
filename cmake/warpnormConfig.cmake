# find_package(warpnorm) defines warpnorm::warpnorm: libwarpnorm, its headers, and torch.
# This file is installed in <prefix>/lib/cmake/warpnorm, by pip and by CMake alike.

include("${CMAKE_CURRENT_LIST_DIR}/warpnormTorch.cmake")

if(NOT TARGET warpnorm::torch)
  set(warpnorm_FOUND FALSE)
  set(warpnorm_NOT_FOUND_MESSAGE
    "warpnorm needs torch: add libtorch or torch.utils.cmake_prefix_path to CMAKE_PREFIX_PATH")
elseif(NOT TARGET warpnorm::warpnorm)
  get_filename_component(_warpnorm_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(warpnorm::warpnorm SHARED IMPORTED)
  set_target_properties(warpnorm::warpnorm PROPERTIES
    IMPORTED_LOCATION "${_warpnorm_prefix}/lib/libwarpnorm.so"
    INTERFACE_INCLUDE_DIRECTORIES "${_warpnorm_prefix}/include"
    INTERFACE_LINK_LIBRARIES warpnorm::torch)
  unset(_warpnorm_prefix)
endif()
