/* Columns to and from a ring of records, whose fields lie side by side. twins/records.py documents the arguments. */
#include "kernels.h"

#define LINE 64
#define LOOKAHEAD 12       /* records asked of memory before their turn */
#define PREFETCHED 512     /* bytes of each; the hardware follows a longer one by itself */
#define WORTH_THE_GIL 16384 /* bytes; for less, taking the GIL back can cost more than the copy */

typedef struct {
    Py_ssize_t offset, size;
} Span;

typedef struct {
    PyObject_HEAD
    Py_buffer records, blank;
    Py_ssize_t stride, count, first, last, bytes; /* the spans lie in [first, last), and have `bytes` in all */
    Span *spans;
} Mover;

static PyObject *mover_type;

static void dealloc(Mover *m) {
    drop_array(&m->records);
    drop_array(&m->blank);
    PyMem_Free(m->spans);
    free_instance((PyObject *)m);
}

/* For the sizes of most fields, a few overlapping moves cost less than a call to memcpy. */
static inline void copy(char *to, const char *from, Py_ssize_t size) {
#define ENDS(n) (memmove(to, from, n), memmove(to + size - n, from + size - n, n))
    if (size > 256) memmove(to, from, size);
    else if (size >= 16) {
        for (Py_ssize_t at = 16; at < size - 16; at += 16) memmove(to + at, from + at, 16);
        ENDS(16);
    } else if (size >= 8) ENDS(8);
    else if (size >= 4) ENDS(4);
    else if (size >= 2) ENDS(2);
    else if (size) *to = *from;
}

/* The record of a key; for one below `floor`, the blank record. */
static inline char *locate(const Mover *m, Ring *ring, int64_t key, int64_t floor) {
    if (key < floor) return m->blank.buf;
    char *record = (char *)m->records.buf + ring_slot(ring, key) * m->stride;
    Py_ssize_t stop = m->last - m->first > PREFETCHED ? m->first + PREFETCHED : m->last;
    for (Py_ssize_t at = m->first; at < stop; at += LINE) PREFETCH(record + at);
    if (stop) PREFETCH(record + stop - 1);
    return record;
}

static inline void move_rows(const Mover *m, const int64_t *keys, Py_ssize_t n, int64_t floor,
                             const Py_buffer *columns, int gather) {
    Ring ring = {m->records.shape[0], 0};
    char *coming[16];
    for (Py_ssize_t i = -LOOKAHEAD; i < n; i++) {
        if (i + LOOKAHEAD < n) coming[(i + LOOKAHEAD) & 15] = locate(m, &ring, keys[i + LOOKAHEAD], floor);
        if (i < 0 || (!gather && coming[i & 15] == m->blank.buf)) continue;
        char *record = coming[i & 15];
        for (Py_ssize_t f = 0; f < m->count; f++) {
            Span span = m->spans[f];
            char *cell = (char *)columns[f].buf + i * span.size;
            if (gather) copy(cell, record + span.offset, span.size);
            else copy(record + span.offset, cell, span.size);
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
    if (m->records.ndim != 2 || !m->records.shape[0] || m->blank.len != m->records.shape[1] || count % 2) {
        PyErr_SetString(PyExc_ValueError, "record_mover needs records [N, size], blank [size] and spans [F, 2]");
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
    PyObject *records, *blank, *spans;
    if (!PyArg_ParseTuple(args, "OOO", &records, &blank, &spans)) return NULL;
    Mover *m = (Mover *)PyType_GenericAlloc((PyTypeObject *)mover_type, 0);
    if (!m) return NULL;
    HELD(held);
    const int64_t *numbers = take(&held, spans, 0, 'i', 8, ANY_COUNT);
    if (held.failed || hold_array(records, &m->records, 1, 'u', 1) < 0 || hold_array(blank, &m->blank, 0, 'u', 1) < 0 ||
        read_spans(m, numbers, elements(&held, 0)) < 0)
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
