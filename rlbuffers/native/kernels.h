/* What the kernels share. They use the stable ABI and the buffer protocol, and link to nothing else. */
#ifndef RLBUFFERS_KERNELS_H
#define RLBUFFERS_KERNELS_H

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

/* An element's class as NumPy names it ('b', 'i', 'u', 'f', 'c'), or 0 for any other format. */
char element_kind(const Py_buffer *view);

/* Hold a C-contiguous array of at least one axis. `kind` and `itemsize` are checked unless `kind` is 0. */
int hold_array(PyObject *array, Py_buffer *view, int writable, char kind, Py_ssize_t itemsize);

/* Release a view that may never have been filled, provided that it started zeroed. */
void drop_array(Py_buffer *view);

/* Bytes in one row of a held array. */
Py_ssize_t row_bytes(const Py_buffer *view);

/* A row number, or -1 with an error set. Plain ints, which nearly all are, skip the search for __index__. */
static inline Py_ssize_t row_number(PyObject *number) {
    return PyLong_CheckExact(number) ? PyLong_AsSsize_t(number) : PyNumber_AsSsize_t(number, PyExc_IndexError);
}

/* Free an instance of a heap type. */
void free_instance(PyObject *self);

/* The arrays that one call holds. After a failure, `take` gives NULL for the rest too, so one check covers all. */
typedef struct {
    Py_buffer views[8];
    int count, failed;
} Held;

#define HELD(name) Held name; name.count = name.failed = 0
#define ANY_COUNT (-1)

/* The elements of an array, which must number `count` unless that is ANY_COUNT. */
void *take(Held *held, PyObject *array, int writable, char kind, Py_ssize_t itemsize, Py_ssize_t count);
void drop_all(Held *held);

static inline Py_ssize_t elements(const Held *held, int which) {
    return held->failed ? 0 : held->views[which].len / held->views[which].itemsize;
}

/* An address in a heap is a segment's number, and in its low bits an offset. Each run is appended at a multiple of 8. */
#define OFFSET_BITS 48
#define OFFSET_MASK (((int64_t)1 << OFFSET_BITS) - 1)
#define HEAP_ALIGNMENT 8

/* Keys are below this, so that adding a distance to one cannot overflow. */
#define KEY_LIMIT ((int64_t)1 << 62)

/* Whether [start, end) can be the keys of a ring. If not, an error is set. */
int check_span(int64_t start, int64_t end, int64_t capacity);

/* key % capacity. A ring's keys lie in two laps, so remembering the earlier lap spares nearly every division. */
typedef struct {
    uint64_t capacity, lap;
} Ring;

static inline uint64_t ring_slot(Ring *ring, uint64_t key) {
    uint64_t slot = key - ring->lap;
    slot -= slot >= ring->capacity ? ring->capacity : 0;
    if (slot >= ring->capacity) {
        key &= KEY_LIMIT - 1; /* the lap of a negative key would wrap around, and seem to be that of a small one */
        slot = key % ring->capacity;
        ring->lap = key - slot;
    }
    return slot;
}

#if defined(__GNUC__)
/* Into the second-level cache, which can wait for far more lines at once than the first. */
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)
#define ALWAYS_INLINE inline __attribute__((always_inline))
#else
#define ALWAYS_INLINE inline
#define PREFETCH(address) ((void)(address))
#endif

/* SplitMix64's output at `place` in the stream that starts from `state`, and the same as a number in (0, 1). */
static inline uint64_t random_bits(uint64_t state, uint64_t place) {
    uint64_t x = state + place * 0x9E3779B97F4A7C15ULL;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
    return x ^ (x >> 31);
}

static inline double random_unit(uint64_t state, uint64_t place) {
    return ((double)(int64_t)(random_bits(state, place) >> 12) + 0.5) * 0x1p-52;
}

/* Make a type whose instances only this extension's functions create, and add those functions to the module. */
int add_type(PyObject *module, PyObject **type, const char *name, int size, void *dealloc, PyMethodDef *methods,
             PyMethodDef *functions);

/* Call what a `row_copier` returned, without making Python's numbers if it is this extension's. -1 on an error. */
int copy_rows(PyObject *copy, Py_ssize_t to, Py_ssize_t from, Py_ssize_t rows);

/* Whether an object is a mass tree, and its `set` for one block of keys that are not negative. Each key's mass lies
 * `step` after the one before. Returns the highest. */
#define TREE_BLOCK 256
int is_tree(PyObject *object);
double set_masses(PyObject *tree, const int64_t *keys, Py_ssize_t n, const double *masses, int step, int sign);

/* Whether an object is a record mover. For one: whether a list of columns equals the records of those of `n` keys that
 * are not negative (-1 on an error); its `scatter` (0 on an error); and setting a key's last column, if it is a flag. */
int is_mover(PyObject *object);
int records_equal(PyObject *mover, const int64_t *keys, Py_ssize_t n, PyObject *columns);
int store_records(PyObject *mover, const int64_t *keys, Py_ssize_t n, PyObject *columns);
void set_last_flag(PyObject *mover, int64_t key);

/* Whether an object is a step chain. For one, in this order:
 * - whether it can hold a span, which it then has (0 on an error);
 * - whether any key of a part of its span is an open episode's last step;
 * - its `evict` from its span, which returns the steps lost, and sets `last_keys` unless that is NULL;
 * - inactive masses for new keys, if it has a tree of masses, as `set_masses` takes and returns them;
 * - its `link` for a stream's next step, which has a head if the last one ended an episode (0 on an error);
 * - its `settle` for the keys of its span from one on. */
int is_chain(PyObject *object);
int enter_span(PyObject *chain, int64_t start, int64_t end);
int has_open_end(PyObject *chain, int64_t from, int64_t to);
Py_ssize_t evict_keys(PyObject *chain, int64_t new_start, int *last_keys);
double give_masses(PyObject *chain, const int64_t *keys, Py_ssize_t n, const double *masses, int step);
int link_next(PyObject *chain, int64_t key, int terminated, int truncated, int64_t *last_key, int64_t *position);
Py_ssize_t settle_from(PyObject *chain, int64_t key);

int add_writers(PyObject *module);
int add_rows(PyObject *module);
int add_tally(PyObject *module);
int add_episodes(PyObject *module);
int add_flags(PyObject *module);
int add_random(PyObject *module);
int add_records(PyObject *module);
int add_runs(PyObject *module);
int add_tree(PyObject *module);
int add_chain(PyObject *module);
int add_objects(PyObject *module);
int add_heap(PyObject *module);
int add_append(PyObject *module);

#endif
