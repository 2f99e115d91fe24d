/* A libcuda.so.1 without a GPU, which NVIDIA's real bindings load.
 *
 * It is as strict as the driver's manual allows: a device pointer faults if the processor follows it, a copy happens
 * only when its stream is synchronised, calls need a current context, and IPC works between processes only.
 * STAND_IN_DEVICES has a letter for each visible device, which is its UUID. Lower-case devices have no peer access.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_DEVICE = 101, INVALID_CONTEXT = 201,
       NO_PEER_ACCESS = 217, INVALID_HANDLE = 400, NOT_FOUND = 500 };
enum { UNUSED, DEVICE, MANAGED, PINNED, IMPORTED };
enum { MOST = 4096, CONTEXTS = 0x1000, STREAMS = 16 };

typedef struct { int kind, fd, device; char *address, *bytes; size_t size; uint64_t id; } Block;
typedef struct { int pid, fd; uint64_t size; char uuid, padding[47]; } Handle;
typedef struct Work { char *to; const char *source; size_t size; int drain; struct Work *next; } Work;
typedef struct { size_t x, y; int type; void *host; char *device; void *array; size_t pitch; } Side;
typedef struct { Side source, to; size_t width, height; } Rows;

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static Block blocks[MOST];
static Work *queues[MOST];
static int stream_count = STREAMS;
static uint64_t ids;
static const char *devices;
static __thread intptr_t stack[16];
static __thread int depth;

/* For the tests. While `stand_in_unready` counts down, memory has no context and the primary one is not active. */
int stand_in_opens, stand_in_closes, stand_in_exports, stand_in_unready;

static void unlock(int *unused) { pthread_mutex_unlock(&lock); }
#define ENTER __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock); if (!devices) return NOT_INITIALIZED
#define ENTER_CONTEXT ENTER; if (!depth) return INVALID_CONTEXT
#define CURRENT ((int)(stack[depth - 1] - CONTEXTS))

static int is_device(int device) { return device >= 0 && device < (int)strlen(devices); }
static int are_peers(char one, char other) { return one < 'a' && other < 'a'; }

static Block *find(const char *address) {
    for (Block *b = blocks; b < blocks + MOST; b++)
        if (b->kind && address >= b->address && address < b->address + b->size) return b;
    return NULL;
}

/* An address range is kept when its block is freed, and given to the next block of that size. */
static int add(int kind, int fd, size_t size, char **address) {
    Block *b = blocks;
    while (b < blocks + MOST && (b->kind || (b->address && b->size != size))) b++;
    if (b == blocks + MOST) return OUT_OF_MEMORY;
    char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    char *at = b->address ? b->address : mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (kind == PINNED) mmap(at, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0);
    *b = (Block){kind, fd, CURRENT, at, bytes, size, ++ids};
    *address = at;
    return OK;
}

static int allocate(int kind, char **address, size_t size) {
    ENTER_CONTEXT;
    int fd = memfd_create("stand-in", MFD_CLOEXEC);
    return !size ? INVALID_VALUE : ftruncate(fd, size) ? OUT_OF_MEMORY : add(kind, fd, size, address);
}

