/* The real part of padded rows, to and from a ring of bytes. twins/records.py documents the arguments. */
#include "kernels.h"

typedef struct {
    char *heap, *rows;
    int64_t *cursors;
    const int64_t *counts;
    const char *pad; /* NULL to pack */
    Py_ssize_t heap_size, n, runs, width, pad_size;
} Job;

static void fill(char *to, Py_ssize_t size, const char *pad, Py_ssize_t pad_size) {
    if (!memcmp(pad, pad + 1, pad_size - 1)) memset(to, pad[0], size);
    else
        for (Py_ssize_t at = 0; at + pad_size <= size; at += pad_size) memcpy(to + at, pad, pad_size);
}

/* Returns whether every count fitted. */
static int move(const Job *job) {
    for (Py_ssize_t i = 0; i < job->n; i++) {
        int64_t cursor = job->cursors[i];
        if (cursor >= KEY_LIMIT) return 0;
        Py_ssize_t at = cursor < 0 ? 0 : cursor % job->heap_size;
        for (Py_ssize_t r = i * job->runs; r < (i + 1) * job->runs; r++) {
            int64_t count = cursor < 0 ? 0 : job->counts[r];
            if (count < 0 || count > job->width || count > job->heap_size) return 0;
            char *run = job->rows + r * job->width;
            Py_ssize_t head = count < job->heap_size - at ? count : job->heap_size - at;
            if (job->pad) {
                memmove(run, job->heap + at, head);
                memmove(run + head, job->heap, count - head);
                fill(run + count, job->width - count, job->pad, job->pad_size);
            } else {
                memmove(job->heap + at, run, head);
                memmove(job->heap, run + head, count - head);
            }
            at += at + count >= job->heap_size ? count - job->heap_size : count;
            cursor += count;
        }
        job->cursors[i] = cursor;
    }
    return 1;
}

static PyObject *move_runs(PyObject *module, PyObject *args) {
    PyObject *heap, *cursors, *rows, *counts;
    Job job = {0};
    if (!PyArg_ParseTuple(args, "OOOO|y#", &heap, &cursors, &rows, &counts, &job.pad, &job.pad_size)) return NULL;
    HELD(held);
    job.heap = take(&held, heap, !job.pad, 'u', 1, ANY_COUNT);
    job.cursors = take(&held, cursors, 1, 'i', 8, ANY_COUNT);
    job.rows = take(&held, rows, !!job.pad, 0, 0, ANY_COUNT);
    job.counts = take(&held, counts, 0, 'i', 8, ANY_COUNT);
    job.heap_size = elements(&held, 0);
    job.n = elements(&held, 1);
    Py_ssize_t total = elements(&held, 3);
    job.runs = job.n ? total / job.n : 0;
    job.width = total ? held.views[2].len / total : 0;
    if (!held.failed) {
        int fits = job.heap_size && job.runs * job.n == total && job.width * total == held.views[2].len;
        if (fits && (!job.pad || job.pad_size)) {
            Py_BEGIN_ALLOW_THREADS
            fits = move(&job);
            Py_END_ALLOW_THREADS
        } else fits = 0;
        if ((held.failed = !fits)) PyErr_SetString(PyExc_ValueError, "the runs do not fit their rows or their heap");
    }
    drop_all(&held);
    return held.failed ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {{"move_runs", move_runs, METH_VARARGS, NULL}, {NULL}};

int add_runs(PyObject *module) { return PyModule_AddFunctions(module, functions); }
