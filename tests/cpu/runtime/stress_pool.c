/* For ThreadSanitizer: several callers post jobs at once, and each chunk must run exactly once. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "runtime/pool.h"

enum { CALLERS = 4, JOBS = 2000, MOST_CHUNKS = 40, MOST_THREADS = 6 };

/* Not atomic, so that it is the pool which must order a worker's writes before the caller's reads.
 */
static void count(void *counts, int64_t chunk) {
    for (volatile int wait = 0; wait < 200; wait++) continue;
    ((int *)counts)[chunk]++;
}

static void *post_jobs(void *number) {
    unsigned seed = (unsigned)(uintptr_t)number;
    for (int job = 0; job < JOBS; job++) {
        int counts[MOST_CHUNKS] = {0};
        const int n_chunks = rand_r(&seed) % MOST_CHUNKS;
        fx_parallel_for(count, counts, n_chunks, 1 + rand_r(&seed) % MOST_THREADS);
        for (int chunk = 0; chunk < MOST_CHUNKS; chunk++) {
            if (counts[chunk] == (chunk < n_chunks)) continue;
            fprintf(stderr, "chunk %d of %d ran %d times\n", chunk, n_chunks, counts[chunk]);
            exit(1);
        }
    }
    return NULL;
}

int main(void) {
    pthread_t callers[CALLERS];
    for (uintptr_t i = 0; i < CALLERS; i++)
        if (pthread_create(&callers[i], NULL, post_jobs, (void *)i)) return 1;
    for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
    printf("%d jobs passed\n", CALLERS * JOBS);
    return 0;
}
