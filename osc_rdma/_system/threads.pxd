# Threads that run without the GIL, for as long as the process does.

cdef extern from * nogil:
    """
    #include <pthread.h>

    /* The default stack follows `ulimit -s`, which batch systems set to gigabytes. */
    static inline int osc_start_thread(const char *name, void *(*run)(void *), void *argument) {
        pthread_attr_t options;
        pthread_t thread;
        pthread_attr_init(&options);
        pthread_attr_setstacksize(&options, 2 << 20);
        int error = pthread_create(&thread, &options, run, argument);
        pthread_attr_destroy(&options);
        if (!error) {
            pthread_setname_np(thread, name);
            pthread_detach(thread);
        }
        return error;
    }
    """
    int start_thread "osc_start_thread"(const char *name, void *(*run)(void *) noexcept nogil, void *argument)
