# vlmconv_add_mmproj(<target> SOURCE <folder or hub id> OUTPUT <file> [ALL] [ARGS <flags of `vlmconv convert`>...])
#
# Adds a target that writes an mmproj, and writes it again only when a file that was read, or ARGS, changes.
# Relative paths in SOURCE and ARGS start at the current source folder, and OUTPUT at the current binary folder.
# Pin a hub id with `ARGS --revision <commit>`: a build does not ask the hub whether a branch has moved.
# VLMCONV_COMMAND holds the command, such as "python;-m;vlmconv"; by default it is `vlmconv` on the PATH.

cmake_minimum_required(VERSION 3.21)  # For DEPFILE with Visual Studio and Xcode.

function(vlmconv_add_mmproj target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "ALL" "SOURCE;OUTPUT" "ARGS")
  if(NOT arg_SOURCE OR NOT arg_OUTPUT OR arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "vlmconv_add_mmproj(${target}) takes SOURCE and OUTPUT, and optionally ALL and ARGS")
  endif()
  if(NOT VLMCONV_COMMAND)
    find_program(VLMCONV_EXECUTABLE vlmconv REQUIRED)
    set(VLMCONV_COMMAND "${VLMCONV_EXECUTABLE}")
  endif()
  cmake_path(ABSOLUTE_PATH arg_OUTPUT BASE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}" NORMALIZE)
  set(stem "${CMAKE_CURRENT_BINARY_DIR}/${target}")

  # Make does not notice a changed command line, so the arguments are a file, which is touched only when they change.
  file(GENERATE OUTPUT "${stem}.args" CONTENT "${arg_SOURCE};${arg_ARGS}\n")
  add_custom_command(
    OUTPUT "${arg_OUTPUT}"
    COMMAND ${VLMCONV_COMMAND} convert "${arg_SOURCE}" --outfile "${arg_OUTPUT}" --depfile "${stem}.d" ${arg_ARGS}
    DEPENDS "${stem}.args"
    DEPFILE "${stem}.d"
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    COMMENT "Converting ${arg_SOURCE}"
    VERBATIM)
  if(arg_ALL)
    set(all ALL)
  else()
    set(all "")
  endif()
  add_custom_target(${target} ${all} DEPENDS "${arg_OUTPUT}")
endfunction()
