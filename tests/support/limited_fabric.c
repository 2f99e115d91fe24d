/* Stands in for libfabric.so.1. It forwards to the real tcp provider on loopback, but demands what the provider of a
 * card does, and aborts with a message where the caller breaks that provider's rules. limited.py has the profiles.
 *
 * A process has one endpoint, so all state is global.
 */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#define REQUIRE(condition, ...) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "violation: " __VA_ARGS__); \
            fputc('\n', stderr); \
            abort(); \
        } \
    } while (0)

/* Holds for the rest of the block. */
#define ENTER int entered __attribute__((cleanup(leave), unused)) = enter()

enum { MOST_PEERS = 64, KEPT_BYTES = 256 };
enum { RXM_BUFFER = 16 << 10, SHARED_RECEIVES = 4096, RECEIVES_A_PEER = 128, QUEUE_PAIR = 64 << 10 };
enum Verb { SEND, RECEIVE, WRITE, READ };
enum Wait { WAITS, REFUSES_TO_WAIT, HAS_NO_DESCRIPTOR, CANNOT_TRY, ALWAYS_READY, WAITS_WITHOUT_SHM };
enum Fault { SOUND, SILENT, LOSES_WRITES, BROKEN, LOSES_A_MESSAGE, DELAYS_A_MESSAGE, DELAYS_A_WRITE, LANDS_LATE };

/* What a provider's key stands for. The table is shared by the job, so an origin can check a key as a card would. */
struct Grant {
    _Atomic uint64_t access; /* none once it is closed */
    uint64_t start, size;
};

/* The fields are those of `Profile` in limited.py. */
struct Profile {
    const char *provider, *domains, *fabrics;
    uint64_t mode, mr_mode, key_size, first_key;
    uint64_t largest, inject_size, queue_size, most_registered;
    uint64_t delivers, orders, wait, refusals, least_version, contexts;
    uint64_t fault;
    struct Grant *grants; /* the first one's `access` counts the others */
    uint64_t most_grants;
} limited_profile;

struct State {
    uint64_t regions, registered_bytes, in_flight, overtaken, domains, polls, has_descriptor;
    uint64_t last_size;
    char last_message[KEPT_BYTES];
} limited_state;

struct Region {
    struct fid_mr mr;
    struct fid_mr *real;
    char *start;
    size_t size;
    uint64_t access, key;
    int is_bound, is_enabled, users;
    struct Grant *grant;
    struct Region *next;
};

struct Work {
    struct fi_context2 real_context;
    enum Verb verb;
    void *context; /* the caller's; null for a forged message */
    uint64_t flags;
    fi_addr_t peer;
    struct iovec local;
    struct fi_rma_iov remote;
    struct Region *region;
    struct Grant *grant;
    struct Work *next;
    char copy[];
};

static struct Profile *const profile = &limited_profile;
static struct State *const state = &limited_state;

static struct {
    uint32_t (*version)(void);
    const char *(*strerror)(int);
    int (*getinfo)(uint32_t, const char *, const char *, uint64_t, const struct fi_info *, struct fi_info **);
    struct fi_info *(*dupinfo)(const struct fi_info *);
    void (*freeinfo)(struct fi_info *);
    int (*open_fabric)(struct fi_fabric_attr *, struct fid_fabric **, void *);
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_cq *cq;
    struct fid_ep *ep;
} real;

static struct fid_fabric fabric;
static struct fid_domain domain;
static struct fid_cq cq;
static struct fid_ep ep;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER; /* against the test's own calls */
static atomic_int callers;
static int is_child, is_enabled, uses_shm, shares_receives;
static struct Region *regions;
static struct Work *held;    /* not yet given to the real provider, oldest first */
static struct Work *delayed; /* until the fault is over */
static struct Work *unlanded; /* writes that have completed, until the next read or send pushes them on */
static struct Work *failed;
static uint64_t refused[MOST_PEERS], own_bytes;
static char is_connected[MOST_PEERS];
static fi_addr_t last_peer;
static unsigned seed = 1;

static void note_fork(void) { is_child = 1; }

