// All that osc_rdma runs on a GPU. NVRTC compiles this on first use; the tests' stand-in driver builds it for the host.
//
// No kernel waits for anything: ranks that share a GPU take turns on it. Memory is touched only through `at`.
// What plain additions don't need is `__noinline__`, which takes two thirds off the time of compiling.

#include "elements.h"
#include "jobs.h"

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned __int128 Bits;  // an element, or one member of a pair, in the low bytes
struct alignas(16) Sixteen { u64 low, high; };

#ifdef __CUDACC_RTC__
template <class T> T *at(i64 address) { return (T *)address; }
#endif

#define FOR_EACH(position, bytes, step)                                                       \
    for (i64 position = (blockIdx.x * (i64)OSC_THREADS + threadIdx.x) * (step); position < (bytes); \
         position += gridDim.x * (i64)OSC_THREADS * (step))

__device__ unsigned finished_blocks[OSC_TIMELINES];  // the launches of one timeline never overlap

// Every thread calls this last.
static void finish(const osc_signal &signal) {
    __syncthreads();
    if (threadIdx.x) return;
    __threadfence_system();  // the block's stores come before its count, and all counts before the ticket
    if (gridDim.x > 1) {
        if (atomicAdd(&finished_blocks[signal.timeline], 1u) != gridDim.x - 1) return;
        finished_blocks[signal.timeline] = 0;
        __threadfence_system();
    }
    *at<volatile i64>(signal.word) = signal.ticket;
}

// The address of a packed byte.
static i64 locate(const osc_side &side, i64 position) {
    if (!side.size) return side.address + position;
    i64 address = side.address + position / side.size * side.extent;
    position %= side.size;
    for (i64 node = side.table; node;) {
        i64 length = *at<i64>(node + 8), entries = node + 16, first = 0;
        if (length) return address + *at<i64>(entries + position / length * 8) + position % length;
        for (i64 last = *at<i64>(node) - 1; first < last;) {
            i64 middle = (first + last + 1) / 2;
            if (*at<i64>(entries + middle * sizeof(osc_entry)) <= position) first = middle;
            else last = middle - 1;
        }
        osc_entry entry = *at<osc_entry>(entries + first * sizeof(osc_entry));
        position -= entry.start;
        address += entry.offset + position / entry.size * entry.stride;
        position %= entry.size;
        node = entry.child ? side.table + entry.child * 8 : 0;
    }
    return address + position;
}

static void move(i64 to, i64 from, int unit) {
    if (unit == 16) *at<Sixteen>(to) = *at<Sixteen>(from);
    else if (unit == 8) *at<u64>(to) = *at<u64>(from);
    else if (unit == 4) *at<unsigned>(to) = *at<unsigned>(from);
    else if (unit == 2) *at<unsigned short>(to) = *at<unsigned short>(from);
    else *at<char>(to) = *at<char>(from);
}

// From the job's source to its target.
extern "C" __global__ void osc_copy_layout(osc_job job, osc_signal signal) {
    FOR_EACH(position, job.bytes, job.unit) move(locate(job.target, position), locate(job.source, position), job.unit);
    finish(signal);
}

// A block of threads for each copy.
extern "C" __global__ void osc_copy_list(i64 list, osc_signal signal) {
    osc_copy copy = *at<osc_copy>(list + blockIdx.x * sizeof(osc_copy));
    i64 bits = copy.to | copy.from | copy.size | 16, unit = bits & -bits;
    for (i64 done = threadIdx.x * unit; done < copy.size; done += OSC_THREADS * unit)
        move(copy.to + done, copy.from + done, unit);
    finish(signal);
}

// Arithmetic. It gives the bits that kernels.c gives, but for those of a NaN.

static double double_of(u64 bits) { double value; memcpy(&value, &bits, 8); return value; }
static u64 bits_of(double value) { u64 bits; memcpy(&bits, &value, 8); return bits; }

static float widened(int type, unsigned bits) {
    return type == TYPE_f2 ? from_half(bits) : type == TYPE_brain ? from_brain(bits) : float_of(bits);
}

static unsigned narrowed(int type, float value) {
    return type == TYPE_f2 ? to_half(value) : type == TYPE_brain ? to_brain(value) : bits_of(value);
}

static __noinline__ bool less(int type, int size, Bits a, Bits b) {
    if (type == TYPE_f8) return double_of(a) < double_of(b);
    if (type >= TYPE_f2) return widened(type, a) < widened(type, b);
    Bits sign = (Bits)(type <= TYPE_i16) << (8 * size - 1);
    return (a ^ sign) < (b ^ sign);
}

template <class T> static void multiply(T &re, T &im, T other_re, T other_im) {
    T product = re * other_re - im * other_im;
    im = re * other_im + im * other_re;
    re = product;
}

