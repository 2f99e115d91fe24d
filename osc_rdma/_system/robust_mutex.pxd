# A mutex between processes, whose next holder gets EOWNERDEAD if one dies with it.

from osc_rdma._system.mutex cimport Mutex

cdef extern from "<errno.h>":
    enum: EOWNERDEAD

cdef extern from "<pthread.h>" nogil:
    int recover "pthread_mutex_consistent"(Mutex *mutex)  # for who has got EOWNERDEAD

    ctypedef struct pthread_mutexattr_t:
        pass
    enum: PTHREAD_MUTEX_ROBUST, PTHREAD_PROCESS_SHARED
    int pthread_mutexattr_init(pthread_mutexattr_t *kind)
    int pthread_mutexattr_setpshared(pthread_mutexattr_t *kind, int shared)
    int pthread_mutexattr_setrobust(pthread_mutexattr_t *kind, int robust)
    int pthread_mutex_init(Mutex *mutex, const pthread_mutexattr_t *kind)


cdef inline int make_robust(Mutex *mutex) noexcept nogil:
    cdef pthread_mutexattr_t kind
    pthread_mutexattr_init(&kind)
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED)
    return pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST) or pthread_mutex_init(mutex, &kind)