static int drop(char *address, int kind, int other_kind) {
    ENTER_CONTEXT;
    Block *b = find(address);
    if (!b || b->address != address || (b->kind != kind && b->kind != other_kind)) return INVALID_VALUE;
    munmap(b->bytes, b->size);
    mmap(b->address, b->size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    close(b->fd);
    b->kind = UNUSED;
    return OK;
}

static int enqueue(intptr_t stream, Work work) {
    if (stream < 0 || stream >= stream_count) return INVALID_HANDLE;
    Work **last = &queues[stream ? stream : 1];
    while (*last) last = &(*last)->next;
    *last = memcpy(malloc(sizeof work), &work, sizeof work);
    return OK;
}

static void drain(intptr_t stream) {
    for (Work *work; (work = queues[stream]); free(work)) {
        queues[stream] = work->next;
        if (work->drain) drain(work->drain);
        else memmove(work->to, work->source, work->size);
    }
}

static char *bytes_of(const char *address, size_t size) {
    Block *b = find(address);
    return !b ? (char *)address : address + size > b->address + b->size ? NULL : b->bytes + (address - b->address);
}

int cuInit(unsigned flags) { devices = getenv("STAND_IN_DEVICES") ?: "A"; return flags ? INVALID_VALUE : OK; }
int cuDriverGetVersion(int *version) { *version = 13000; return OK; }
int cuDeviceGetCount(int *count) { ENTER; *count = strlen(devices); return OK; }
int cuDeviceGet(int *device, int ordinal) { ENTER; *device = ordinal; return is_device(ordinal) ? OK : INVALID_DEVICE; }
int cuDeviceGetUuid(char *uuid, int device) { ENTER; memset(uuid, devices[device], 16); return OK; }
int cuDeviceCanAccessPeer(int *can, int a, int b) { ENTER; *can = a != b && are_peers(devices[a], devices[b]); return OK; }
int cuDevicePrimaryCtxRetain(intptr_t *context, int device) { ENTER; *context = CONTEXTS + device; return OK; }
int cuCtxGetCurrent(intptr_t *context) { ENTER; *context = depth ? stack[depth - 1] : 0; return OK; }
int cuCtxGetDevice(int *device) { ENTER_CONTEXT; *device = CURRENT; return OK; }
int cuCtxPopCurrent(intptr_t *context) { ENTER_CONTEXT; *context = stack[--depth]; return OK; }
int cuMemAlloc(char **address, size_t size) { return allocate(DEVICE, address, size); }
int cuMemAllocManaged(char **address, size_t size, unsigned flags) { return allocate(MANAGED, address, size); }
int cuMemHostAlloc(char **address, size_t size, unsigned flags) { return allocate(PINNED, address, size); }
int cuMemFree(char *address) { return drop(address, DEVICE, MANAGED); }
int cuMemFreeHost(char *address) { return drop(address, PINNED, PINNED); }
int cuStreamCreate(intptr_t *stream, unsigned flags) { ENTER_CONTEXT; *stream = stream_count++; return OK; }
int cuEventCreate(intptr_t **event, unsigned flags) { ENTER_CONTEXT; *event = calloc(1, sizeof **event); return OK; }
int cuEventRecord(intptr_t *event, intptr_t stream) { ENTER_CONTEXT; *event = stream; return OK; }
int cuStreamWaitEvent(intptr_t stream, intptr_t *event, unsigned flags) { ENTER; return enqueue(stream, (Work){.drain = *event}); }

int cuCtxPushCurrent(intptr_t context) {
    ENTER;
    if (!is_device(context - CONTEXTS)) return INVALID_CONTEXT;
    stack[depth++] = context;
    return OK;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    ENTER;
    *flags = 0;
    *active = !stand_in_unready;
    stand_in_unready -= !*active;
    return OK;
}

int cuPointerGetAttribute(void *value, int attribute, char *address) {
    ENTER;
    Block *b = find(address);
    if (!b) return INVALID_VALUE;
    switch (attribute) {
    case 1: *(intptr_t *)value = stand_in_unready ? 0 : CONTEXTS + b->device; return OK;
    case 2: *(unsigned *)value = b->kind == PINNED ? 1 : 2; return OK;
    case 7: *(uint64_t *)value = b->id; return OK;
    case 9: *(int *)value = b->device; return OK;
    default: return INVALID_VALUE;
    }
}

int cuMemGetAddressRange(char **base, size_t *size, char *address) {
    ENTER_CONTEXT;
    Block *b = find(address);
    if (!b) return NOT_FOUND;
    *base = b->address;
    *size = b->size;
    return OK;
}

int cuIpcGetMemHandle(Handle *handle, char *address) {
    ENTER_CONTEXT;
    Block *b = find(address);
    stand_in_exports++;
    if (!b || b->kind != DEVICE || b->address != address) return INVALID_VALUE;
    *handle = (Handle){getpid(), b->fd, b->size, devices[b->device]};
    return OK;
}

int cuIpcOpenMemHandle(char **address, Handle handle, unsigned flags) {
    ENTER_CONTEXT;
    char path[64];
    if (flags != 1) return INVALID_VALUE;
    if (handle.pid == getpid()) return INVALID_CONTEXT;
    if (!strchr(devices, handle.uuid)) return INVALID_DEVICE;
    if (handle.uuid != devices[CURRENT] && !are_peers(handle.uuid, devices[CURRENT])) abort(); /* ask first */
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    stand_in_opens += fd >= 0;
    return fd < 0 ? INVALID_HANDLE : add(IMPORTED, fd, handle.size, address);
}

int cuIpcCloseMemHandle(char *address) {
    int status = drop(address, IMPORTED, IMPORTED);
    stand_in_closes += status == OK;
    return status;
}

int cuMemcpyAsync(char *to, const char *source, size_t size, intptr_t stream) {
    ENTER_CONTEXT;
    Work work = {bytes_of(to, size), bytes_of(source, size), size};
    return work.to && work.source ? enqueue(stream, work) : INVALID_VALUE;
}

int cuMemcpy2DAsync(const Rows *r, intptr_t stream) {
    int status = OK;
    if (r->source.type != 4 || r->to.type != 4 || r->source.pitch < r->width || r->to.pitch < r->width) abort();
    if (r->to.pitch % 3 == 0 || r->source.pitch % 3 == 0) return INVALID_VALUE; /* a driver may refuse any pitch */
    for (size_t row = 0; row < r->height && !status; row++)
        status = cuMemcpyAsync(r->to.device + row * r->to.pitch, r->source.device + row * r->source.pitch, r->width, stream);
    return status;
}

int cuStreamSynchronize(intptr_t stream) {
    ENTER_CONTEXT;
    if (stream < 0 || stream >= stream_count) return INVALID_HANDLE;
    drain(stream ? stream : 1);
    return OK;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
    Dl_info self;
    dladdr(cuInit, &self);
    *function = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
    if (found) *found = !*function;
    return OK;
}
