# Lets Ctrl-C stop the encoders that search, as their calls can last minutes. A call goes between
# watch_signals and raise_if_interrupted, and must write nothing that outlives an exception.

from cpython.exc cimport PyErr_Occurred

from threading import current_thread, main_thread


cdef extern from "runtime/pool.h":
    """
    /* A handler's exception stays set until the job has ended. */
    static bool run_signal_handlers(void) {
        const PyGILState_STATE state = PyGILState_Ensure();
        const bool raised = PyErr_Occurred() || PyErr_CheckSignals();
        PyGILState_Release(state);
        return raised;
    }
    """
    void *fx_interrupted
    void *run_signal_handlers


cdef watch_signals():
    global fx_interrupted
    if current_thread() is main_thread():
        fx_interrupted = run_signal_handlers


cdef int raise_if_interrupted() except -1:
    global fx_interrupted
    fx_interrupted = NULL
    return -1 if PyErr_Occurred() else 0
