/* Columns to and from a ring of records, whose fields lie side by side. twins/records.py documents the arguments. */
#include "kernels.h"

#define LINE 64
#define BLOCK 8            /* records that are copied together, one field at a time */
#define AHEAD 4            /* blocks on their way from memory meanwhile */
#define QUEUE 8            /* room for those, as a power of two */
#define TILE 64            /* rows of time in a tile */
#define PREFETCHED 512     /* bytes of each; the hardware follows a longer one by itself */
#define WORTH_THE_GIL 16384 /* bytes; for less, taking the GIL back can cost more than the copy */

typedef struct {
    Py_ssize_t offset, size;
} Span;

typedef struct {
    PyObject_HEAD
    Py_buffer records, blank, width;
    Py_ssize_t stride, count, bytes; /* the spans have `bytes` in all */
    Span *spans;
} Mover;

static PyObject *mover_type;

static void dealloc(Mover *m) {
    drop_array(&m->records);
    drop_array(&m->blank);
    drop_array(&m->width);
    PyMem_Free(m->spans);
    free_instance((PyObject *)m);
}

/* One field of a block of records. For the sizes of most fields, a few overlapping moves cost less than a call. */
static ALWAYS_INLINE void copy_field(char *const *records, Py_ssize_t count, Span span, char *cells, int gather) {
    const Py_ssize_t size = span.size;
#define EACH(...) \
    for (Py_ssize_t i = 0; i < count; i++) { \
        if (!gather && !records[i]) continue; \
        char *field = records[i] + span.offset, *cell = cells + i * size; \
        char *to = gather ? cell : field, *from = gather ? field : cell; \
        __VA_ARGS__; \
    }
#define MOVE(at, n) memmove(to + (at), from + (at), n)
#define ENDS(n) (MOVE(0, n), MOVE(size - n, n))
    if (size == 1) EACH(MOVE(0, 1))
    else if (size == 4) EACH(MOVE(0, 4))
    else if (size == 8) EACH(MOVE(0, 8))
    else if (size > 256 || size < 8) EACH(MOVE(0, size))
    else if (size <= 16) EACH(ENDS(8))
    else if (size <= 32) EACH(ENDS(16))
    else if (size <= 64) EACH((ENDS(16), MOVE(16, 16), MOVE(size - 32, 16)))
    else if (size <= 80) EACH((MOVE(0, 16), MOVE(16, 16), MOVE(32, 16), MOVE(48, 16), MOVE(size - 16, 16)))
    else
        EACH({
            Py_ssize_t at = 0;
            for (; at + 64 <= size; at += 64) MOVE(at, 16), MOVE(at + 16, 16), MOVE(at + 32, 16), MOVE(at + 48, 16);
            if (size - at > 32) MOVE(at, 16), MOVE(at + 16, 16);
            if (size - at > 16) MOVE(size - 32, 16);
            MOVE(size - 16, 16);
        })
}

typedef struct {
    char *base;
    Py_ssize_t stride;
    Ring ring;
    uint64_t tiled;                    /* the slots that lie in whole tiles */
    uint64_t width, reciprocal, shift; /* slot * reciprocal >> shift is slot / width, for a slot below 2 ** 31 */
} Places;

static Places places_of(const Mover *m) {
    const int64_t capacity = m->records.shape[0], width = *(const volatile int64_t *)m->width.buf;
    if (width <= 1 || width > capacity || capacity > INT32_MAX)
        return (Places){m->records.buf, m->stride, {capacity, 0}};
    uint64_t shift = 31;
    while (1LL << (shift - 31) < width) shift++;
    uint64_t tiled = capacity - capacity % (width * TILE);
    return (Places){m->records.buf, m->stride, {capacity, 0}, tiled, width, (1ULL << shift) / width + 1, shift};
}

static inline uint64_t place_of(Places *places, int64_t key) {
    uint64_t slot = ring_slot(&places->ring, key);
    if (slot >= places->tiled) return slot;
    uint64_t time = slot * places->reciprocal >> places->shift, column = slot - time * places->width;
    return (time - time % TILE) * places->width + column * TILE + time % TILE;
}

