/* What the host tells the kernels of kernels.cu. Every address is one that the device can follow. */
#ifndef OSC_RDMA_JOBS_H
#define OSC_RDMA_JOBS_H

enum { OSC_THREADS = 256, OSC_TIMELINES = 1024, OSC_AXES = 8 };

/* Where the packed bytes of a buffer lie: in items of `size` bytes, `extent` apart; contiguously if `size` is 0.
   An item is one block, unless there is a `table`. That holds a tree of 64-bit words, the root first. A node is its
   count of entries and a length. With a length, each entry is the offset of a block that long; with 0, an osc_entry. */
typedef struct { long long address, size, extent, table; } osc_side;

/* From packed byte `start` on: copies of `size` bytes, `stride` apart. Each is the node at word `child`, or a block. */
typedef struct { long long start, offset, size, stride, child; } osc_entry;

/* A launch stores its `ticket` in the host's `word` once all its work can be seen. `timeline` numbers that word. */
typedef struct { long long word, ticket, timeline; } osc_signal;

typedef struct {
    osc_side target, source, result; /* either of the last two may have no address */
    long long compare, bytes;
    int unit; /* a power of two, up to 16, that divides every block's address and length */
    int op, type, index, type_size, index_size;
} osc_job;

typedef struct { long long to, from, size; } osc_copy;

/* One axis of a global array, and what is selected on it. distribution.pxd and selection.pxd explain the fields. */
typedef struct {
    long long length, parts, starts, ghosts, rank_step;
    long long start, step, count, stride, picks, pick_size;
} osc_axis;

/* A job whose target is a selection of a global array, in pieces of `length` bytes that `lanes` threads each share.
   `blocks` lists the owners' addresses. A pick that is out of bounds is stored at `refused`, in the word of its axis. */
typedef struct {
    osc_job job;
    long long blocks, refused, itemsize, points, point_stride, length, lanes, ndim;
    osc_axis axes[OSC_AXES];
} osc_selection;

#endif
