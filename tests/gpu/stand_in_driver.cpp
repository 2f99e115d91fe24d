// A libcuda.so.1 without a GPU, which NVIDIA's real bindings load. It runs the package's own kernels on the host.
//
// It is as strict as the driver's manual allows, and refuses what an H100 was seen to refuse:
// - Each stream is a thread that dawdles, so streams run late and out of step. The blocks of a launch run in any order.
// - The processor faults on a device pointer. A kernel that follows a host pointer, leaves its allocation, is
//   misaligned, or uses atomics that its device lacks fails the process's GPU for good.
// - Calls need the right current context, and a host function may make none.
// - What the manual calls undefined aborts: using a destroyed stream, or freeing memory that is open elsewhere.
//
// STAND_IN_DEVICES has a character for each visible device, which is its UUID. Capitals have peer access to each other,
// digits have it without atomics, and small letters have none.

#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

enum {
    OK, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_DEVICE = 101, INVALID_IMAGE = 200, INVALID_CONTEXT,
    NO_PEER_ACCESS = 217, INVALID_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600, ILLEGAL_ADDRESS = 700,
    ALREADY_REGISTERED = 712, NOT_REGISTERED, MISALIGNED_ADDRESS = 716, INVALID_ADDRESS_SPACE, NOT_PERMITTED = 800,
};
enum Kind { DEVICE, MANAGED, POOLED, PINNED, REGISTERED, OPENED, PIECE };
enum : long { CONTEXTS = 0x1000, PAGE = 4096, GRANULE = 2 << 20, LARGEST = 1L << 32 };
typedef long long Address;

struct Block {
    Kind kind;
    Address address, size;
    char *bytes;  // where the stand-in itself reaches it
    int fd, device;
    char home;        // the device that has it
    unsigned access;  // a bit for each device that may use it
};
struct Allocation { int fd; Address size; char home; };
struct IpcHandle { int pid, fd; Address size; char home, padding[47]; };
struct Stream {
    int device;
    bool is_destroyed = false;
    std::deque<std::function<void()>> work;  // the first is running
};

// Never destroyed, since the streams' threads outlive the program's exit.
static auto &lock = *new std::mutex;
static auto &changed = *new std::condition_variable;
static auto &blocks = *new std::map<Address, Block>;
static auto &streams = *new std::map<Address, Stream>;
static const char *devices;
static std::atomic<int> failure, generation;
static const char *refused;
static int refusal;
static thread_local int contexts[16], depth, running_on = -1;
static thread_local long calls, launches;

static bool are_peers(char a, char b) { return a == b || (a < 'a' && b < 'a'); }
static bool have_atomics(char a, char b) { return a == b || (are_peers(a, b) && a >= 'A' && b >= 'A'); }
static bool is_device(int device) { return device >= 0 && device < (int)strlen(devices); }

static void undefined(const char *what) {
    fprintf(stderr, "stand-in driver: %s\n", what);
    abort();
}

static Block *find(Address address) {
    auto after = blocks.upper_bound(address);
    return after != blocks.begin() && address < (--after)->first + after->second.size ? &after->second : nullptr;
}

// The kernels' view of the machine.

struct Index { unsigned x; };
static thread_local Index blockIdx, threadIdx, gridDim;
static thread_local Block recent[4];
static thread_local int recent_generation = -1, next_recent;

static const Block &reach(Address address, Address size) {
    if (recent_generation != generation) memset(recent, 0, sizeof recent), recent_generation = generation;
    for (Block &block : recent)
        if (address >= block.address && address + size <= block.address + block.size) return block;
    std::lock_guard<std::mutex> held(lock);
    Block *block = find(address);
    if (!block || address + size > block->address + block->size || !(block->access >> running_on & 1))
        throw (int)ILLEGAL_ADDRESS;
    return recent[next_recent++ & 3] = *block;
}

template <class T> static T *at(Address address) {
    if (address % alignof(T)) throw (int)MISALIGNED_ADDRESS;
    const Block &block = reach(address, sizeof(T));
    return (T *)(block.bytes + (address - block.address));
}