/* The bytes of a record that are worth asking of memory ahead of their use. */
static Span wanted(const Span *spans, Py_ssize_t count) {
    Py_ssize_t first = PY_SSIZE_T_MAX, last = 0;
    for (Py_ssize_t f = 0; f < count; f++) {
        if (spans[f].offset < first) first = spans[f].offset;
        if (spans[f].offset + spans[f].size > last) last = spans[f].offset + spans[f].size;
    }
    return count ? (Span){first, last - first > PREFETCHED ? PREFETCHED : last - first} : (Span){0, 0};
}

/* The record of a key that is not negative, with `soon` on its way from memory. */
static ALWAYS_INLINE char *locate(Places *places, int64_t key, Span soon) {
    char *record = places->base + place_of(places, key) * places->stride;
    const char *first = record + soon.offset;
    if (soon.size <= 2 * LINE) PREFETCH(first), PREFETCH(first + soon.size / 2);
    else
        for (Py_ssize_t at = 0; at < soon.size; at += LINE) PREFETCH(first + at);
    PREFETCH(first + soon.size - (soon.size > 0));
    return record;
}

static inline Py_ssize_t block_size(Py_ssize_t left) { return left < BLOCK ? left : BLOCK; }

static void gather_fields(char *const *records, Py_ssize_t count, const Span *spans, const Py_buffer *columns,
                          Py_ssize_t fields, Py_ssize_t row) {
    for (Py_ssize_t f = 0; f < fields; f++) {
        char *cells = (char *)columns[f].buf + row * spans[f].size;
        if (count == BLOCK) copy_field(records, BLOCK, spans[f], cells, 1); /* unrolled */
        else copy_field(records, count, spans[f], cells, 1);
    }
}

static ALWAYS_INLINE void move_rows(const Mover *m, const int64_t *keys, Py_ssize_t n, int64_t floor,
                                    const Py_buffer *columns, int gather) {
    Places places = places_of(m);
    const Span soon = wanted(m->spans, m->count);
    char *records[QUEUE][BLOCK], *otherwise = gather ? m->blank.buf : NULL;
    for (Py_ssize_t turn = -AHEAD; turn * BLOCK < n; turn++) {
        Py_ssize_t from = turn * BLOCK, next = from + AHEAD * BLOCK, count = block_size(n - from);
        for (Py_ssize_t i = 0; i < block_size(n - next); i++) {
            int64_t key = keys[next + i];
            records[(turn + AHEAD) % QUEUE][i] = key < floor ? otherwise : locate(&places, key, soon);
        }
        if (turn < 0) continue;
        if (gather) gather_fields(records[turn % QUEUE], count, m->spans, columns, m->count, from);
        for (Py_ssize_t f = 0; !gather && f < m->count; f++)
            copy_field(records[turn % QUEUE], count, m->spans[f], (char *)columns[f].buf + from * m->spans[f].size, 0);
    }
}

typedef struct {
    Py_ssize_t row, count;
    int repeats; /* its early fields are already in the output, as the last fields of the time before */
    char *own[BLOCK], *before[BLOCK];
} Block;

