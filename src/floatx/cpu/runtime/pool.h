/* Shares a job among threads. */
#ifndef FLOATX_POOL_H
#define FLOATX_POOL_H

#include "floatx/base.h"

typedef void fx_chunk_function(void *context, int64_t chunk);

/* Calls run(context, chunk) for each chunk below n_chunks, on up to `threads` threads, the caller's
 * among them, in IEEE float mode. With one chunk or one thread it is a plain loop. Any number of
 * threads may call this at once, and so may a forked child. */
void fx_parallel_for(fx_chunk_function *run, void *context, int64_t n_chunks, int threads);

/* While a thread has set this, its jobs call it about ten times a second, between chunks. Once it
 * returns true, the job skips the chunks that have not begun. */
extern _Thread_local bool (*fx_interrupted)(void);

#endif
