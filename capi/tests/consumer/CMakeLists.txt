# A project that knows numaheap only as it is installed. capi/tests/installed builds it.
cmake_minimum_required(VERSION 3.13)
project(consumer C CXX)

find_package(numaheap 0.1 REQUIRED)
# A project's parts may each ask for it.
find_package(numaheap REQUIRED)

# As Ubuntu's compilers do.
string(APPEND CMAKE_EXE_LINKER_FLAGS " -Wl,--as-needed")

foreach(target numaheap static)
  add_executable(heap-${target} heap.cpp)
  target_link_libraries(heap-${target} PRIVATE numaheap::${target})
  add_executable(unaware-${target} unaware.c)
  target_link_libraries(unaware-${target} PRIVATE numaheap::${target})
endforeach()

add_executable(pool pool.c)
target_link_libraries(pool PRIVATE numaheap::pool)