template <class T> static T atomicCAS_system(T *word, T expected, T value) {
    for (Block &block : recent)
        if ((char *)word >= block.bytes && (char *)word < block.bytes + block.size)
            if (!block.home || !have_atomics(block.home, devices[running_on])) throw (int)INVALID_ADDRESS_SPACE;
    __atomic_compare_exchange(word, &expected, &value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return expected;
}

template <class T> static T flushed(T value) { return value; }
static float flushed(float value) { return value < 0x1p-126f && value > -0x1p-126f ? 0 : value; }

template <class T> static T atomicAdd_system(T *word, T value) {
    for (T seen = *(volatile T *)word;;) {
        T old = atomicCAS_system(word, seen, flushed(flushed(seen) + flushed(value)));
        if (!memcmp(&old, &seen, sizeof old)) return old;
        seen = old;
    }
}

static unsigned atomicAdd(unsigned *word, unsigned value) { return __atomic_fetch_add(word, value, __ATOMIC_RELAXED); }
static void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
static void __syncthreads() {}  // thread 0 runs last, and only it goes on from there
#define __global__
#define __noinline__
#define __device__ thread_local  // each stream has a thread, and a timeline has one stream at a time
#include "kernels.cu"

// Streams.

static void run(Address handle) {
    std::unique_lock<std::mutex> held(lock);
    Stream &stream = streams[handle];
    unsigned seed = handle + getpid();
    running_on = stream.device;
    for (;; stream.work.pop_front(), changed.notify_all()) {
        bool was_idle = stream.work.empty();
        changed.wait(held, [&] { return !stream.work.empty() || stream.is_destroyed; });
        if (stream.work.empty()) return;
        auto &work = stream.work.front();
        held.unlock();
        if (was_idle || rand_r(&seed) % 8 == 0) usleep(rand_r(&seed) % (rand_r(&seed) % 16 ? 100 : 2000));
        try {
            if (!failure) work();
        } catch (int status) {
            failure = status;
        }
        held.lock();
    }
}

static Stream &start(Address handle, int device) {
    streams[handle].device = device;
    std::thread(run, handle).detach();
    return streams[handle];
}

#define CURRENT contexts[depth - 1]

// Null if it is not of the current context.
static Stream *stream_of(Address handle) {
    if (handle <= 2) return streams.count(-1 - CURRENT) ? &streams[-1 - CURRENT] : &start(-1 - CURRENT, CURRENT);
    if (!streams.count(handle) || streams[handle].is_destroyed) undefined("a stream that doesn't exist is used");
    return streams[handle].device == CURRENT ? &streams[handle] : nullptr;
}

static int enqueue(Address handle, std::function<void()> work) {
    Stream *stream = stream_of(handle);
    if (!stream) return INVALID_HANDLE;
    stream->work.push_back(work);
    changed.notify_all();
    return OK;
}

// Memory.

static Address reserve(Address size, Address alignment = PAGE) {
    auto base = (Address)mmap(nullptr, size + 2 * alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return (base + alignment) & -alignment;
}

static Address add(Kind kind, Address address, Allocation from, unsigned access) {
    auto bytes = (char *)mmap(nullptr, from.size, PROT_READ | PROT_WRITE, MAP_SHARED, from.fd, 0);
    if (kind == PINNED) address = (Address)bytes;
    blocks[address] = {kind, address, from.size, bytes, from.fd, CURRENT, from.home, access};
    return address;
}

static Allocation create(Address size, char home) {
    int fd = memfd_create("stand-in", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, size) || pwrite(fd, "not zeroed", size < 10 ? size : 10, 0) < 0) undefined("no memory");
    return {fd, size, home};
}

static int allocate(Kind kind, Address *address, Address size) {
    if (!size || size > LARGEST) return size ? OUT_OF_MEMORY : INVALID_VALUE;
    size = (size + 255) & -256;
    bool is_pinned = kind == PINNED;
    *address = add(kind, is_pinned ? 0 : reserve(size), create(size, is_pinned ? 0 : devices[CURRENT]),
                   is_pinned || kind == MANAGED ? ~0u : 1u << CURRENT);
    return OK;
}

static int drop(Address address, unsigned kinds) {
    Block *block = find(address);
    if (!block || block->address != address || !(kinds >> block->kind & 1)) return INVALID_VALUE;
    if (block->kind == DEVICE && flock(block->fd, LOCK_EX | LOCK_NB))
        undefined("memory is freed that is open elsewhere");
    if (block->kind != REGISTERED) munmap(block->bytes, block->size), close(block->fd);
    blocks.erase(address);
    generation++;
    return OK;
}

static Block *registered(Address host, Address size) {
    for (auto &[_, block] : blocks)
        if (block.kind == REGISTERED && host / PAGE <= ((Address)block.bytes + block.size - 1) / PAGE
            && (Address)block.bytes / PAGE <= (host + size - 1) / PAGE) return &block;
    return nullptr;
}

static void copy(Address to, Address from, Address size, bool to_pageable, bool from_pageable) {
    for (Address step; size; to += step, from += step, size -= step) {
        auto part = [&](Address address, bool is_pageable) {
            if (is_pageable) return (char *)address;
            const Block &block = reach(address, 1);
            step = std::min(step, block.address + block.size - address);
            return block.bytes + (address - block.address);
        };
        step = size;
        char *source = part(from, from_pageable), *target = part(to, to_pageable);
        memmove(target, source, step);
    }
}

// What the driver does before it changes what kernels can reach.
static void wait_for_streams(std::unique_lock<std::mutex> &held) {
    for (auto &each : streams) changed.wait(held, [&] { return each.second.work.empty(); });
}

static int refusal_of(const char *name) {
    calls++;
    if (running_on >= 0) return NOT_PERMITTED;
    if (refused && !strcmp(name, refused)) return refusal;
    return devices ? OK : NOT_INITIALIZED;
}

#define ENTER std::unique_lock<std::mutex> held(lock); if (int status = refusal_of(__func__)) return status
#define ENTER_CONTEXT ENTER; if (!depth) return INVALID_CONTEXT; if (failure) return failure

extern "C" {

// For the tests. The first two count for the calling thread.
long stand_in_calls() { return calls; }
long stand_in_launches() { return launches; }
void stand_in_fail(int status) { failure = status; }

// Where the processor finds a device's bytes, so that tests can imitate a library's own kernels.
char *stand_in_bytes(Address address) {
    std::lock_guard<std::mutex> held(lock);
    Block *block = find(address);
    return block ? block->bytes + (address - block->address) : nullptr;
}

void stand_in_refuse(const char *name, int status) {
    std::lock_guard<std::mutex> held(lock);
    refused = name ? strdup(name) : nullptr, refusal = status;
}

long stand_in_blocks(unsigned kinds) {
    std::lock_guard<std::mutex> held(lock);
    long count = 0;
    for (auto &[_, block] : blocks) count += kinds >> block.kind & 1;
    return count;
}

int cuInit(unsigned flags) {
    std::lock_guard<std::mutex> held(lock);
    devices = devices ?: strdup(getenv("STAND_IN_DEVICES") ?: "A");
    return flags ? INVALID_VALUE : OK;
}

int cuGetExportTable(const void **, const void *) { return NOT_FOUND; }  // NVRTC asks for its cache
int cuDriverGetVersion(int *version) { *version = 13000; return OK; }
int cuDeviceGetCount(int *count) { ENTER; *count = strlen(devices); return OK; }
int cuDeviceGet(int *device, int ordinal) { ENTER; *device = ordinal; return is_device(ordinal) ? OK : INVALID_DEVICE; }
int cuDeviceGetUuid(char *uuid, int device) { ENTER; memset(uuid, devices[device], 16); return OK; }
int cuDeviceCanAccessPeer(int *can, int a, int b) {
    ENTER;
    *can = a != b && are_peers(devices[a], devices[b]);
    return OK;
}

int cuDeviceGetAttribute(int *value, int attribute, int) {
    ENTER;
    *value = attribute == 75 ? 9 : 0;  // compute capability 9.0
    return attribute == 75 || attribute == 76 ? OK : INVALID_VALUE;
}

int cuDeviceGetP2PAttribute(int *value, int attribute, int a, int b) {
    ENTER;
    *value = have_atomics(devices[a], devices[b]);
    return a == b ? INVALID_DEVICE : attribute == 3 ? OK : INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(Address *context, int device) { ENTER; *context = CONTEXTS + device; return OK; }
int cuCtxGetCurrent(Address *context) { ENTER; *context = depth ? CONTEXTS + CURRENT : 0; return OK; }
int cuCtxSynchronize() { ENTER_CONTEXT; wait_for_streams(held); return failure; }
int cuCtxSynchronize_v2(Address) { return cuCtxSynchronize(); }
int cuCtxGetDevice(int *device) { ENTER_CONTEXT; *device = CURRENT; return OK; }
int cuCtxGetStreamPriorityRange(int *least, int *most) { ENTER_CONTEXT; *least = 0, *most = -5; return OK; }

int cuCtxPushCurrent(Address context) {
    ENTER;
    if (!is_device(context - CONTEXTS)) return INVALID_CONTEXT;
    contexts[depth++] = context - CONTEXTS;
    return OK;
}

int cuCtxPopCurrent(Address *context) {
    ENTER;
    if (!depth) return INVALID_CONTEXT;
    *context = CONTEXTS + contexts[--depth];
    return OK;
}

int cuStreamCreateWithPriority(Address *handle, unsigned flags, int) {
    ENTER_CONTEXT;
    if (flags != 1) undefined("the stand-in has only streams that don't block");
    start(*handle = 0x10000 + 16 * streams.size(), CURRENT);
    return OK;
}

int cuStreamDestroy(Address handle) {
    ENTER_CONTEXT;
    stream_of(handle)->is_destroyed = true;
    changed.notify_all();
    return OK;
}

int cuStreamGetCtx(Address handle, Address *context) {
    ENTER;
    if (handle <= 2 ? !depth : !streams.count(handle)) return handle <= 2 ? INVALID_CONTEXT : INVALID_HANDLE;
    *context = CONTEXTS + (handle <= 2 ? CURRENT : streams[handle].device);
    return OK;
}

int cuStreamQuery(Address handle) {
    ENTER_CONTEXT;
    return !stream_of(handle) ? INVALID_HANDLE : stream_of(handle)->work.empty() ? OK : NOT_READY;
}

int cuStreamSynchronize(Address handle) {
    ENTER_CONTEXT;
    Stream *stream = stream_of(handle);
    if (stream) changed.wait(held, [&] { return stream->work.empty(); });
    return stream ? failure.load() : INVALID_HANDLE;
}

int cuLaunchHostFunc(Address handle, void (*function)(void *), void *argument) {
    ENTER_CONTEXT;
    return enqueue(handle, [=] { function(argument); });
}

static bool takes_stream_operations(Address address) {
    return !(address % 8) && find(address) && find(address)->kind != MANAGED;
}

int cuStreamWriteValue64(Address handle, Address address, i64 value, unsigned flags) {
    ENTER_CONTEXT;
    if (flags || !takes_stream_operations(address)) return INVALID_VALUE;
    return enqueue(handle, [=] { __atomic_store_n(at<i64>(address), value, __ATOMIC_SEQ_CST); });
}

int cuStreamWaitValue64(Address handle, Address address, i64 value, unsigned flags) {
    ENTER_CONTEXT;
    if (flags || !takes_stream_operations(address)) return INVALID_VALUE;
    return enqueue(handle, [=] { while (__atomic_load_n(at<i64>(address), __ATOMIC_SEQ_CST) < value) usleep(100); });
}

int cuMemcpyAsync(Address to, Address from, Address size, Address handle) {
    ENTER_CONTEXT;
    bool to_pageable = !find(to), from_pageable = !find(from);
    int status = enqueue(handle, [=] { copy(to, from, size, to_pageable, from_pageable); });
    if (status || !(to_pageable || from_pageable)) return status;
    held.unlock();
    return cuStreamSynchronize(handle);
}

int cuModuleLoadData(Address *module, const char *image) {
    ENTER_CONTEXT;
    wait_for_streams(held);
    *module = CONTEXTS + CURRENT;
    return memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : OK;
}

extern "C++" {
// A launch copies its parameters.
typedef std::function<void()> Thread;
template <class T, void (*kernel)(T, osc_signal)> static Thread thread_of(void **parameters) {
    return [argument = *(T *)parameters[0], signal = *(osc_signal *)parameters[1]] { kernel(argument, signal); };
}
}

#define KERNEL(name, T) {#name, thread_of<T, name>}
static const struct { const char *name; Thread (*thread)(void **); } kernels[] = {
    KERNEL(osc_copy_layout, osc_job), KERNEL(osc_accumulate, osc_job), KERNEL(osc_copy_list, i64),
    KERNEL(osc_gather, osc_selection), KERNEL(osc_scatter, osc_selection),
};

int cuModuleGetFunction(Address *function, Address module, const char *name) {
    ENTER_CONTEXT;
    for (auto &kernel : kernels)
        if (!strcmp(name, kernel.name)) return *function = 8 * module + (&kernel - kernels), OK;
    return NOT_FOUND;
}

int cuLaunchKernel(Address function, unsigned grid, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned y,
                   unsigned z, unsigned shared, Address handle, void **parameters, void **extra) {
    ENTER_CONTEXT;
    if (function / 8 != CONTEXTS + CURRENT) return INVALID_HANDLE;
    if (!grid || grid >> 31 || threads != OSC_THREADS || grid_y * grid_z * y * z != 1 || shared || extra)
        return INVALID_VALUE;
    Thread thread = kernels[function % 8].thread(parameters);
    unsigned first = ++launches * 7919;
    return enqueue(handle, [=] {
        gridDim.x = grid;
        for (unsigned block = grid; block--;)
            for (blockIdx.x = (first % grid + block) % grid, threadIdx.x = threads; threadIdx.x--;) thread();
    });
}

int cuMemAlloc(Address *address, Address size) { ENTER_CONTEXT; return allocate(DEVICE, address, size); }
int cuMemAllocManaged(Address *to, Address size, unsigned) { ENTER_CONTEXT; return allocate(MANAGED, to, size); }
int cuMemAllocAsync(Address *address, Address size, Address) { ENTER_CONTEXT; return allocate(POOLED, address, size); }
int cuMemHostAlloc(Address *address, Address size, unsigned) { ENTER_CONTEXT; return allocate(PINNED, address, size); }
int cuMemFree(Address address) { ENTER_CONTEXT; return drop(address, 1 << DEVICE | 1 << MANAGED | 1 << POOLED); }
int cuMemFreeHost(Address address) { ENTER_CONTEXT; wait_for_streams(held); return drop(address, 1 << PINNED); }

int cuMemHostRegister(Address host, Address size, unsigned flags) {
    ENTER_CONTEXT;
    if (registered(host, size)) return ALREADY_REGISTERED;
    int zeros = open("/dev/zero", O_RDONLY), first = *(char *)host;
    bool is_writable = flags & 8 || read(zeros, (void *)host, 1) == 1;
    close(zeros);
    if (!is_writable) return INVALID_VALUE;
    if (!(flags & 8)) *(char *)host = first;
    Address address = reserve(size) + host % PAGE;
    blocks[address] = {REGISTERED, address, size, (char *)host, -1, CURRENT, 0, flags & 1 ? ~0u : 1u << CURRENT};
    return OK;
}

int cuMemHostGetDevicePointer(Address *address, Address host, unsigned) {
    ENTER_CONTEXT;
    Block *block = registered(host, 1);
    return block ? *address = block->address + (host - (Address)block->bytes), OK : INVALID_VALUE;
}

int cuMemHostUnregister(Address host) {
    ENTER_CONTEXT;
    return registered(host, 1) ? drop(registered(host, 1)->address, 1 << REGISTERED) : NOT_REGISTERED;
}

static int attribute_of(const Block *block, int attribute, void *value) {
    bool has_context = block && block->kind != POOLED && block->kind != PIECE;
    if (attribute == 1) *(Address *)value = has_context ? CONTEXTS + block->device : 0;
    else if (attribute == 2) *(unsigned *)value = !block ? 0 : block->home ? 2 : 1;
    else if (attribute == 8) *(bool *)value = block && block->kind == MANAGED;
    else if (attribute == 9) *(int *)value = block ? block->device : -2;
    else return INVALID_VALUE;
    return OK;
}

int cuPointerGetAttribute(void *value, int attribute, Address address) {
    ENTER;
    return find(address) ? attribute_of(find(address), attribute, value) : INVALID_VALUE;
}

int cuPointerGetAttributes(unsigned count, const int *attributes, void **values, Address address) {
    ENTER;
    while (count--)
        if (attribute_of(find(address), attributes[count], values[count])) return INVALID_VALUE;
    return OK;
}

int cuMemGetAddressRange(Address *base, Address *size, Address address) {
    ENTER_CONTEXT;
    Block *block = find(address);
    return block ? *base = block->address, *size = block->size, OK : NOT_FOUND;
}

int cuIpcGetMemHandle(IpcHandle *handle, Address address) {
    ENTER_CONTEXT;
    Block *block = find(address);
    if (!block || block->kind != DEVICE || block->address != address) return INVALID_VALUE;
    *handle = {getpid(), block->fd, block->size, block->home};
    return OK;
}

static int may_map(char home, int device) {
    return !strchr(devices, home) ? INVALID_DEVICE : are_peers(home, devices[device]) ? OK : NO_PEER_ACCESS;
}

int cuIpcOpenMemHandle(Address *address, IpcHandle handle, unsigned flags) {
    ENTER_CONTEXT;
    char path[64];
    if (flags != 1) return INVALID_VALUE;
    if (handle.pid == getpid()) return INVALID_CONTEXT;
    if (int status = may_map(handle.home, CURRENT)) return status;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0 || flock(fd, LOCK_SH | LOCK_NB)) return INVALID_HANDLE;
    *address = add(OPENED, reserve(handle.size), {fd, handle.size, handle.home}, 1u << CURRENT);
    return OK;
}

int cuIpcCloseMemHandle(Address address) { ENTER_CONTEXT; wait_for_streams(held); return drop(address, 1 << OPENED); }

// Virtual memory. A file's last byte, after those of the allocation, names its device.

struct Properties { int type, handle_types, location_type, device; };
struct Access { int location_type, device, flags; };

int cuMemGetAllocationGranularity(Address *granule, const Properties *, int) { ENTER; *granule = GRANULE; return OK; }
int cuMemAddressFree(Address address, Address) { ENTER; return find(address) ? INVALID_VALUE : OK; }
int cuMemRelease(Allocation *handle) { ENTER; close(handle->fd); delete handle; return OK; }

int cuMemAddressReserve(Address *address, Address size, Address, Address, u64 flags) {
    ENTER;
    return !size || size % GRANULE || flags ? INVALID_VALUE : (*address = reserve(size, GRANULE), OK);
}

int cuMemCreate(Allocation **handle, Address size, const Properties *wanted, u64 flags) {
    ENTER;
    if (!size || size % GRANULE || flags || wanted->type != 1 || wanted->location_type != 1) return INVALID_VALUE;
    if (size > LARGEST) return OUT_OF_MEMORY;
    if (wanted->handle_types != 1) undefined("the stand-in makes only allocations that can be exported");
    *handle = new Allocation(create(size, devices[wanted->device]));
    return pwrite((*handle)->fd, &(*handle)->home, 1, size) == 1 ? OK : OUT_OF_MEMORY;
}

int cuMemMap(Address address, Address size, Address offset, const Allocation *handle, u64 flags) {
    ENTER_CONTEXT;
    if (address % GRANULE || size != handle->size || offset || flags || find(address)) return INVALID_VALUE;
    add(PIECE, address, {fcntl(handle->fd, F_DUPFD_CLOEXEC, 0), size, handle->home}, 0);
    return OK;
}

int cuMemUnmap(Address address, Address size) {
    ENTER;
    return find(address) && find(address)->size == size ? drop(address, 1 << PIECE) : INVALID_VALUE;
}

int cuMemSetAccess(Address address, Address size, const Access *access, size_t count) {
    ENTER;
    for (Address at = address; at < address + size; at += find(at)->size) {
        if (!find(at) || count != 1 || access->location_type != 1 || (access->flags | 2) != 3) return INVALID_VALUE;
        if (may_map(find(at)->home, access->device)) return INVALID_DEVICE;
        find(at)->access |= 1u << access->device;
        mprotect(find(at)->bytes, find(at)->size, access->flags);  // whose bits are the same
    }
    return OK;
}

int cuMemRetainAllocationHandle(Allocation **handle, Address address) {
    ENTER;
    Block *block = find(address);
    if (!block || block->kind != PIECE) return INVALID_VALUE;
    *handle = new Allocation{fcntl(block->fd, F_DUPFD_CLOEXEC, 0), block->size, block->home};
    return OK;
}

int cuMemExportToShareableHandle(int *fd, const Allocation *handle, int type, u64 flags) {
    ENTER;
    return type != 1 || flags ? INVALID_VALUE : (*fd = dup(handle->fd), OK);
}

int cuMemImportFromShareableHandle(Allocation **handle, intptr_t fd, int type) {
    ENTER;
    struct stat file;
    char home;
    if (type != 1 || fstat(fd, &file) || pread(fd, &home, 1, file.st_size - 1) != 1) return INVALID_VALUE;
    *handle = new Allocation{fcntl(fd, F_DUPFD_CLOEXEC, 0), file.st_size - 1, home};
    return OK;
}

int cuGetProcAddress_v2(const char *name, void **function, int, u64, int *found) {
    Dl_info self;
    dladdr((void *)cuInit, &self);
    *function = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
    if (found) *found = !*function;
    return OK;
}
}
