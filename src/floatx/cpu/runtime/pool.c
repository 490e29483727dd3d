/* A pool whose caller works too. Chunks are claimed from a counter, and the caller waits only for
 * workers that have joined its job, never for one to wake, so a busy machine cannot stall it.
 * OpenMP would hang in a forked child and clash with the copy that PyTorch loads. */
#include "pool.h"

#include <stdatomic.h>
#include <time.h>

#include "float_mode.h"
#include "threads.h"

/* Some tens of microseconds: about what it costs to sleep and be woken. */
#define SPINS_BEFORE_SLEEP 1000

typedef struct job {
    fx_chunk_function *run;
    void *context;
    int64_t n_chunks;
    _Atomic int64_t next_chunk;
    _Atomic int n_helpers; /* workers that are in the job now */
    int vacancies;         /* how many more may join */
    struct job *next;
} job;

/* `lock` guards every change; the atomics are also read without it, while spinning. */
static struct pool {
    fx_mutex lock;
    fx_condition job_posted, helper_left;
    job *jobs;
    _Atomic int vacancies; /* over all jobs */
    int n_workers;
} pool = {.lock = FX_MUTEX_INIT, .job_posted = FX_CONDITION_INIT, .helper_left = FX_CONDITION_INIT};

/* A forked child has none of its parent's threads, and its lock may have been held by one. */
static void forget_parent(void) {
    pool = (struct pool){
        .lock = FX_MUTEX_INIT, .job_posted = FX_CONDITION_INIT, .helper_left = FX_CONDITION_INIT};
}

__attribute__((constructor)) static void watch_for_forks(void) { fx_after_fork(forget_parent); }

_Thread_local bool (*fx_interrupted)(void);

static int64_t tenths_of_a_second(void) { return clock() / (CLOCKS_PER_SEC / 10); }

static void run_chunks(job *j) {
    bool (*const interrupted)(void) = fx_interrupted;
    int64_t last_asked = interrupted ? tenths_of_a_second() : 0;
    const fx_float_mode mode = fx_enter_ieee_mode();
    for (int64_t chunk; (chunk = j->next_chunk++) < j->n_chunks;) {
        j->run(j->context, chunk);
        if (!interrupted || tenths_of_a_second() == last_asked) continue;
        if (interrupted()) j->next_chunk = j->n_chunks;
        last_asked = tenths_of_a_second();
    }
    fx_set_float_mode(mode);
}

static job *join_a_job(void) {
    for (int i = 0; i < SPINS_BEFORE_SLEEP && !pool.vacancies; i++) fx_spin_pause();
    fx_lock(&pool.lock);
    while (!pool.vacancies) fx_wait(&pool.job_posted, &pool.lock);
    job *j = pool.jobs;
    while (!j->vacancies) j = j->next;
    j->vacancies--;
    pool.vacancies--;
    j->n_helpers++;
    fx_unlock(&pool.lock);
    return j;
}

static FX_THREAD_RESULT work(void *unused) {
    (void)unused;
    for (;;) {
        job *j = join_a_job();
        run_chunks(j);
        fx_lock(&pool.lock);
        if (--j->n_helpers == 0) fx_wake_all(&pool.helper_left); /* `j` may now be gone */
        fx_unlock(&pool.lock);
    }
    return 0;
}

/* If the system refuses more threads, the job runs on those that there are. */
static void post(job *j, int n_helpers) {
    fx_lock(&pool.lock);
    while (pool.n_workers < n_helpers && fx_start_thread(work)) pool.n_workers++;
    j->vacancies = n_helpers;
    pool.vacancies += n_helpers;
    j->next = pool.jobs;
    pool.jobs = j;
    fx_unlock(&pool.lock);
    for (int i = 0; i < n_helpers; i++) fx_wake_one(&pool.job_posted);
}

static void withdraw(job *j) {
    for (int i = 0; i < SPINS_BEFORE_SLEEP && j->n_helpers; i++) fx_spin_pause();
    fx_lock(&pool.lock);
    job **link = &pool.jobs;
    while (*link != j) link = &(*link)->next;
    *link = j->next;
    pool.vacancies -= j->vacancies;
    while (j->n_helpers) fx_wait(&pool.helper_left, &pool.lock);
    fx_unlock(&pool.lock);
}

void fx_parallel_for(fx_chunk_function *run, void *context, int64_t n_chunks, int threads) {
    job j = {.run = run, .context = context, .n_chunks = n_chunks};
    const int n_helpers = (int)FX_MIN(n_chunks, threads) - 1;
    if (n_helpers > 0) post(&j, n_helpers);
    run_chunks(&j);
    if (n_helpers > 0) withdraw(&j);
}