__attribute__((constructor)) static void load(void) {
    void *library = dlopen("libfabric.so.1", RTLD_NOW);
    REQUIRE(library, "%s", dlerror());
    real.version = dlvsym(library, "fi_version", "FABRIC_1.0");
    real.strerror = dlvsym(library, "fi_strerror", "FABRIC_1.0");
    real.open_fabric = dlvsym(library, "fi_fabric", "FABRIC_1.1");
    real.getinfo = dlvsym(library, "fi_getinfo", "FABRIC_1.3");
    real.dupinfo = dlvsym(library, "fi_dupinfo", "FABRIC_1.3");
    real.freeinfo = dlvsym(library, "fi_freeinfo", "FABRIC_1.3");
    pthread_atfork(NULL, NULL, note_fork);
}

static int enter(void) {
    REQUIRE(!is_child, "a forked child uses its parent's fabric");
    REQUIRE(atomic_fetch_add(&callers, 1) == 0, "two threads are in the domain at once, despite FI_THREAD_DOMAIN");
    return pthread_mutex_lock(&mutex);
}

static void leave(int *unused) {
    pthread_mutex_unlock(&mutex);
    atomic_fetch_sub(&callers, 1);
}

static int is_provider(const char *name) { return !strncmp(profile->provider, name, strlen(name)); }

/* Registration */

/* verbs locks memory of its own, under the limit that the caller's regions have. */
static int lock_own(uint64_t size) {
    if (!is_provider("verbs"))
        return 0;
    if (size > profile->most_registered - state->registered_bytes)
        return -FI_ENOMEM;
    own_bytes += size;
    state->registered_bytes += size;
    return 0;
}

static int connect_to(fi_addr_t peer) {
    if (!is_connected[peer])
        is_connected[peer] = !lock_own(QUEUE_PAIR + !shares_receives * RECEIVES_A_PEER * RXM_BUFFER);
    return is_connected[peer];
}

/* cxi before 2.2 maps all memory for writing. The kernel here adds zero to a word, or says that it can't. */
static int can_map(const void *start) {
    int unused, *word = (int *)((uintptr_t)start & ~(uintptr_t)3), add_zero = FUTEX_OP(FUTEX_OP_ADD, 0, 0, 0);
    return !is_provider("cxi") || syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, 0L, word, add_zero) >= 0
        || errno != EFAULT;
}

static int close_region(struct fid *fid) {
    ENTER;
    struct Region *region = (struct Region *)fid;
    REQUIRE(region->size && !region->users, "a region is closed twice, or while an operation uses it");
    if (region->grant)
        region->grant->access = 0;
    state->regions--;
    state->registered_bytes -= region->size;
    region->size = region->is_enabled = 0; /* it is never freed, so that a stale descriptor is known for one */
    return fi_close(&region->real->fid);
}

static void enable(struct Region *region) {
    region->is_enabled = 1;
    region->mr.key = region->key;
    if (region->grant)
        region->grant->access = region->access;
}

static int bind_region(struct fid *fid, struct fid *other, uint64_t flags) {
    ENTER;
    REQUIRE(profile->mr_mode & FI_MR_ENDPOINT, "a region is bound without FI_MR_ENDPOINT");
    REQUIRE(other == &ep.fid && is_enabled && !flags, "a region must be bound to the enabled endpoint");
    ((struct Region *)fid)->is_bound = 1;
    return 0;
}

static int control_region(struct fid *fid, int command, void *argument) {
    ENTER;
    struct Region *region = (struct Region *)fid;
    REQUIRE(command == FI_ENABLE && region->is_bound, "a region is enabled before it is bound");
    enable(region);
    return 0;
}

