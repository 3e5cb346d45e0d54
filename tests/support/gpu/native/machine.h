// What the parts of the emulator share. One launch runs at a time, on the caller's thread.
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <algorithm>

#define EMULATOR
#include "cuda.h"

// Stops the launch. `site` is the place in the kernel's code that is to blame.
[[noreturn]] __attribute__((format(printf, 2, 3))) void fail(void* site, const char* format, ...);
#define CALLER __builtin_return_address(0)

// Time is counted in turns. A turn is what one thread does between two waits.
typedef uint32_t Turn;
constexpr Turn NEVER = 0, HOST = 1;

struct TurnRecord {
    uint32_t block, thread;
    uint32_t barriers;  // How many the thread had passed.
};

enum Access { READ, WRITE, ATOMIC };
void check(const void* address, size_t bytes, size_t alignment, Access access, void* site);
void begin_block_memory(), end_turn_memory();
