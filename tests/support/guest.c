/* The far end of emulation.py. It reads, writes and calls what it is asked to, in 64-bit words. */

#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { CALL, WRITE, READ };
typedef int64_t word;
typedef word (*function)(word, word, word, word, word);

/* Stands in for CPython's locks: the driver looks for work again whenever a wait returns. */
static void doze(void) { usleep(200); }

int main(void) {
    void *exports[] = {dlopen, dlsym, aligned_alloc, pthread_create, doze};
    fwrite(exports, sizeof exports, 1, stdout);
    word request[7];
    while (fflush(stdout) == 0 && fread(request, sizeof request, 1, stdin) == 1) {
        void *address = (void *)request[1];
        word *given = request + 2;
        if (request[0] == CALL) {
            word result = ((function)address)(given[0], given[1], given[2], given[3], given[4]);
            fwrite(&result, sizeof result, 1, stdout);
        } else if (request[0] == WRITE) {
            fread(address, 1, given[0], stdin);
        } else {
            fwrite(address, 1, given[0], stdout);
        }
    }
    return 0;
}
