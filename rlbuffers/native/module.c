/* The extension module, and the helpers that its kernels share. */
#include "kernels.h"

char element_kind(const Py_buffer *view) {
    const char *format = view->format ? view->format : "B";
    if (format[0] == '@' || format[0] == '=' || format[0] == (PY_LITTLE_ENDIAN ? '<' : '>')) format++;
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

void *take(Held *held, PyObject *array, int writable, char kind, Py_ssize_t itemsize, Py_ssize_t count) {
    Py_buffer *view = &held->views[held->count];
    if (held->failed || (held->failed = hold_array(array, view, writable, kind, itemsize) < 0)) return NULL;
    held->count++;
    if ((held->failed = count != ANY_COUNT && view->len / view->itemsize != count))
        return PyErr_Format(PyExc_ValueError, "a kernel was given an array that does not have %zd elements", count);
    return view->buf;
}

void drop_all(Held *held) {
    while (held->count) PyBuffer_Release(&held->views[--held->count]);
}

int check_span(int64_t start, int64_t end, int64_t capacity) {
    if (0 <= start && start <= end && end < KEY_LIMIT && end - start <= capacity) return 1;
    PyErr_SetString(PyExc_ValueError, "a kernel was given a span of keys that its ring cannot hold");
    return 0;
}

int add_type(PyObject *module, PyObject **type, const char *name, int size, void *dealloc, PyMethodDef *methods,
             PyMethodDef *functions) {
    PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0, NULL}};
    PyType_Spec spec = {name, size, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    return (*type = PyType_FromSpec(&spec)) ? PyModule_AddFunctions(module, functions) : -1;
}

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", "See the twins.", -1, NULL};

PyMODINIT_FUNC PyInit__kernels(void) {
    int (*parts[])(PyObject *) = {add_writers, add_rows, add_tally, add_episodes, add_flags, add_random,
                                  add_records, add_runs, add_tree, add_chain, add_append, add_objects, add_heap};
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof parts / sizeof *parts; i++)
        if (parts[i](module) < 0) Py_CLEAR(module);
    return module;
}