// The sum or the product of two floats, or of two complex numbers.
static __noinline__ Bits compute(bool adds, int type, Bits a, Bits b) {
    if (type == TYPE_f8) return bits_of(adds ? double_of(a) + double_of(b) : double_of(a) * double_of(b));
    if (type <= TYPE_f4)
        return narrowed(type, adds ? widened(type, a) + widened(type, b) : widened(type, a) * widened(type, b));
    if (type == TYPE_c16) {
        double re = double_of(a), im = double_of(a >> 64);
        if (adds) re += double_of(b), im += double_of(b >> 64);
        else multiply(re, im, double_of(b), double_of(b >> 64));
        return bits_of(re) | (Bits)bits_of(im) << 64;
    }
    int part = type == TYPE_c4 ? TYPE_f2 : TYPE_f4, width = type == TYPE_c4 ? 16 : 32;
    float re = widened(part, a), im = widened(part, a >> width);
    if (adds) re += widened(part, b), im += widened(part, b >> width);
    else multiply(re, im, widened(part, b), widened(part, b >> width));
    return narrowed(part, re) | (Bits)narrowed(part, im) << width;
}

// The new value of an element that is no pair. Bits above its size may be set.
static Bits combine(const osc_job &job, Bits old, Bits value, Bits compare) {
    switch (job.op) {
    case OP_SUM: return job.type < TYPE_f2 ? old + value : compute(true, job.type, old, value);
    case OP_PROD: return job.type < TYPE_f2 ? old * value : compute(false, job.type, old, value);
    case OP_MIN: return less(job.type, job.type_size, value, old) ? value : old;
    case OP_MAX: return less(job.type, job.type_size, old, value) ? value : old;
    case OP_BAND: return old & value;
    case OP_BOR: return old | value;
    case OP_BXOR: return old ^ value;
    case OP_LAND: return old && value;
    case OP_LOR: return old || value;
    case OP_LXOR: return !old != !value;
    case OP_REPLACE: return value;
    case OP_SWAP_IF_EQUAL: return old == compare ? value : old;
    default: return old;
    }
}

// Accumulates.

static __noinline__ Bits load(osc_side side, i64 position, int size, int unit) {
    Bits bits = 0;
    for (int done = 0; side.address && done < size; done += unit) {
        i64 from = locate(side, position + done);
        u64 part = unit == 8 ? *at<u64>(from) : unit == 4 ? *at<unsigned>(from)
                 : unit == 2 ? *at<unsigned short>(from) : *at<unsigned char>(from);
        bits |= (Bits)part << 8 * done;
    }
    return bits;
}

static __noinline__ void store(osc_side side, i64 position, int size, int unit, Bits bits) {
    for (int done = 0; side.address && done < size; done += unit) {
        i64 to = locate(side, position + done);
        u64 part = bits >> 8 * done;
        if (unit == 8) *at<u64>(to) = part;
        else if (unit == 4) *at<unsigned>(to) = part;
        else if (unit == 2) *at<unsigned short>(to) = part;
        else *at<unsigned char>(to) = part;
    }
}

// Update an aligned element by swapping the word that holds it, and return its old value.
template <class Word> static u64 swap_in(const osc_job &job, i64 address, Bits value, Bits compare) {
    int shift = 8 * (address % sizeof(Word));
    Word mask = ~(Word)0 >> 8 * (sizeof(Word) - job.type_size), *word = at<Word>(address - shift / 8);
    for (Word seen = *(volatile Word *)word, expected;;) {
        Word old = seen >> shift & mask, change = (old ^ (Word)combine(job, old, value, compare)) & mask;
        expected = seen;
        if (!change || (seen = atomicCAS_system(word, expected, expected ^ change << shift)) == expected) return old;
    }
}

// The device's own addition of floats takes subnormal ones for zero. Beside a value this large they change nothing.
template <class T> static bool adds_exactly(T value) { return true; }
template <> bool adds_exactly(float value) { return value >= 0x1p-100f || value <= -0x1p-100f; }

template <class T> static void add(const osc_job &job, i64 address, i64 position) {
    T value = *at<T>(locate(job.source, position));
    if (!adds_exactly(value))
        store(job.result, position, 4, 4, swap_in<unsigned>(job, address, bits_of((float)value), 0));
    else if (job.result.address)
        *at<T>(locate(job.result, position)) = atomicAdd_system(at<T>(address), value);
    else
        atomicAdd_system(at<T>(address), value);
}