static int open_region(struct fid *fid, const void *start, size_t size, uint64_t access, uint64_t offset, uint64_t key,
                       uint64_t flags, struct fid_mr **made, void *context) {
    static struct fi_ops ops = {sizeof(ops), close_region, bind_region, control_region};
    ENTER;
    struct Grant *grant = NULL;
    struct fid_mr *inner;
    REQUIRE(size && !offset, "a region is empty, or has an offset");
    if (size > profile->most_registered - state->registered_bytes)
        return -FI_ENOMEM;
    if (!can_map(start))
        return -FI_EFAULT;
    if (profile->mr_mode & FI_MR_PROV_KEY) {
        uint64_t number = atomic_fetch_add(&profile->grants->access, 1);
        REQUIRE(number + 1 < profile->most_grants, "the job has registered too often");
        grant = &profile->grants[number + 1];
        grant->start = (uintptr_t)start;
        grant->size = size;
        key = profile->first_key + number;
    }
    REQUIRE(profile->key_size == 8 || key >> 8 * profile->key_size == 0, "key %#lx is too long", key);
    int status = fi_mr_reg(real.domain, start, size, access, 0, key, flags, &inner, NULL);
    if (status)
        return status;
    struct Region *region = malloc(sizeof(*region));
    *region = (struct Region){
        .mr = {.fid = {FI_CLASS_MR, context, &ops}, .mem_desc = region, .key = FI_KEY_NOTAVAIL},
        .real = inner, .start = (char *)start, .size = size, .access = access, .key = key, .grant = grant,
        .next = regions,
    };
    regions = region;
    state->regions++;
    state->registered_bytes += size;
    if (!(profile->mr_mode & FI_MR_ENDPOINT))
        enable(region);
    *made = &region->mr;
    return 0;
}

static struct Region *check_local(const struct iovec *local, void *descriptor, uint64_t access) {
    struct Region *region = descriptor;
    char *start = local->iov_base;
    if (!descriptor && !(profile->mr_mode & FI_MR_LOCAL))
        return NULL;
    REQUIRE(region && region->is_enabled, "a local buffer is not registered");
    REQUIRE(region->start <= start && start + local->iov_len <= region->start + region->size,
            "a local buffer lies outside its region");
    REQUIRE(region->access & access, "a local region lacks access %#lx", access);
    return region;
}

/* The real provider takes offsets, and checks the keys that the caller chose. */
static struct Grant *check_remote(struct fi_rma_iov *remote, uint64_t access) {
    uint64_t number = remote->key - profile->first_key;
    if (!(profile->mr_mode & FI_MR_PROV_KEY))
        return NULL;
    REQUIRE(number < profile->grants->access, "key %#lx was never given out", remote->key);
    struct Grant *grant = &profile->grants[number + 1];
    REQUIRE(grant->access & access, "key %#lx is stale, or lacks access %#lx", remote->key, access);
    if (profile->mr_mode & FI_MR_VIRT_ADDR)
        remote->addr -= grant->start;
    REQUIRE(remote->addr < grant->size && remote->len <= grant->size - remote->addr,
            "a transfer lies outside its target's region");
    return grant;
}

/* Operations */

static void append(struct Work **list, struct Work *work) {
    while (*list)
        list = &(*list)->next;
    work->next = NULL;
    *list = work;
}

static ssize_t post(struct Work *work) {
    void *none = NULL;
    struct fi_msg message = {&work->local, &none, 1, work->peer, work, 0};
    struct fi_msg_rma transfer = {&work->local, &none, 1, work->peer, &work->remote, 1, work, 0};
    uint64_t flags = work->flags & ~FI_INJECT;
    if (work->verb == RECEIVE)
        return fi_recv(real.ep, work->local.iov_base, work->local.iov_len, NULL, FI_ADDR_UNSPEC, work);
    if (work->verb == SEND)
        return fi_sendmsg(real.ep, &message, flags);
    return work->verb == WRITE ? fi_writemsg(real.ep, &transfer, flags) : fi_readmsg(real.ep, &transfer, flags);
}

/* Without ordering, each is passed over at random, so that later ones overtake it. */
static void forward(void) {
    struct Work **place = &held;
    if (delayed && profile->fault == SOUND) {
        append(&held, delayed);
        delayed = NULL;
    }
    while (*place && profile->fault != SILENT) {
        struct Work *work = *place;
        if (!profile->orders && rand_r(&seed) % 2) {
            place = &work->next;
            continue;
        }
        ssize_t status = profile->fault == BROKEN && work->verb != RECEIVE ? -FI_EIO : post(work);
        if (status == -FI_EAGAIN)
            return;
        state->overtaken += work->verb == SEND && (delayed || place != &held);
        *place = work->next;
        if (status)
            append(&failed, work);
    }
}

