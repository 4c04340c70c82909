cmake_minimum_required(VERSION 3.25)
project(CoveyExample LANGUAGES CXX)

find_package(Covey REQUIRED)
add_executable(train train.cpp)
target_link_libraries(train PRIVATE Covey::torch)