// Of two values that are equal, or unordered, the one with the lower index wins.
static void update_pair(const osc_job &job, i64 position, int unit) {
    int size = job.type_size;
    Bits old = load(job.target, position, size, unit), value = load(job.source, position, size, unit);
    Bits old_index = load(job.target, position + size, job.index_size, unit);
    Bits index = load(job.source, position + size, job.index_size, unit);
    bool below = less(job.type, size, value, old), above = less(job.type, size, old, value);
    bool wins = below || above ? below == (job.op == OP_MINLOC) : less(job.index, job.index_size, index, old_index);
    if (job.op == OP_REPLACE || (job.op != OP_NO_OP && wins)) {
        store(job.target, position, size, unit, value);
        store(job.target, position + size, job.index_size, unit, index);
    }
    store(job.result, position, size, unit, old);
    store(job.result, position + size, job.index_size, unit, old_index);
}

static void update(const osc_job &job, i64 address, i64 position, int unit) {
    int size = job.type_size;
    Bits value = load(job.source, position, size, unit), compare = load({job.compare}, position, size, 1), old;
    if (size <= 8 && !(address & (size - 1))) {
        old = size == 8 ? swap_in<u64>(job, address, value, compare) : swap_in<unsigned>(job, address, value, compare);
    } else {
        old = load(job.target, position, size, unit);
        if ((value = combine(job, old, value, compare)) != old) store(job.target, position, size, unit, value);
    }
    store(job.result, position, size, unit, old);
}

// `each(step, work)` calls `work(address, position)` for this thread's elements. So each operator has a loop of its own.
template <class Each> static void accumulate(const osc_job &job, Each each) {
    int bits = job.unit | job.type_size | job.index_size | 8, unit = bits & -bits;
    bool adds = job.op == OP_SUM && unit == job.type_size && unit >= 4;
    if (adds && job.type == TYPE_f4) each(4, [&](i64 to, i64 position) { add<float>(job, to, position); });
    else if (adds && job.type == TYPE_f8) each(8, [&](i64 to, i64 position) { add<double>(job, to, position); });
    else if (adds && job.type <= TYPE_u8 && unit == 4) each(4, [&](i64 to, i64 position) { add<unsigned>(job, to, position); });
    else if (adds && job.type <= TYPE_u8) each(8, [&](i64 to, i64 position) { add<u64>(job, to, position); });
    else each(job.type_size + job.index_size, [&](i64 to, i64 position) {
        if (job.index_size) update_pair(job, position, unit);
        else update(job, to, position, unit);
    });
}

// Aligned elements of up to 8 bytes change atomically. For any other, and for pairs, the caller holds a lock.
extern "C" __global__ void osc_accumulate(osc_job job, osc_signal signal) {
    accumulate(job, [&](int step, auto work) {
        FOR_EACH(position, job.bytes, step) work(locate(job.target, position), position);
    });
    finish(signal);
}

// Selections of global arrays.

// The address of the piece at a packed byte; or 0, if one of its picks is out of bounds.
static i64 locate(const osc_selection &selection, i64 position) {
    i64 point = position / selection.point_stride % selection.points, owner = 0, element = 0;
    for (int number = 0; number < selection.ndim; number++) {
        const osc_axis &axis = selection.axes[number];
        i64 index = axis.start, part = 0, first = 0, end = axis.length;
        if (axis.picks) {
            i64 place = axis.picks + point * axis.pick_size;
            index = axis.pick_size == 8 ? *at<i64>(place) : *at<int>(place);
            if (index < -axis.length || index >= axis.length) return *at<i64>(selection.refused + 8 * number) = index, 0;
            if (index < 0) index += axis.length;
        } else if (axis.count > 1) {
            index += position / axis.stride % axis.count * axis.step;
        }
        for (i64 after = axis.parts; after - part > 1;) {
            i64 middle = (part + after) / 2, start = *at<i64>(axis.starts + 8 * middle);
            if (start <= index) part = middle, first = start;
            else after = middle, end = start;
        }
        owner += part * axis.rank_step;
        element = element * (end - first + 2 * axis.ghosts) + index - first + axis.ghosts;
    }
    return *at<i64>(selection.blocks + 8 * owner) + element * selection.itemsize;
}

template <class Work> static void each_selected(const osc_selection &selection, int step, Work work) {
    FOR_EACH(thread, selection.job.bytes / selection.length * selection.lanes, 1) {
        i64 position = thread / selection.lanes * selection.length, address = locate(selection, position);
        for (i64 done = thread % selection.lanes * step; address && done < selection.length; done += selection.lanes * step)
            work(address + done, position + done);
    }
}

// To the job's result, which is contiguous.
extern "C" __global__ void osc_gather(osc_selection selection, osc_signal signal) {
    const osc_job &job = selection.job;
    each_selected(selection, job.unit, [&](i64 from, i64 position) { move(job.result.address + position, from, job.unit); });
    finish(signal);
}

// Only for elements that change atomically, since picks may repeat.
extern "C" __global__ void osc_scatter(osc_selection selection, osc_signal signal) {
    accumulate(selection.job, [&](int step, auto work) { each_selected(selection, step, work); });
    finish(signal);
}
