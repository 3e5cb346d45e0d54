// Runs a grid one block at a time, with a fiber for each thread that has to wait.
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "machine.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

constexpr int MOST_THREADS = 1024;
constexpr size_t STACK_BYTES = 1 << 20;

struct Fiber {
    void* registers[5];
    char* stack;
};

enum State { READY, AT_BARRIER, AT_WARP, EXITED };

struct Thread {
    State state;
    Fiber* fiber;
    uint3 index;
    void* site;
    unsigned mask;
    uint64_t offered;
};

// What the lanes of a warp brought to their last meeting.
struct Meeting {
    unsigned present;
    uint64_t values[warpSize];
};

struct Fault {
    void* site;
    char message[400];
};

static Fiber fibers[MOST_THREADS], *idle[MOST_THREADS], scheduler;
static int fiber_count, idle_count, thread_count;
static Thread threads[MOST_THREADS], *current;
static Meeting meetings[MOST_THREADS];
static void (*entry)(long long*);
static long long* words;
static Fault* fault;
static void* way_out[5];

static uint32_t block_number, barriers;
static Turn turn = HOST, first_turn;
static TurnRecord* turns;
static size_t turn_capacity;

// Unlike swapcontext, these make no system call.
__attribute__((noipa)) static void jump(void** registers) { __builtin_longjmp(registers, 1); }

__attribute__((noipa)) static void pass(Fiber* from, Fiber* to) {
    if (!__builtin_setjmp(from->registers)) jump(to->registers);
}

void fail(void* site, const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char what[300];
    vsnprintf(what, sizeof what, format, arguments);
    va_end(arguments);
    snprintf(fault->message, sizeof fault->message, "%s (thread %d of block %u)", what,
             int(current - threads), block_number);
    fault->site = site;
    jump(way_out);
    __builtin_unreachable();
}

static void serve() {
    for (;;) {
        entry(words);
        current->state = EXITED;
        pass(idle[idle_count++] = current->fiber, &scheduler);
    }
}

__attribute__((noipa)) static void start_on_new_fiber() {
    Fiber* fiber = current->fiber = &fibers[fiber_count++];
    if (!fiber->stack) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        fiber->stack = (char*)mmap(0, STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
    }
    static ucontext_t context;
    getcontext(&context);
    // Staggered, or the tops of all the stacks would compete for the same lines of the cache.
    context.uc_stack = {fiber->stack, 0, STACK_BYTES - fiber_count % 128 * 448};
    makecontext(&context, serve, 0);
    if (!__builtin_setjmp(scheduler.registers)) setcontext(&context);
}

static void give_turn(Thread* thread) {
    size_t number = ++turn - first_turn;
    if (number >= turn_capacity)
        turns = (TurnRecord*)realloc(turns, (turn_capacity = 2 * number + 64) * sizeof *turns);
    turns[number] = {block_number, uint32_t(thread - threads), barriers};
    current = thread;
    threadIdx = thread->index;
    if (!thread->fiber && idle_count) thread->fiber = idle[--idle_count];
    if (thread->fiber)
        pass(&scheduler, thread->fiber);
    else
        start_on_new_fiber();
    end_turn_memory();
}

static void wait(State state, uint64_t offered, void* site) {
    current->state = state, current->offered = offered, current->site = site;
    pass(current->fiber, &scheduler);
}

// Lets the lanes that `lanes[first]` waits for go on, if all that have not exited are there.
static bool convene(Thread* lanes, int count, int first) {
    const Thread& leader = lanes[first];
    unsigned present = 0;
    for (int lane = 0; lane < count; lane++) {
        const Thread& other = lanes[lane];
        if (!(leader.mask >> lane & 1) || other.state == EXITED) continue;
        if (other.state != AT_WARP || other.site != leader.site || other.mask != leader.mask)
            return false;
        present |= 1u << lane;
    }
    Meeting& meeting = meetings[lanes - threads + __builtin_ctz(leader.mask)];
    meeting.present = present;
    for (int lane = 0; lane < count; lane++)
        if (present >> lane & 1)
            meeting.values[lane] = lanes[lane].offered, lanes[lane].state = READY;
    return true;
}

// A warp gets as far ahead of the others as it can, which is what shows a missing barrier.
static void run_warp(Thread* lanes, int count, bool is_reversed) {
    for (bool has_met = true; has_met;) {
        for (int step = 0; step < count; step++) {
            Thread* thread = lanes + (is_reversed ? count - 1 - step : step);
            if (thread->state == READY) give_turn(thread);
        }
        has_met = false;
        for (int lane = 0; lane < count; lane++)
            if (lanes[lane].state == AT_WARP) has_met |= convene(lanes, count, lane);
    }
    for (current = lanes; current < lanes + count; current++)
        if (current->state == AT_WARP)
            fail(current->site, "divergent warp: not all lanes of mask %#x come here",
                 current->mask);
}