static void suffer_fault(struct Work *work) {
    int is_slow = (work->verb == SEND && profile->fault == DELAYS_A_MESSAGE)
        || (work->verb == WRITE && profile->fault == DELAYS_A_WRITE);
    while (unlanded && (work->verb == READ || work->verb == SEND)) {
        struct Work *first = unlanded;
        unlanded = first->next;
        append(&held, first);
    }
    if (work->verb == WRITE && profile->fault == LANDS_LATE) {
        struct Work *late = malloc(sizeof(*late) + work->local.iov_len);
        *late = (struct Work){.verb = WRITE, .flags = work->flags, .peer = work->peer, .remote = work->remote};
        late->local = (struct iovec){late->copy, work->local.iov_len};
        memcpy(late->copy, work->local.iov_base, work->local.iov_len);
        append(&unlanded, late);
    }
    if (work->verb == WRITE && (profile->fault == LOSES_WRITES || profile->fault == LANDS_LATE)) {
        work->verb = READ;
        work->local.iov_base = work->copy;
        work->local.iov_len = work->remote.len = 1;
        work->flags = FI_COMPLETION;
    } else if (work->verb == SEND && profile->fault == LOSES_A_MESSAGE) {
        work->local.iov_len = 1;
        profile->fault = SOUND;
    }
    if (is_slow && !delayed)
        delayed = work;
    else
        append(&held, work);
}

static ssize_t begin(struct Work asked, void *descriptor) {
    static const uint64_t accesses[] = {FI_SEND, FI_RECV, FI_WRITE, FI_READ};
    ENTER;
    size_t size = asked.local.iov_len;
    int injects = !!(asked.flags & FI_INJECT);
    REQUIRE(is_enabled && asked.context, "an operation has no enabled endpoint, or no context");
    if (asked.verb != RECEIVE) {
        REQUIRE(size <= profile->largest, "an operation of %zu bytes is too large", size);
        REQUIRE(!injects || (asked.verb != READ && size <= profile->inject_size), "%zu bytes are injected", size);
        REQUIRE(profile->delivers || !(asked.flags & FI_DELIVERY_COMPLETE), "FI_DELIVERY_COMPLETE is not offered");
        REQUIRE(asked.peer < MOST_PEERS, "an address is not from the table");
        if (refused[asked.peer]++ < profile->refusals || state->in_flight >= profile->queue_size)
            return -FI_EAGAIN;
        if (!connect_to(asked.peer))
            return -FI_EAGAIN;
        if (!injects && !descriptor && !can_map(asked.local.iov_base))
            return -FI_EFAULT;
        state->in_flight++;
    }
    if (!injects && (asked.region = check_local(&asked.local, descriptor, accesses[asked.verb])))
        asked.region->users++;
    if (asked.verb == WRITE || asked.verb == READ) {
        REQUIRE(asked.remote.len == size, "the two sides of a transfer differ in size");
        asked.grant = check_remote(&asked.remote, asked.verb == WRITE ? FI_REMOTE_WRITE : FI_REMOTE_READ);
    }
    struct Work *work = malloc(sizeof(*work) + injects * size + 1);
    *work = asked;
    if (injects)
        work->local.iov_base = memcpy(work->copy, asked.local.iov_base, size);
    if (profile->mode & FI_CONTEXT2)
        memset(asked.context, 0xC7, sizeof(struct fi_context2));
    if (asked.verb == SEND) {
        last_peer = asked.peer;
        state->last_size = size < KEPT_BYTES ? size : KEPT_BYTES;
        memcpy(state->last_message, asked.local.iov_base, state->last_size);
    }
    suffer_fault(work);
    if (profile->orders)
        forward();
    return 0;
}

/* Return the caller's context. */
static void *end(struct Work *work) {
    void *context = work->context;
    if (work->region)
        work->region->users--;
    if (context && work->verb != RECEIVE)
        state->in_flight--;
    free(work);
    return context;
}

static ssize_t receive(struct fid_ep *unused, void *start, size_t size, void *descriptor, fi_addr_t source,
                       void *context) {
    return begin((struct Work){.verb = RECEIVE, .context = context, .local = {start, size}}, descriptor);
}

