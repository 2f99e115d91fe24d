# A lock between threads that sleeps. Zeros are an unlocked one. The functions return 0 or an error number.

from posix.time cimport timespec

cdef extern from "<pthread.h>" nogil:
    ctypedef struct Mutex "pthread_mutex_t":
        pass
    int lock "pthread_mutex_lock"(Mutex *mutex)
    int try_lock "pthread_mutex_trylock"(Mutex *mutex)
    int lock_by "pthread_mutex_timedlock"(Mutex *mutex, const timespec *deadline)
    int unlock "pthread_mutex_unlock"(Mutex *mutex)
