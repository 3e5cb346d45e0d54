// One translation unit, so that the check of an access is compiled together with the clock it reads.
#include "threads.cpp"
#include "memory.cpp"
#include "intrinsics.cpp"