static ssize_t send_message(struct fid_ep *unused, const struct fi_msg *message, uint64_t flags) {
    struct Work work = {
        .verb = SEND, .context = message->context, .flags = flags, .peer = message->addr, .local = *message->msg_iov,
    };
    return begin(work, *message->desc);
}

static ssize_t transfer(enum Verb verb, const struct fi_msg_rma *message, uint64_t flags) {
    struct Work work = {
        .verb = verb, .context = message->context, .flags = flags, .peer = message->addr, .local = *message->msg_iov,
        .remote = *message->rma_iov,
    };
    return begin(work, *message->desc);
}

static ssize_t write_message(struct fid_ep *unused, const struct fi_msg_rma *message, uint64_t flags) {
    return transfer(WRITE, message, flags);
}

static ssize_t read_message(struct fid_ep *unused, const struct fi_msg_rma *message, uint64_t flags) {
    return transfer(READ, message, flags);
}

/* Completions */

static ssize_t read_queue(struct fid_cq *unused, void *into, size_t most) {
    ENTER;
    struct fi_cq_msg_entry *entries = into;
    ssize_t kept = 0;
    REQUIRE(is_enabled, "a queue is read without an enabled endpoint");
    state->polls++;
    forward();
    if (failed)
        return -FI_EAVAIL;
    ssize_t count = fi_cq_read(real.cq, entries, most);
    for (ssize_t index = 0; index < count; index++) {
        struct Work *work = entries[index].op_context;
        REQUIRE(!work->grant || work->grant->access, "a target closed its region during a transfer");
        entries[kept] = entries[index];
        entries[kept].op_context = end(work);
        kept += entries[kept].op_context != NULL;
    }
    return count < 0 ? count : kept ? kept : -FI_EAGAIN;
}

static ssize_t read_error(struct fid_cq *unused, struct fi_cq_err_entry *entry, uint64_t flags) {
    ENTER;
    ssize_t count = 1;
    if (failed) {
        *entry = (struct fi_cq_err_entry){.op_context = failed, .err = FI_EIO};
        failed = failed->next;
    } else {
        count = fi_cq_readerr(real.cq, entry, flags);
    }
    if (count > 0 && entry->op_context)
        entry->op_context = end(entry->op_context);
    return count;
}

static int control_queue(struct fid *fid, int command, void *argument) {
    if (profile->wait == HAS_NO_DESCRIPTOR)
        return -FI_ENOSYS;
    int status = fi_control(&real.cq->fid, command, argument);
    state->has_descriptor = !status;
    if (profile->wait == ALWAYS_READY)
        *(int *)argument = eventfd(1, EFD_CLOEXEC);
    return status;
}

static int try_wait(struct fid_fabric *unused, struct fid **queues, int count) {
    ENTER;
    struct fid *inner = &real.cq->fid;
    REQUIRE(state->has_descriptor && count == 1 && *queues == &cq.fid, "fi_trywait on a queue without a descriptor");
    if (profile->wait == CANNOT_TRY)
        return -FI_ENOSYS;
    if (failed || delayed || (held && profile->fault != SILENT))
        return -FI_EAGAIN;
    return fi_trywait(real.fabric, &inner, 1);
}

/* Opening and closing */

static int close_object(struct fid *fid) { return fi_close(fid->context); }

static int close_endpoint(struct fid *fid) {
    for (struct Region *region = regions; region; region = region->next) {
        REQUIRE(!region->is_bound || !region->size, "an endpoint is closed before a region that is bound to it");
        region->users = 0;
    }
    state->registered_bytes -= own_bytes;
    own_bytes = is_enabled = 0;
    return close_object(fid);
}

static int close_domain(struct fid *fid) {
    REQUIRE(!state->regions && !is_enabled, "a domain is closed while it is in use");
    state->domains--;
    return close_object(fid);
}

static int bind_endpoint(struct fid *fid, struct fid *other, uint64_t flags) {
    return fi_ep_bind(real.ep, other == &cq.fid ? &real.cq->fid : other, flags);
}

static int control_endpoint(struct fid *fid, int command, void *argument) {
    if (command == FI_ENABLE && lock_own(shares_receives * SHARED_RECEIVES * RXM_BUFFER))
        return -FI_ENOMEM;
    is_enabled |= command == FI_ENABLE;
    return fi_control(&real.ep->fid, command, argument);
}

