set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

# Designated initialisers leave fields out on purpose. GCC takes a source in a unity file for a header,
# and would warn of members whose types are file-local.
set(SPARCH_WARNINGS -Wall -Wextra -Wshadow -Wnon-virtual-dtor -Wno-missing-field-initializers
  -Wno-subobject-linkage)
if(SPARCH_WERROR)
  list(APPEND SPARCH_WARNINGS -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${SPARCH_WARNINGS};-fno-semantic-interposition>")

if(SPARCH_SANITIZE)
  set(flags -fsanitize=${SPARCH_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
  add_link_options(${flags})
endif()

if(SPARCH_LINKER)
  include(CheckLinkerFlag)
  check_linker_flag(CXX -fuse-ld=${SPARCH_LINKER} SPARCH_HAS_${SPARCH_LINKER})
  if(SPARCH_HAS_${SPARCH_LINKER})
    add_link_options(-fuse-ld=${SPARCH_LINKER})
  endif()
endif()

set(SPARCH_INCLUDE_DIRS "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/compat")

# sparch_library(NAME SOURCES ... [PUBLIC libraries] [PRIVATE libraries])
function(sparch_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;PUBLIC;PRIVATE")
  # As part of another project, only what that links is built.
  if(PROJECT_IS_TOP_LEVEL)
    add_library(${name} STATIC ${arg_SOURCES})
  else()
    add_library(${name} STATIC EXCLUDE_FROM_ALL ${arg_SOURCES})
  endif()
  target_compile_features(${name} PUBLIC cxx_std_20)
  target_include_directories(${name} PUBLIC "$<BUILD_INTERFACE:${SPARCH_INCLUDE_DIRS}>")
  target_link_libraries(${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()
