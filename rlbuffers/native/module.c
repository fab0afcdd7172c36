/* The extension module, its buffer helpers, and the counter-based generator. */
#include "kernels.h"

char element_kind(const Py_buffer *view) {
    const char *format = view->format ? view->format : "B";
    if (format[0] == '@' || format[0] == '=') format++;
    if (format[0] == 'Z') return 'c';
    if (format[0] == 0 || format[1] != 0) return 0;
    switch (format[0]) {
        case '?': return 'b';
        case 'b': case 'h': case 'i': case 'l': case 'q': return 'i';
        case 'B': case 'H': case 'I': case 'L': case 'Q': return 'u';
        case 'e': case 'f': case 'd': return 'f';
        default: return 0;
    }
}

int hold_array(PyObject *array, Py_buffer *view, int writable, char kind, Py_ssize_t itemsize) {
    int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (writable ? PyBUF_WRITABLE : 0);
    if (PyObject_GetBuffer(array, view, flags) < 0) {
        view->obj = NULL;
        return -1;
    }
    char found = element_kind(view);
    int misaligned = kind && (uintptr_t)view->buf % (uintptr_t)itemsize;
    if (view->ndim < 1 || !found || misaligned || (kind && (found != kind || view->itemsize != itemsize))) {
        PyBuffer_Release(view);
        PyErr_SetString(PyExc_ValueError, "a kernel was given an array of the wrong dtype, rank or alignment");
        return -1;
    }
    return 0;
}

void drop_array(Py_buffer *view) {
    if (view->obj) PyBuffer_Release(view);
}

Py_ssize_t row_bytes(const Py_buffer *view) {
    return view->shape[0] ? view->len / view->shape[0] : 0;
}

void free_instance(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

/* uniform(out [n, k], keys [n], call): SplitMix64's finaliser, as in twins.py. */
static PyObject *uniform(PyObject *module, PyObject *args) {
    PyObject *out_array, *key_array, *result = NULL;
    unsigned long long call;
    Py_buffer out = {0}, keys = {0};
    if (!PyArg_ParseTuple(args, "OOK", &out_array, &key_array, &call)) return NULL;
    if (hold_array(out_array, &out, 1, 'f', 8) < 0 || hold_array(key_array, &keys, 0, 'i', 8) < 0) goto done;
    if (out.ndim != 2 || keys.ndim != 1 || out.shape[0] != keys.shape[0]) {
        PyErr_SetString(PyExc_ValueError, "uniform needs out [n, k] and keys [n]");
        goto done;
    }
    double *next = out.buf;
    for (Py_ssize_t i = 0; i < out.shape[0]; i++) {
        for (Py_ssize_t j = 0; j < out.shape[1]; j++) {
            uint64_t x = ((uint64_t *)keys.buf)[i] + (((uint64_t)call << 32) + j) * 0x9E3779B97F4A7C15ULL;
            x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
            x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
            *next++ = ((double)((x ^ (x >> 31)) >> 12) + 0.5) * 0x1p-52;
        }
    }
    result = Py_NewRef(Py_None);
done:
    drop_array(&out);
    drop_array(&keys);
    return result;
}

static PyMethodDef functions[] = {{"uniform", uniform, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", "See twins.py.", -1, functions};

PyMODINIT_FUNC PyInit__kernels(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (add_writers(module) < 0 || add_rows(module) < 0 || add_tally(module) < 0 || add_flags(module) < 0))
        Py_CLEAR(module);
    return module;
}
