# find_package(numaheap) gives these targets, each if its library is installed:
#
#   numaheap::numaheap   libnumaheap.so, which becomes the program's malloc
#   numaheap::static     the same, as part of the program
#   numaheap::pool       libnumaheap_pool.so: pinned memory alone
#
# Every path is taken from this file's, so the installation may be moved.

# In OPTIONS, @library@ stands for the path of the file.
function(_numaheap_import target type file)
  cmake_parse_arguments(link "" "" "OPTIONS;LIBRARIES" ${ARGN})
  get_filename_component(prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
  get_filename_component(prefix "${prefix}/../../.." ABSOLUTE)
  foreach(folder lib lib/${CMAKE_LIBRARY_ARCHITECTURE} lib64)
    set(library "${prefix}/${folder}/${file}")
    if(EXISTS "${library}" AND NOT TARGET ${target})
      add_library(${target} ${type} IMPORTED)
      string(CONFIGURE "${link_OPTIONS}" options @ONLY)
      set_target_properties(${target} PROPERTIES
        IMPORTED_LOCATION "${library}"
        INTERFACE_INCLUDE_DIRECTORIES "${prefix}/include"
        INTERFACE_LINK_OPTIONS "${options}"
        INTERFACE_LINK_LIBRARIES "${link_LIBRARIES}")
    endif()
  endforeach()
endfunction()

# The options keep the heap in a program that calls none of its functions itself.
_numaheap_import(numaheap::numaheap SHARED libnumaheap.so
  OPTIONS "LINKER:--push-state,--no-as-needed,@library@,--pop-state")
_numaheap_import(numaheap::static STATIC libnumaheap.a
  OPTIONS "LINKER:--undefined=malloc" LIBRARIES -pthread -ldl -lm)
_numaheap_import(numaheap::pool SHARED libnumaheap_pool.so)

if(NOT TARGET numaheap::numaheap AND NOT TARGET numaheap::static)
  set(numaheap_FOUND FALSE)
  set(numaheap_NOT_FOUND_MESSAGE "libnumaheap is not under this file's prefix. Install it with --libdir lib.")
endif()
