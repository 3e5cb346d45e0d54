// One translation unit, so that checking an access and reading the clock are compiled together.
#include "threads.cpp"
#include "memory.cpp"
#include "intrinsics.cpp"