static void move_steps(const Mover *m, const int64_t *steps, const int64_t *origins, Py_ssize_t times, Py_ssize_t n,
                       Py_ssize_t split, const Py_buffer *columns) {
    Places places = places_of(m);
    const Py_ssize_t rest = m->count - split;
    const Span early = wanted(m->spans, split), late = wanted(m->spans + split, rest);
    const int mirrored = rest >= split && !memcmp(m->spans, m->spans + rest, split * sizeof(Span));
    char *const blank = m->blank.buf;
    Block blocks[QUEUE];
    for (Py_ssize_t time = 0, column = 0, located = 0, copied = 0; time < times || copied < located;) {
        if (time < times) {
            Block *block = &blocks[located++ % QUEUE];
            const Py_ssize_t count = block->count = block_size(n - column), row = block->row = time * n + column;
            const int64_t *above = time ? steps + row - n : origins + column;
            int64_t signs = 0;
            for (Py_ssize_t i = 0; i < count; i++) {
                int64_t key = steps[row + i];
                signs |= key | above[i];
                block->own[i] = key < 0 ? blank : locate(&places, key, late);
            }
            block->repeats = mirrored && time && signs >= 0;
            for (Py_ssize_t i = 0; !block->repeats && i < count; i++) {
                int64_t before = above[i] < 0 ? origins[column + i] : above[i];
                block->before[i] = (steps[row + i] | before) < 0 ? blank : locate(&places, before, early);
            }
            if ((column += count) == n) column = 0, time++;
            if (located <= AHEAD) continue;
        }
        const Block *block = &blocks[copied++ % QUEUE];
        if (!block->repeats) gather_fields(block->before, block->count, m->spans, columns, split, block->row);
        for (Py_ssize_t f = 0; block->repeats && f < split; f++) {
            const Py_ssize_t size = m->spans[f].size;
            const char *from = (char *)columns[rest + f].buf + (block->row - n) * size;
            memmove((char *)columns[f].buf + block->row * size, from, block->count * size);
        }
        gather_fields(block->own, block->count, m->spans + split, columns + split, rest, block->row);
    }
}

/* Whether a row of the columns differs from a key's record in any byte. */
static inline int differs(const Mover *m, Places *places, int64_t key, const Py_buffer *columns, Py_ssize_t row) {
    const char *record = locate(places, key, (Span){0, 0});
    for (Py_ssize_t f = 0; f < m->count; f++) {
        Span span = m->spans[f];
        if (span.size && memcmp(record + span.offset, (char *)columns[f].buf + row * span.size, span.size)) return 1;
    }
    return 0;
}

static void mark_rows(const Mover *m, char *marks, const int64_t *keys, Py_ssize_t n, int64_t floor,
                      const Py_buffer *columns) {
    Places places = places_of(m);
    for (Py_ssize_t i = 0; i < n; i++) {
        int64_t key = keys[i];
        if (key >= floor && !marks[i]) marks[i] = differs(m, &places, key, columns, i);
    }
}

/* The columns of one call, and the GIL while it has been let go. */
typedef struct {
    Py_buffer few[16], *views;
    Py_ssize_t count;
    PyThreadState *thread;
} Columns;

/* Hold a column of `n` rows for each span, unless `held` has failed. If this succeeds, the GIL may be gone. */
static int begin(const Mover *m, Held *held, Columns *columns, PyObject *list, Py_ssize_t n, int writable) {
    columns->views = columns->few, columns->count = 0, columns->thread = NULL;
    if (!held->failed && (held->failed = PyList_Size(list) != m->count))
        PyErr_SetString(PyExc_ValueError, "each span needs a column");
    if (!held->failed && m->count > 16 && !(columns->views = PyMem_Calloc(m->count, sizeof(Py_buffer))))
        held->failed = 1, PyErr_NoMemory();
    while (!held->failed && columns->count < m->count) {
        PyObject *column = Py_XNewRef(PyList_GetItem(list, columns->count));
        held->failed = !column || hold_array(column, &columns->views[columns->count], writable, 0, 0) < 0;
        Py_XDECREF(column);
        if (held->failed) break;
        Py_ssize_t size = m->spans[columns->count].size, length = columns->views[columns->count++].len;
        if ((held->failed = (double)n * size > 4e18 || length != n * size))
            PyErr_SetString(PyExc_ValueError, "a column does not have one row for each key");
    }
    if (!held->failed && (double)n * m->bytes >= WORTH_THE_GIL) columns->thread = PyEval_SaveThread();
    return !held->failed;
}

