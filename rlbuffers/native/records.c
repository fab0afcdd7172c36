/* Columns to and from a ring of records, whose fields lie side by side. twins/records.py documents the arguments. */
#include "kernels.h"

#define LINE 64
#define BLOCK 8            /* records that are copied together, one field at a time */
#define AHEAD 4            /* blocks on their way from memory meanwhile */
#define TILE 64            /* rows of time in a tile */
#define PREFETCHED 512     /* bytes of each; the hardware follows a longer one by itself */
#define WORTH_THE_GIL 16384 /* bytes; for less, taking the GIL back can cost more than the copy */

typedef struct {
    Py_ssize_t offset, size;
} Span;

typedef struct {
    PyObject_HEAD
    Py_buffer records, blank, width;
    Py_ssize_t stride, count, first, last, bytes; /* the spans lie in [first, last), and have `bytes` in all */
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
    Ring ring;
    uint64_t tiled;                    /* the slots that lie in whole tiles */
    uint64_t width, reciprocal, shift; /* slot * reciprocal >> shift is slot / width, for a slot below 2 ** 31 */
} Places;

static Places places_of(const Mover *m) {
    const int64_t capacity = m->records.shape[0], width = *(const volatile int64_t *)m->width.buf;
    if (width <= 1 || width > capacity || capacity > INT32_MAX) return (Places){{capacity, 0}};
    uint64_t shift = 31;
    while (1LL << (shift - 31) < width) shift++;
    return (Places){{capacity, 0}, capacity - capacity % (width * TILE), width, (1ULL << shift) / width + 1, shift};
}

static inline uint64_t place_of(Places *places, int64_t key) {
    uint64_t slot = ring_slot(&places->ring, key);
    if (slot >= places->tiled) return slot;
    uint64_t time = slot * places->reciprocal >> places->shift, column = slot - time * places->width;
    return (time - time % TILE) * places->width + column * TILE + time % TILE;
}

/* The records of some keys, asked of memory ahead of their use. A key below `floor` has `otherwise`. */
static ALWAYS_INLINE void locate(const Mover *m, Places *places, const int64_t *keys, Py_ssize_t count, int64_t floor,
                                 char *otherwise, char **records) {
    const Py_ssize_t first = m->first, stride = m->stride;
    const Py_ssize_t last = (m->last - first > PREFETCHED ? first + PREFETCHED : m->last) - 1;
    char *const base = m->records.buf;
    for (Py_ssize_t i = 0; i < count; i++) {
        int64_t key = keys[i];
        char *record = records[i] = key < floor ? otherwise : base + place_of(places, key) * stride;
        if (key < floor || last < 0) continue;
        for (Py_ssize_t at = first; at < last; at += LINE) PREFETCH(record + at);
        PREFETCH(record + last);
    }
}

static ALWAYS_INLINE void move_rows(const Mover *m, const int64_t *keys, Py_ssize_t n, int64_t floor,
                                    const Py_buffer *columns, int gather) {
    Places places = places_of(m);
    char *records[8][BLOCK], *otherwise = gather ? m->blank.buf : NULL;
    for (Py_ssize_t from = -AHEAD * BLOCK, turn = -AHEAD; from < n; from += BLOCK, turn++) {
        Py_ssize_t next = from + AHEAD * BLOCK, count = n - from < BLOCK ? n - from : BLOCK;
        if (next < n)
            locate(m, &places, keys + next, n - next < BLOCK ? n - next : BLOCK, floor, otherwise,
                   records[(turn + AHEAD) & 7]);
        for (Py_ssize_t f = 0; from >= 0 && f < m->count; f++) {
            char *cells = (char *)columns[f].buf + from * m->spans[f].size;
            if (gather && count == BLOCK) copy_field(records[turn & 7], BLOCK, m->spans[f], cells, 1); /* unrolled */
            else copy_field(records[turn & 7], count, m->spans[f], cells, gather);
        }
    }
}

static PyObject *move(Mover *m, PyObject *key_array, PyObject *list, int64_t floor, int gather) {
    if (PyList_Size(list) != m->count) return PyErr_Format(PyExc_ValueError, "each span needs a column");
    Py_buffer few[16], *columns = m->count <= 16 ? few : PyMem_Calloc(m->count, sizeof *few);
    if (!columns) return PyErr_NoMemory();
    HELD(held);
    const int64_t *keys = take(&held, key_array, 0, 'i', 8, ANY_COUNT);
    Py_ssize_t n = elements(&held, 0), taken = 0;
    while (!held.failed && taken < m->count) {
        PyObject *column = PySequence_GetItem(list, taken);
        held.failed = !column || hold_array(column, &columns[taken], gather, 0, 0) < 0;
        Py_XDECREF(column);
        if (held.failed) break;
        Py_ssize_t size = m->spans[taken].size, length = columns[taken++].len;
        if ((held.failed = (double)n * size > 4e18 || length != n * size))
            PyErr_SetString(PyExc_ValueError, "a column does not have one row for each key");
    }
    if (!held.failed) {
        PyThreadState *thread = (double)n * m->bytes >= WORTH_THE_GIL ? PyEval_SaveThread() : NULL;
        if (gather) move_rows(m, keys, n, 0, columns, 1);
        else move_rows(m, keys, n, floor < 0 ? 0 : floor, columns, 0);
        if (thread) PyEval_RestoreThread(thread);
    }
    while (taken) PyBuffer_Release(&columns[--taken]);
    if (columns != few) PyMem_Free(columns);
    drop_all(&held);
    return held.failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *gather(Mover *m, PyObject *args) {
    PyObject *keys, *columns;
    return PyArg_ParseTuple(args, "OO!", &keys, &PyList_Type, &columns) ? move(m, keys, columns, 0, 1) : NULL;
}

static PyObject *scatter(Mover *m, PyObject *args) {
    PyObject *keys, *columns;
    long long floor;
    if (!PyArg_ParseTuple(args, "OO!L", &keys, &PyList_Type, &columns, &floor)) return NULL;
    return move(m, keys, columns, floor, 0);
}

static int read_spans(Mover *m, const int64_t *numbers, Py_ssize_t count) {
    if (m->records.ndim != 2 || !m->records.shape[0] || m->blank.len != m->records.shape[1] || count % 2 ||
        m->width.len != 8) {
        PyErr_SetString(PyExc_ValueError, "record_mover needs records [N, size], blank [size], spans [F, 2], width [1]");
        return -1;
    }
    m->first = m->stride = m->blank.len;
    if (!(m->spans = PyMem_Calloc(count / 2 + 1, sizeof(Span)))) return PyErr_NoMemory(), -1;
    for (; m->count < count / 2; m->count++) {
        int64_t offset = numbers[2 * m->count], size = numbers[2 * m->count + 1];
        if (offset < 0 || size < 0 || offset > m->stride || size > m->stride - offset) {
            PyErr_SetString(PyExc_ValueError, "a span lies outside the record");
            return -1;
        }
        m->spans[m->count] = (Span){offset, size};
        m->bytes += size;
        if (offset < m->first) m->first = offset;
        if (offset + size > m->last) m->last = offset + size;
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
    for (Py_ssize_t i = 0; !held.failed && size && i < n; i++) marks[i] |= memcmp(a + i * size, b + i * size, size) != 0;
    drop_all(&held);
    return held.failed ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"gather", (PyCFunction)gather, METH_VARARGS, NULL},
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
