cmake_minimum_required(VERSION 3.24)
project(warpnorm_example LANGUAGES CXX)

find_package(warpnorm REQUIRED)

add_executable(example main.cpp)
target_link_libraries(example PRIVATE warpnorm::warpnorm)
