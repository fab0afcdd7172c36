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

int add_writers(PyObject *module);
int add_rows(PyObject *module);
int add_tally(PyObject *module);
int add_flags(PyObject *module);

#endif
