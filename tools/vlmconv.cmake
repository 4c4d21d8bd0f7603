# For projects that include this path in a clone. The function is in the package: see `vlmconv --cmake-file`.
include("${CMAKE_CURRENT_LIST_DIR}/../vlmconv/vlmconv.cmake")