static bool pass_barrier() {
    current = threads;
    while (current < threads + thread_count && current->state == EXITED) current++;
    if (current == threads + thread_count) return false;
    for (int number = 0; number < thread_count; number++) {
        Thread& other = threads[number];
        if (other.state == EXITED || other.site != current->site)
            fail(current->site, "divergent barrier: thread %d %s", number,
                 other.state == EXITED ? "has exited" : "waits at another");
        other.state = READY;
    }
    barriers++;
    return true;
}

static void run_block(bool is_reversed) {
    Thread* thread = threads;
    for (unsigned z = 0; z < blockDim.z; z++)
        for (unsigned y = 0; y < blockDim.y; y++)
            for (unsigned x = 0; x < blockDim.x; x++) *thread++ = {READY, nullptr, {x, y, z}};
    barriers = 0;
    begin_block_memory();
    int warps = (thread_count + warpSize - 1) / warpSize;
    do {
        for (int step = 0; step < warps; step++) {
            int first = (is_reversed ? warps - 1 - step : step) * warpSize;
            run_warp(threads + first, std::min(warpSize, thread_count - first), is_reversed);
        }
    } while (pass_barrier());
}

extern "C" bool emulator_launch(void (*kernel)(long long*), long long* arguments,
                                const uint3* shape, bool is_reversed, Fault* report) {
    entry = kernel, words = arguments, fault = report;
    gridDim = shape[0], blockDim = shape[1];
    thread_count = blockDim.x * blockDim.y * blockDim.z;
    uint32_t blocks = gridDim.x * gridDim.y * gridDim.z;
    first_turn = turn + 1;
    if (__builtin_setjmp(way_out)) {
        fiber_count = idle_count = 0;
        return false;
    }
    for (uint32_t step = 0; step < blocks; step++) {
        uint32_t number = block_number = is_reversed ? blocks - 1 - step : step;
        blockIdx = {number % gridDim.x, number / gridDim.x % gridDim.y,
                    number / gridDim.x / gridDim.y};
        run_block(is_reversed);
    }
    return true;
}

// Whether a GPU might run the `earlier` turn after this one, or at the same time.
static bool is_concurrent(Turn earlier) {
    if (earlier < first_turn || earlier == turn) return false;
    const TurnRecord &then = turns[earlier - first_turn], &now = turns[turn - first_turn];
    // Shuffles and votes do not order accesses to memory. Only barriers do.
    return then.block != now.block || (then.thread != now.thread && then.barriers == now.barriers);
}

static int this_lane() { return (current - threads) % warpSize; }

static const Meeting& meet(unsigned mask, uint64_t value, void* site) {
    if (!(mask >> this_lane() & 1))
        fail(site, "divergent warp: mask %#x leaves out its caller", mask);
    current->mask = mask;
    wait(AT_WARP, value, site);
    return meetings[current - this_lane() - threads + __builtin_ctz(mask)];
}

void __syncthreads() { wait(AT_BARRIER, 0, CALLER); }

template <class T>
static uint64_t bits_of(T value) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    return bits;
}

unsigned __ballot_sync(unsigned mask, int vote) {
    const Meeting& meeting = meet(mask, vote != 0, CALLER);
    unsigned found = 0;
    for (int lane = 0; lane < warpSize; lane++) found |= unsigned(meeting.values[lane] & 1) << lane;
    return found & meeting.present;
}

enum Shuffle { INDEXED, UP, BUTTERFLY };

template <class T>
static T shuffle(Shuffle kind, unsigned mask, T value, int by, int width, void* site) {
    if (width < 1 || width > warpSize || width & (width - 1))
        fail(site, "a shuffle of width %d", width);
    by &= warpSize - 1;
    int lane = this_lane(), first = lane & -width;
    int source = kind == INDEXED ? first + by % width : kind == UP ? lane - by : lane ^ by;
    if (source >= first + width || (kind == UP && source < first)) source = lane;
    const Meeting& meeting = meet(mask, bits_of(value), site);
    if (!(meeting.present >> source & 1)) fail(site, "a shuffle reads absent lane %d", source);
    memcpy(&value, &meeting.values[source], sizeof value);
    return value;
}

#define SHUFFLE(name, kind, T, By)                            \
    T name(unsigned mask, T value, By by, int width) {        \
        return shuffle(kind, mask, value, by, width, CALLER); \
    }
#define SHUFFLES(T)                             \
    SHUFFLE(__shfl_sync, INDEXED, T, int)       \
    SHUFFLE(__shfl_xor_sync, BUTTERFLY, T, int) \
    SHUFFLE(__shfl_up_sync, UP, T, unsigned)
EACH_WORD(SHUFFLES)
