// Checks each access that a kernel makes. Kernels are compiled with g++'s instrumentation for its
// sanitizers, whose hooks are defined here in place of the sanitizers' own libraries.

// The last turn to write a byte, and one that has read it since.
struct History {
    Turn written, read;
};

enum Space : uint64_t { GLOBAL, SHARED, CONSTANT };

struct Region {
    char* start;
    size_t bytes;
    History* history;
    Space space;
};

// A write that races is harmless if it changes nothing. A hook runs before its access, so that is
// judged when the turn ends.
struct Suspect {
    const char* address;
    char before;
    Turn rival;
    void* site;
};

constexpr int MOST_SUSPECTS = 1 << 12;
constexpr uint32_t MOST_ACCESSES_IN_A_TURN = 1 << 27;

alignas(16) char dynamic_shared[228 << 10];
static const Region* regions;
static int region_count, suspect_count;
static Suspect suspects[MOST_SUSPECTS];
static uint32_t accesses;

// They are in order of address, and are all that the next launch may touch.
extern "C" void emulator_set_regions(const Region* given, int count) {
    regions = given, region_count = count, suspect_count = accesses = 0;
}

void begin_block_memory() {
    for (const Region* region = regions; region < regions + region_count; region++)
        if (region->space == SHARED) memset(region->history, 0, region->bytes * sizeof(History));
}

[[noreturn]] static void fail_by_race(const char* verb, const char* rivals_verb, Turn rival,
                                      void* site) {
    const TurnRecord& other = turns[rival - first_turn];
    fail(site, "data race: %s what thread %u of block %u %s", verb, other.thread, other.block,
         rivals_verb);
}

static void judge_suspects() {
    for (const Suspect* each = suspects; each < suspects + suspect_count; each++)
        if (*each->address != each->before)
            fail_by_race("overwrites", "uses", each->rival, each->site);
    suspect_count = 0;
}

void end_turn_memory() {
    judge_suspects();
    accesses = 0;
}

static const Region* region_before(const char* address) {
    const Region* region = regions;
    for (int count = region_count; count > 1; count -= count / 2)
        if (region[count / 2].start <= address) region += count / 2;
    return region;
}

// The top bit of `History::written` marks an atomic, with which other atomics do not race.
constexpr Turn BY_ATOMIC = 1u << 31;

static inline void record(const char* address, History& history, Access access, void* site) {
    Turn written = history.written & ~BY_ATOMIC;
    bool follows_write =
        is_concurrent(written) && !(access == ATOMIC && history.written & BY_ATOMIC);
    if (access == READ) {
        // A plain read of what atomics write can spare an atomic that would change nothing.
        if (follows_write && !(history.written & BY_ATOMIC))
            fail_by_race("reads", "writes", written, site);
        if (!is_concurrent(history.read)) history.read = turn;
        return;
    }
    if (follows_write || (access == WRITE && is_concurrent(history.read))) {
        if (suspect_count == MOST_SUSPECTS) judge_suspects();
        suspects[suspect_count++] = {address, *address, follows_write ? written : history.read,
                                     site};
    }
    history.written = access == ATOMIC ? turn | BY_ATOMIC : turn;
}

void check(const void* pointer, size_t bytes, size_t alignment, Access access, void* site) {
    const char* address = (const char*)pointer;
    const char* verb = access == READ ? "read" : "write";
    if (uintptr_t(address) & (alignment - 1))
        fail(site, "misaligned %s of %zu bytes at %p", verb, bytes, pointer);
    if (size_t(address - current->fiber->stack) < STACK_BYTES) return;
    if (++accesses > MOST_ACCESSES_IN_A_TURN) fail(site, "the thread seems never to finish");
    const Region& region = *region_before(address);
    size_t offset = address - region.start;
    if (offset >= region.bytes || bytes > region.bytes - offset ||
        (region.space == CONSTANT && access != READ))
        fail(site, "out of bounds: %s of %zu bytes at %p, offset %td from a region of %zu", verb,
             bytes, pointer, address - region.start, region.bytes);
    if (region.space == CONSTANT) return;
    History* history = region.history + offset;
    for (size_t byte = 0; byte < bytes;) {
        History before = history[byte];
        if (before.written == NEVER && access != WRITE)
            fail(site, "uninitialised %s memory is read, at offset %zu of %zu",
                 region.space == SHARED ? "shared" : "device", offset + byte, region.bytes);
        int suspected = suspect_count;
        record(address + byte, history[byte], access, site);
        // Neighbours nearly always have the same past, and so the same verdict.
        for (byte++; byte < bytes && suspected == suspect_count &&
                     !memcmp(history + byte, &before, sizeof before);
             byte++)
            history[byte] = history[byte - 1];
    }
}

extern "C" {
#define HOOKS(bytes)                                                             \
    void __tsan_read##bytes(void* at) { check(at, bytes, bytes, READ, CALLER); } \
    void __tsan_write##bytes(void* at) { check(at, bytes, bytes, WRITE, CALLER); }
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
void __tsan_read_range(void* at, size_t bytes) { check(at, bytes, 1, READ, CALLER); }
void __tsan_write_range(void* at, size_t bytes) { check(at, bytes, 1, WRITE, CALLER); }
void __tsan_init() {}

#define UNDEFINED(name, what) \
    void __ubsan_handle_##name##_abort() { fail(CALLER, what); }
UNDEFINED(add_overflow, "signed overflow in an addition")
UNDEFINED(sub_overflow, "signed overflow in a subtraction")
UNDEFINED(mul_overflow, "signed overflow in a multiplication")
UNDEFINED(negate_overflow, "signed overflow in a negation")
UNDEFINED(divrem_overflow, "division by zero, or of the least integer by -1")
UNDEFINED(shift_out_of_bounds, "a shift out of range")
UNDEFINED(float_cast_overflow, "a float that is out of an integer's range")
UNDEFINED(type_mismatch_v1, "misaligned access")
UNDEFINED(out_of_bounds, "out of bounds: an index into a local or shared array")
}
