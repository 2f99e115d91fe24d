# Threads that run without the GIL, and take none of the program's signals.

cdef extern from * nogil:
    """
    #include <pthread.h>
    #include <signal.h>

    /* The default stack follows `ulimit -s`, which batch systems set to gigabytes. */
    static inline int osc_start_thread(const char *name, void *(*run)(void *), void *argument) {
        pthread_attr_t options;
        pthread_t thread;
        sigset_t blocked, before;
        sigfillset(&blocked);
        sigdelset(&blocked, SIGSEGV);  /* blocking those that a fault raises is undefined */
        sigdelset(&blocked, SIGBUS);
        sigdelset(&blocked, SIGFPE);
        sigdelset(&blocked, SIGILL);
        pthread_sigmask(SIG_BLOCK, &blocked, &before);  /* for the thread to inherit */
        pthread_attr_init(&options);
        pthread_attr_setstacksize(&options, 2 << 20);
        int error = pthread_create(&thread, &options, run, argument);
        pthread_attr_destroy(&options);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        if (!error) {
            pthread_setname_np(thread, name);
            pthread_detach(thread);
        }
        return error;
    }
    """
    int start_thread "osc_start_thread"(const char *name, void *(*run)(void *) noexcept nogil, void *argument)
