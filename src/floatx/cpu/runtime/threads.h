/* The little that the pool needs from the operating system. */
#ifndef FLOATX_THREADS_H
#define FLOATX_THREADS_H

#include "floatx/base.h"

/* Kernels keep their tiles on the stack, and musl's default is only 128 KiB. */
#define FX_WORKER_STACK_BYTES (2 << 20)

#ifdef _WIN32
#include <windows.h>

typedef SRWLOCK fx_mutex;
typedef CONDITION_VARIABLE fx_condition;
#define FX_MUTEX_INIT SRWLOCK_INIT
#define FX_CONDITION_INIT CONDITION_VARIABLE_INIT
#define FX_THREAD_RESULT DWORD WINAPI

FX_INLINE void fx_lock(fx_mutex *m) { AcquireSRWLockExclusive(m); }
FX_INLINE void fx_unlock(fx_mutex *m) { ReleaseSRWLockExclusive(m); }
FX_INLINE void fx_wait(fx_condition *c, fx_mutex *m) {
    SleepConditionVariableSRW(c, m, INFINITE, 0);
}
FX_INLINE void fx_wake_one(fx_condition *c) { WakeConditionVariable(c); }
FX_INLINE void fx_wake_all(fx_condition *c) { WakeAllConditionVariable(c); }
FX_INLINE void fx_after_fork(void (*in_child)(void)) { (void)in_child; }

FX_INLINE bool fx_start_thread(LPTHREAD_START_ROUTINE run) {
    HANDLE thread = CreateThread(NULL, FX_WORKER_STACK_BYTES, run, NULL, 0, NULL);
    return thread && CloseHandle(thread);
}

#else
#include <pthread.h>
#include <signal.h>

typedef pthread_mutex_t fx_mutex;
typedef pthread_cond_t fx_condition;
#define FX_MUTEX_INIT PTHREAD_MUTEX_INITIALIZER
#define FX_CONDITION_INIT PTHREAD_COND_INITIALIZER
#define FX_THREAD_RESULT void *

FX_INLINE void fx_lock(fx_mutex *m) { pthread_mutex_lock(m); }
FX_INLINE void fx_unlock(fx_mutex *m) { pthread_mutex_unlock(m); }
FX_INLINE void fx_wait(fx_condition *c, fx_mutex *m) { pthread_cond_wait(c, m); }
FX_INLINE void fx_wake_one(fx_condition *c) { pthread_cond_signal(c); }
FX_INLINE void fx_wake_all(fx_condition *c) { pthread_cond_broadcast(c); }
FX_INLINE void fx_after_fork(void (*in_child)(void)) { pthread_atfork(NULL, NULL, in_child); }

/* The new thread blocks signals, so that they keep reaching the program's own threads. */
FX_INLINE bool fx_start_thread(void *(*run)(void *)) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes)) return false;
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, FX_WORKER_STACK_BYTES);

    sigset_t blocked, old;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV), sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &old);
    pthread_t thread;
    const bool started = !pthread_create(&thread, &attributes, run, NULL);
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    pthread_attr_destroy(&attributes);
    return started;
}

#endif

FX_INLINE void fx_spin_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

#endif