static int get_name(fid_t fid, void *name, size_t *size) { return fi_getname(&real.ep->fid, name, size); }

static int open_endpoint(struct fid_domain *unused, struct fi_info *info, struct fid_ep **made, void *context) {
    static struct fi_ops ops = {sizeof(ops), close_endpoint, bind_endpoint, control_endpoint};
    static struct fi_ops_cm cm = {sizeof(cm), .getname = get_name};
    static struct fi_ops_msg msg = {sizeof(msg), .recv = receive, .sendmsg = send_message};
    static struct fi_ops_rma rma = {sizeof(rma), .readmsg = read_message, .writemsg = write_message};
    const char *use_srx = getenv("FI_OFI_RXM_USE_SRX");
    shares_receives = use_srx && atoi(use_srx);
    REQUIRE(!is_provider("efa") || !(info->tx_attr->op_flags & FI_DELIVERY_COMPLETE), "every send asks for a receipt");
    int status = fi_endpoint(real.domain, real.info, &real.ep, NULL);
    ep = (struct fid_ep){.fid = {FI_CLASS_EP, real.ep, &ops}, .cm = &cm, .msg = &msg, .rma = &rma};
    *made = status ? NULL : &ep;
    return status;
}

static int open_queue(struct fid_domain *unused, struct fi_cq_attr *options, struct fid_cq **made, void *context) {
    static struct fi_ops ops = {sizeof(ops), close_object, .control = control_queue};
    static struct fi_ops_cq reading = {sizeof(reading), .read = read_queue, .readerr = read_error};
    int refuses = profile->wait == REFUSES_TO_WAIT || (profile->wait == WAITS_WITHOUT_SHM && uses_shm);
    REQUIRE(!is_provider("cxi") || !options->size, "a queue's size overrides FI_CXI_DEFAULT_CQ_SIZE");
    if (refuses && options->wait_obj != FI_WAIT_NONE)
        return -FI_ENOSYS;
    int status = fi_cq_open(real.domain, options, &real.cq, NULL);
    cq = (struct fid_cq){{FI_CLASS_CQ, real.cq, &ops}, &reading};
    *made = status ? NULL : &cq;
    return status;
}

static int open_table(struct fid_domain *unused, struct fi_av_attr *options, struct fid_av **made, void *context) {
    struct fi_av_attr table = *options;
    table.type = FI_AV_TABLE;
    return fi_av_open(real.domain, &table, made, context);
}

static int open_domain(struct fid_fabric *unused, struct fi_info *info, struct fid_domain **made, void *context) {
    static struct fi_ops ops = {sizeof(ops), close_domain};
    static struct fi_ops_domain opening = {sizeof(opening), open_table, open_queue, open_endpoint};
    static struct fi_ops_mr registering = {sizeof(registering), open_region};
    if (state->domains == profile->contexts)
        return -FI_ENODEV;
    int status = fi_domain(real.fabric, real.info, &real.domain, NULL);
    state->domains += !status;
    uses_shm = !!(info->caps & FI_LOCAL_COMM);
    REQUIRE(uses_shm || !is_provider("opx"), "opx can't reach a neighbour without FI_LOCAL_COMM");
    domain = (struct fid_domain){{FI_CLASS_DOMAIN, real.domain, &ops}, &opening, &registering};
    *made = status ? NULL : &domain;
    return status;
}

int fi_fabric(struct fi_fabric_attr *options, struct fid_fabric **made, void *context) {
    static struct fi_ops ops = {sizeof(ops), close_object};
    static struct fi_ops_fabric opening = {sizeof(opening), open_domain, .trywait = try_wait};
    REQUIRE(strcmp(options->name, "efa-direct"), "efa-direct needs small sends, and targets that know their origins");
    int status = real.open_fabric(real.info->fabric_attr, &real.fabric, NULL);
    fabric = (struct fid_fabric){.fid = {FI_CLASS_FABRIC, real.fabric, &ops}, .ops = &opening};
    *made = status ? NULL : &fabric;
    return status;
}

/* Discovery */

