cmake_minimum_required(VERSION 3.18)
project(outside CXX)

find_package(Torch REQUIRED)
find_package(Lockstep REQUIRED)

# So that warnings in Lockstep's headers count.
set_target_properties(Lockstep::lockstep PROPERTIES SYSTEM OFF)
add_compile_options(-Wall -Wextra -Werror)
enable_testing()

# every_name shows that the library exports all that its headers declare.
foreach(name train every_name)
  add_executable(${name} ${name}.cc)
  target_link_libraries(${name} PRIVATE Lockstep::lockstep)
  add_test(NAME ${name} COMMAND Lockstep::command run --nproc=2 -- $<TARGET_FILE:${name}>)
endforeach()