static PyObject *finish(Held *held, Columns *columns) {
    if (columns->thread) PyEval_RestoreThread(columns->thread);
    while (columns->count) PyBuffer_Release(&columns->views[--columns->count]);
    if (columns->views != columns->few) PyMem_Free(columns->views);
    drop_all(held);
    return held->failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *gather(Mover *m, PyObject *args) {
    PyObject *key_array, *list;
    if (!PyArg_ParseTuple(args, "OO!", &key_array, &PyList_Type, &list)) return NULL;
    HELD(held);
    Columns columns;
    const int64_t *keys = take(&held, key_array, 0, 'i', 8, ANY_COUNT);
    Py_ssize_t n = elements(&held, 0);
    if (begin(m, &held, &columns, list, n, 1)) move_rows(m, keys, n, 0, columns.views, 1);
    return finish(&held, &columns);
}

static PyObject *scatter(Mover *m, PyObject *args) {
    PyObject *key_array, *list;
    long long floor;
    if (!PyArg_ParseTuple(args, "OO!L", &key_array, &PyList_Type, &list, &floor)) return NULL;
    HELD(held);
    Columns columns;
    const int64_t *keys = take(&held, key_array, 0, 'i', 8, ANY_COUNT);
    Py_ssize_t n = elements(&held, 0);
    if (begin(m, &held, &columns, list, n, 0)) move_rows(m, keys, n, floor < 0 ? 0 : floor, columns.views, 0);
    return finish(&held, &columns);
}

static PyObject *gather_steps(Mover *m, PyObject *args) {
    PyObject *step_array, *origin_array, *list;
    Py_ssize_t split;
    if (!PyArg_ParseTuple(args, "OOO!n", &step_array, &origin_array, &PyList_Type, &list, &split)) return NULL;
    HELD(held);
    Columns columns;
    const int64_t *steps = take(&held, step_array, 0, 'i', 8, ANY_COUNT);
    const int64_t *origins = take(&held, origin_array, 0, 'i', 8, ANY_COUNT);
    Py_ssize_t rows = elements(&held, 0), n = elements(&held, 1), times = n ? rows / n : 0;
    if (!held.failed && (held.failed = times * n != rows || split < 0 || split > m->count))
        PyErr_SetString(PyExc_ValueError, "gather_steps needs steps [L, n], origins [n], and a split among the spans");
    if (begin(m, &held, &columns, list, rows, 1)) move_steps(m, steps, origins, times, n, split, columns.views);
    return finish(&held, &columns);
}

static PyObject *compare(Mover *m, PyObject *args) {
    PyObject *mark_array, *key_array, *list;
    long long floor;
    if (!PyArg_ParseTuple(args, "OOO!L", &mark_array, &key_array, &PyList_Type, &list, &floor)) return NULL;
    HELD(held);
    Columns columns;
    char *marks = take(&held, mark_array, 1, 'b', 1, ANY_COUNT);
    Py_ssize_t n = elements(&held, 0);
    const int64_t *keys = take(&held, key_array, 0, 'i', 8, n);
    if (begin(m, &held, &columns, list, n, 0)) mark_rows(m, marks, keys, n, floor < 0 ? 0 : floor, columns.views);
    return finish(&held, &columns);
}

int is_mover(PyObject *object) { return Py_IS_TYPE(object, (PyTypeObject *)mover_type); }

int records_equal(PyObject *mover, const int64_t *keys, Py_ssize_t n, PyObject *list) {
    const Mover *m = (Mover *)mover;
    HELD(held);
    Columns columns;
    int equal = begin(m, &held, &columns, list, n, 0);
    Places places = places_of(m);
    for (Py_ssize_t i = 0; equal && i < n; i++) equal = keys[i] < 0 || !differs(m, &places, keys[i], columns.views, i);
    Py_XDECREF(finish(&held, &columns));
    return held.failed ? -1 : equal;
}

int store_records(PyObject *mover, const int64_t *keys, Py_ssize_t n, PyObject *list) {
    const Mover *m = (Mover *)mover;
    HELD(held);
    Columns columns;
    if (begin(m, &held, &columns, list, n, 0)) move_rows(m, keys, n, 0, columns.views, 0);
    Py_XDECREF(finish(&held, &columns));
    return !held.failed;
}

void set_last_flag(PyObject *mover, int64_t key) {
    const Mover *m = (Mover *)mover;
    Places places = places_of(m);
    if (m->count && m->spans[m->count - 1].size) locate(&places, key, (Span){0, 0})[m->spans[m->count - 1].offset] = 1;
}

static int read_spans(Mover *m, const int64_t *numbers, Py_ssize_t count) {
    if (m->records.ndim != 2 || !m->records.shape[0] || m->blank.len != m->records.shape[1] || count % 2 ||
        m->width.len != 8) {
        PyErr_SetString(PyExc_ValueError, "a mover needs records [N, size], blank [size], spans [F, 2] and width [1]");
        return -1;
    }
    m->stride = m->blank.len;
    if (!(m->spans = PyMem_Calloc(count / 2 + 1, sizeof(Span)))) return PyErr_NoMemory(), -1;
    for (; m->count < count / 2; m->count++) {
        int64_t offset = numbers[2 * m->count], size = numbers[2 * m->count + 1];
        if (offset < 0 || size < 0 || offset > m->stride || size > m->stride - offset) {
            PyErr_SetString(PyExc_ValueError, "a span lies outside the record");
            return -1;
        }
        m->spans[m->count] = (Span){offset, size};
        m->bytes += size;
    }
    return 0;
}

static PyObject *record_mover(PyObject *module, PyObject *args) {
    PyObject *records, *blank, *spans, *width;
    if (!PyArg_ParseTuple(args, "OOOO", &records, &blank, &spans, &width)) return NULL;
    Mover *m = (Mover *)PyType_GenericAlloc((PyTypeObject *)mover_type, 0);
    if (!m) return NULL;
    HELD(held);
    const int64_t *numbers = take(&held, spans, 0, 'i', 8, ANY_COUNT);
    if (held.failed || hold_array(records, &m->records, 1, 'u', 1) < 0 || hold_array(blank, &m->blank, 0, 'u', 1) < 0 ||
        hold_array(width, &m->width, 0, 'i', 8) < 0 || read_spans(m, numbers, elements(&held, 0)) < 0)
        Py_CLEAR(m);
    drop_all(&held);
    return (PyObject *)m;
}

static PyObject *mark_unequal(PyObject *module, PyObject *args) {
    PyObject *mark_array, *a_array, *b_array;
    if (!PyArg_ParseTuple(args, "OOO", &mark_array, &a_array, &b_array)) return NULL;
    HELD(held);
    char *marks = take(&held, mark_array, 1, 'b', 1, ANY_COUNT);
    const char *a = take(&held, a_array, 0, 0, 0, ANY_COUNT), *b = take(&held, b_array, 0, 0, 0, ANY_COUNT);
    Py_ssize_t n = elements(&held, 0), size = n ? held.views[1].len / n : 0;
    if (!held.failed && (held.failed = held.views[1].len != n * size || held.views[2].len != n * size))
        PyErr_SetString(PyExc_ValueError, "mark_unequal needs two arrays of one size, with a row for each mark");
    PyThreadState *released = !held.failed && size >= 1 << 18 ? PyEval_SaveThread() : NULL;
    for (Py_ssize_t i = 0; !held.failed && size && i < n; i++)
        marks[i] |= memcmp(a + i * size, b + i * size, size) != 0;
    if (released) PyEval_RestoreThread(released);
    drop_all(&held);
    return held.failed ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"gather", (PyCFunction)gather, METH_VARARGS, NULL},
    {"gather_steps", (PyCFunction)gather_steps, METH_VARARGS, NULL},
    {"compare", (PyCFunction)compare, METH_VARARGS, NULL},
    {"scatter", (PyCFunction)scatter, METH_VARARGS, NULL},
    {NULL},
};
static PyMethodDef functions[] = {
    {"record_mover", record_mover, METH_VARARGS, NULL},
    {"mark_unequal", mark_unequal, METH_VARARGS, NULL},
    {NULL},
};

int add_records(PyObject *module) {
    return add_type(module, &mover_type, "rlbuffers.native.Mover", sizeof(Mover), dealloc, methods, functions);
}