static int find_real_provider(void) {
    struct fi_info *hints = real.dupinfo(NULL);
    hints->caps = FI_MSG | FI_RMA;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = hints->domain_attr->control_progress = FI_PROGRESS_MANUAL;
    hints->fabric_attr->prov_name = strdup("tcp");
    int status = real.getinfo(FI_VERSION(1, 17), "127.0.0.1", NULL, FI_SOURCE, hints, &real.info);
    real.freeinfo(hints);
    return status;
}

static int can_meet(const struct fi_info *hints) {
    const char *asked = hints->fabric_attr->prov_name;
    size_t length = strlen(asked);
    return !strncmp(asked, profile->provider, length) && strchr(";", profile->provider[length])
        && hints->ep_attr->type == FI_EP_RDM
        && !(profile->mode & ~hints->mode)
        && !(profile->mr_mode & ~hints->domain_attr->mr_mode)
        && hints->domain_attr->data_progress != FI_PROGRESS_AUTO
        && (profile->delivers || !(hints->tx_attr->op_flags & FI_DELIVERY_COMPLETE))
        && (profile->orders || !hints->tx_attr->msg_order);
}

static void rename_to(char **name, const char *text) {
    free(*name);
    *name = strndup(text, strcspn(text, ","));
}

static const char *next_name(const char *names) {
    const char *comma = strchr(names, ',');
    return comma ? comma + 1 : NULL;
}

static struct fi_info *offer(const struct fi_info *hints, const char *fabric_name, const char *domain_name) {
    struct fi_info *info = real.dupinfo(real.info);
    rename_to(&info->fabric_attr->prov_name, profile->provider);
    rename_to(&info->fabric_attr->name, fabric_name);
    rename_to(&info->domain_attr->name, domain_name);
    info->caps = hints->caps & FI_REMOTE_COMM ? hints->caps : hints->caps | FI_LOCAL_COMM | FI_REMOTE_COMM;
    info->mode = profile->mode;
    info->tx_attr->op_flags = hints->tx_attr->op_flags;
    info->domain_attr->mr_mode = profile->mr_mode;
    info->domain_attr->mr_key_size = profile->key_size;
    info->tx_attr->inject_size = profile->inject_size;
    info->tx_attr->size = profile->queue_size;
    info->ep_attr->max_msg_size = profile->largest;
    info->ep_attr->max_order_raw_size = profile->orders ? profile->largest : 0;
    return info;
}

uint32_t fi_version(void) { return profile->least_version ? profile->least_version : real.version(); }

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
               struct fi_info **found) {
    *found = NULL;
    if (version > fi_version())
        return -FI_ENOSYS;
    if (node || !can_meet(hints))
        return -FI_ENODATA;
    REQUIRE(version >= profile->least_version, "under version %#x the card's own RDMA is not used", version);
    REQUIRE(real.info || !find_real_provider(), "the real library has no tcp provider");
    for (const char *each_fabric = profile->fabrics; each_fabric; each_fabric = next_name(each_fabric))
        for (const char *each_domain = profile->domains; each_domain; each_domain = next_name(each_domain)) {
            *found = offer(hints, each_fabric, each_domain);
            found = &(*found)->next;
        }
    return 0;
}

const char *fi_strerror(int error) { return real.strerror(error); }
struct fi_info *fi_dupinfo(const struct fi_info *info) { return real.dupinfo(info); }
void fi_freeinfo(struct fi_info *info) { real.freeinfo(info); }

/* For the tests */

int limited_is_registered(const char *address) {
    int found = 0;
    pthread_mutex_lock(&mutex);
    for (struct Region *region = regions; region; region = region->next)
        found |= region->start <= address && address < region->start + region->size;
    pthread_mutex_unlock(&mutex);
    return found;
}

/* Send any bytes where the last message went. They leave with the caller's next use of the fabric. */
void limited_forge(const char *bytes, size_t size) {
    struct Work *work = malloc(sizeof(*work) + size);
    pthread_mutex_lock(&mutex);
    *work = (struct Work){.verb = SEND, .flags = FI_COMPLETION, .peer = last_peer, .local = {work->copy, size}};
    memcpy(work->copy, bytes, size);
    append(&held, work);
    pthread_mutex_unlock(&mutex);
}
