/* Counts the system calls of osc_rdma's compiled code, and not those of Python or the MPI. meter.py reads the counts.
 *
 *     cc -shared -fPIC -o system_calls.so benchmarks/system_calls.c -ldl
 *     mpiexec -n 8 env LD_PRELOAD=$PWD/system_calls.so python -m benchmarks counts
 *
 * Each function hands on its arguments as whole words, so the headers that declare them must stay out.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/futex.h>
#include <linux/resource.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

/* An idle call yields, sleeps, or finds nothing to do. The number of those goes by how long a wait lasts. */
enum { WORKING, IDLE, FUTEX_WAKES, AGENT_WOKEN, KINDS };

_Atomic int64_t counted_calls[KINDS];
_Atomic uintptr_t counted_code[2]; /* from and up to which address a caller is counted */

int getrusage(int who, struct rusage *usage);

/* How often the calling thread has slept, if it is the agent. */
static long sleeps_of_agent(void) {
    char name[16] = "";
    struct rusage usage;
    prctl(PR_GET_NAME, name);
    return strcmp(name, "osc_rdma agent") == 0 && getrusage(RUSAGE_THREAD, &usage) == 0 ? usage.ru_nvcsw : 0;
}

#define COUNT_AFTER(name, first, kind)                                                    \
    long name(long a, long b, long c, long d, long e, long f, long g) {                   \
        static long (*_Atomic next)(long, long, long, long, long, long, long);            \
        if (!next) next = dlsym(RTLD_NEXT, #name);                                        \
        first;                                                                            \
        long result = next(a, b, c, d, e, f, g);                                          \
        uintptr_t caller = (uintptr_t)__builtin_return_address(0);                        \
        if (counted_code[0] <= caller && caller < counted_code[1]) counted_calls[kind]++; \
        return result;                                                                    \
    }
#define COUNT(name, kind) COUNT_AFTER(name, , kind)
#define ALWAYS(name) COUNT(name, WORKING)
#define IF_IT_FINDS_WORK(name) COUNT(name, (int)result > 0 ? WORKING : IDLE)

COUNT_AFTER(ppoll, long sleeps = sleeps_of_agent(), (int)result > 0 && sleeps_of_agent() > sleeps ? AGENT_WOKEN : IDLE)
COUNT(syscall, a != SYS_futex ? WORKING : (int)c == FUTEX_WAKE ? FUTEX_WAKES : IDLE)
COUNT(sched_yield, IDLE) COUNT(usleep, IDLE)

IF_IT_FINDS_WORK(epoll_wait) IF_IT_FINDS_WORK(read) IF_IT_FINDS_WORK(recv) IF_IT_FINDS_WORK(recvmsg)
IF_IT_FINDS_WORK(send) IF_IT_FINDS_WORK(sendmsg) IF_IT_FINDS_WORK(splice) IF_IT_FINDS_WORK(vmsplice)

ALWAYS(process_vm_readv) ALWAYS(process_vm_writev) ALWAYS(write) ALWAYS(sched_setaffinity) ALWAYS(timerfd_settime)
ALWAYS(socket) ALWAYS(connect) ALWAYS(accept4) ALWAYS(setsockopt) ALWAYS(epoll_ctl) ALWAYS(pipe2)
ALWAYS(open64) ALWAYS(close) ALWAYS(fcntl64) ALWAYS(fstat64) ALWAYS(lseek64) ALWAYS(pread64)
ALWAYS(ftruncate64) ALWAYS(fallocate64) ALWAYS(mmap64) ALWAYS(munmap) ALWAYS(mprotect) ALWAYS(madvise) ALWAYS(mincore)
ALWAYS(getpid) ALWAYS(getrlimit64) ALWAYS(sigaction)
