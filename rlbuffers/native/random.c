/* The counter-based generator. twins/random.py documents the arguments. */
#include "kernels.h"

static PyObject *uniform(PyObject *module, PyObject *args) {
    PyObject *out_array, *key_array;
    unsigned long long call;
    if (!PyArg_ParseTuple(args, "OOK", &out_array, &key_array, &call)) return NULL;
    HELD(held);
    double *out = take(&held, out_array, 1, 'f', 8, ANY_COUNT);
    const uint64_t *keys = take(&held, key_array, 0, 'i', 8, ANY_COUNT);
    const Py_buffer *view = held.views;
    if (!held.failed && (view[0].ndim != 2 || view[1].ndim != 1 || view[0].shape[0] != view[1].shape[0])) {
        PyErr_SetString(PyExc_ValueError, "uniform needs out [n, k] and keys [n]");
        held.failed = 1;
    }
    for (Py_ssize_t i = 0; !held.failed && i < view->shape[0]; i++)
        for (Py_ssize_t j = 0; j < view->shape[1]; j++) *out++ = random_unit(keys[i], ((uint64_t)call << 32) + j);
    drop_all(&held);
    return held.failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *random_stream(PyObject *module, PyObject *args) {
    unsigned long long seed, number;
    if (!PyArg_ParseTuple(args, "KK", &seed, &number)) return NULL;
    return PyLong_FromLongLong((int64_t)(random_bits(seed, number) >> 1));
}

static int draw_distinct(int64_t *out, Py_ssize_t n, uint64_t stream, int64_t low, int64_t count) {
    size_t size = 16;
    while (size < 4 * (size_t)n) size *= 2;
    int64_t *seen = PyMem_Calloc(size, sizeof *seen); /* open addressing; an entry is the number plus 1 */
    if (!seen) return PyErr_NoMemory(), -1;
    for (uint64_t place = 0, found = 0; found < (uint64_t)n; place++) {
        int64_t number = (int64_t)(random_unit(stream, place) * (double)count);
        size_t at = (size_t)number & (size - 1);
        while (seen[at] && seen[at] != number + 1) at = (at + 1) & (size - 1);
        if (!seen[at]) out[found++] = low + number;
        seen[at] = number + 1;
    }
    PyMem_Free(seen);
    return 0;
}

static PyObject *integers(PyObject *module, PyObject *args) {
    PyObject *out_array;
    unsigned long long stream;
    long long low, count;
    int distinct;
    if (!PyArg_ParseTuple(args, "OKLLp", &out_array, &stream, &low, &count, &distinct)) return NULL;
    HELD(held);
    int64_t *out = take(&held, out_array, 1, 'i', 8, ANY_COUNT);
    Py_ssize_t n = elements(&held, 0);
    if (!held.failed && (low < 0 || low >= KEY_LIMIT || count < (distinct && n ? n : 1) || count > (1LL << 50))) {
        PyErr_SetString(PyExc_ValueError, "the range is too small for the draw, or too large");
        held.failed = 1;
    }
    if (!held.failed && distinct) held.failed = draw_distinct(out, n, stream, low, count) < 0;
    else if (!held.failed)
        for (Py_ssize_t i = 0; i < n; i++) out[i] = low + (int64_t)(random_unit(stream, i) * (double)count);
    drop_all(&held);
    return held.failed ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"uniform", uniform, METH_VARARGS, NULL},
    {"random_stream", random_stream, METH_VARARGS, NULL},
    {"integers", integers, METH_VARARGS, NULL},
    {NULL},
};

int add_random(PyObject *module) { return PyModule_AddFunctions(module, functions); }
