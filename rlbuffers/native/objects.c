/* Noticing that Python objects have other members than they had. */
#include "kernels.h"

typedef struct {
    uintptr_t *words;
    size_t count, room;
} Words;

static int add_word(Words *found, uintptr_t word) {
    if (found->count == found->room) {
        size_t room = found->room ? 2 * found->room : 1024;
        uintptr_t *words = PyMem_Realloc(found->words, room * sizeof *words);
        if (!words) return -1;
        found->words = words;
        found->room = room;
    }
    found->words[found->count++] = word;
    return 0;
}

static int add_address(PyObject *member, void *found) {
    return add_word(found, (uintptr_t)member);
}

static int add_members(Words *found, PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    if (PyType_IS_GC(type) && !PyType_Check(object)) {
        traverseproc traverse = (traverseproc)PyType_GetSlot(type, Py_tp_traverse);
        if (traverse && traverse(object, add_address, found)) return -1;
    }
    PyObject *key;
    for (Py_ssize_t place = 0; PyDict_Check(object) && PyDict_Next(object, &place, &key, NULL);)
        if (add_address(key, found) < 0) return -1;
    return add_word(found, 0);
}

static PyObject *member_addresses(PyObject *module, PyObject *objects) {
    if (!PyList_Check(objects)) return PyErr_Format(PyExc_TypeError, "member_addresses needs a list");
    Words found = {NULL, 0, 0};
    int failed = 0;
    for (Py_ssize_t i = 0; !failed && i < PyList_Size(objects); i++)
        failed = add_members(&found, PyList_GetItem(objects, i)) < 0;
    Py_ssize_t size = (Py_ssize_t)(found.count * sizeof *found.words);
    PyObject *addresses = failed ? PyErr_NoMemory() : PyBytes_FromStringAndSize((char *)found.words, size);
    PyMem_Free(found.words);
    return addresses;
}

static PyMethodDef functions[] = {{"member_addresses", member_addresses, METH_O, NULL}, {NULL}};

int add_objects(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}
