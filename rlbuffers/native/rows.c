/* Whole rows of many fields, moved in one call. The twins document the arguments. */
#include "kernels.h"

typedef struct {
    Py_buffer target, source;
    Py_ssize_t bytes;
} Pair;

typedef struct {
    PyObject_HEAD
    Py_ssize_t count, target_rows, source_rows;
    Pair *pairs;
} Copier;

static PyObject *copier_type;

static void dealloc(Copier *c) {
    for (Py_ssize_t i = 0; i < c->count; i++) {
        drop_array(&c->pairs[i].target);
        drop_array(&c->pairs[i].source);
    }
    PyMem_Free(c->pairs);
    free_instance((PyObject *)c);
}

static int hold_pair(Copier *c, Pair *pair, PyObject *target, PyObject *source) {
    if (hold_array(target, &pair->target, 1, 0, 0) < 0 || hold_array(source, &pair->source, 0, 0, 0) < 0) return -1;
    Py_ssize_t target_rows = pair->target.shape[0], source_rows = pair->source.shape[0];
    pair->bytes = row_bytes(&pair->target);
    if (target_rows && source_rows && pair->bytes != row_bytes(&pair->source)) {
        PyErr_SetString(PyExc_ValueError, "a target's rows and its source's differ in size");
        return -1;
    }
    if (target_rows < c->target_rows) c->target_rows = target_rows;
    if (source_rows < c->source_rows) c->source_rows = source_rows;
    return 0;
}

static Copier *new_copier(PyObject *targets, PyObject *sources) {
    Py_ssize_t count = PyList_Size(targets);
    if (count != PyList_Size(sources)) return (Copier *)PyErr_Format(PyExc_ValueError, "each target needs a source");
    Copier *c = (Copier *)PyType_GenericAlloc((PyTypeObject *)copier_type, 0);
    if (!c) return NULL;
    c->target_rows = c->source_rows = PY_SSIZE_T_MAX;
    int failed = !(c->pairs = PyMem_Calloc(count + 1, sizeof(Pair)));
    if (failed) PyErr_NoMemory();
    else c->count = count;
    for (Py_ssize_t i = 0; i < count && !failed; i++) {
        PyObject *target = PySequence_GetItem(targets, i), *source = target ? PySequence_GetItem(sources, i) : NULL;
        failed = !source || hold_pair(c, &c->pairs[i], target, source) < 0;
        Py_XDECREF(target);
        Py_XDECREF(source);
    }
    if (failed) Py_CLEAR(c);
    return c;
}

static int copy_between(const Copier *c, Py_ssize_t to, Py_ssize_t from, Py_ssize_t rows) {
    if (to < 0 || from < 0 || rows < 0 || rows > c->target_rows - to || rows > c->source_rows - from) {
        PyErr_Format(PyExc_IndexError, "cannot copy %zd rows from %zd to %zd", rows, from, to);
        return -1;
    }
    for (Pair *p = c->pairs; rows && p < c->pairs + c->count; p++)
        memmove((char *)p->target.buf + to * p->bytes, (char *)p->source.buf + from * p->bytes, rows * p->bytes);
    return 0;
}

int copy_rows(PyObject *copy, Py_ssize_t to, Py_ssize_t from, Py_ssize_t rows) {
    PyObject *owner = PyCFunction_Check(copy) ? PyCFunction_GetSelf(copy) : NULL;
    if (owner && (PyObject *)Py_TYPE(owner) == copier_type) return copy_between((Copier *)owner, to, from, rows);
    PyObject *result = PyObject_CallFunction(copy, "nnn", to, from, rows);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static PyObject *call_copy(PyObject *self, PyObject *const *args, Py_ssize_t given) {
    Py_ssize_t numbers[3];
    if (given != 3) return PyErr_Format(PyExc_TypeError, "copy takes a target row, a source row and a count");
    for (int i = 0; i < 3; i++)
        if ((numbers[i] = row_number(args[i])) == -1 && PyErr_Occurred()) return NULL;
    return copy_between((Copier *)self, numbers[0], numbers[1], numbers[2]) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef copy_method = {"copy", (PyCFunction)(void (*)(void))call_copy, METH_FASTCALL, NULL};

static PyObject *row_copier(PyObject *module, PyObject *args) {
    PyObject *targets, *sources;
    if (!PyArg_ParseTuple(args, "O!O!", &PyList_Type, &targets, &PyList_Type, &sources)) return NULL;
    PyObject *c = (PyObject *)new_copier(targets, sources);
    PyObject *copy = c ? PyCFunction_NewEx(&copy_method, c, NULL) : NULL;
    Py_XDECREF(c);
    return copy;
}

/* A constant size lets the compiler turn the copy into plain moves. */
#define GATHER(size) \
    for (Py_ssize_t i = 0; i < rows; i++) memmove(out + i * (size), in + index[i] * (size), (size))

static void gather_pair(const Pair *p, const int64_t *index, Py_ssize_t rows) {
    char *out = p->target.buf;
    const char *in = p->source.buf;
    Py_ssize_t bytes = p->bytes;
    switch (bytes) {
        case 1: GATHER(1); break;
        case 4: GATHER(4); break;
        case 8: GATHER(8); break;
        case 16: GATHER(16); break;
        default:
            if (bytes < 16 || bytes > 128) GATHER(bytes);
            else /* a few moves, the last of which may overlap, cost less than a call */
                for (Py_ssize_t i = 0; i < rows; i++, out += bytes) {
                    const char *row = in + index[i] * bytes;
                    for (Py_ssize_t at = 0; at < bytes - 16; at += 16) memmove(out + at, row + at, 16);
                    memmove(out + bytes - 16, row + bytes - 16, 16);
                }
    }
}

static PyObject *gather(PyObject *module, PyObject *args) {
    PyObject *targets, *sources, *index_array, *result = NULL;
    Py_buffer view;
    if (!PyArg_ParseTuple(args, "O!O!O", &PyList_Type, &targets, &PyList_Type, &sources, &index_array)) return NULL;
    if (hold_array(index_array, &view, 0, 'i', 8) < 0) return NULL;
    /* A private copy, so that nothing can change the index between its check and its use. */
    Py_ssize_t rows = view.len / 8;
    int64_t *index = PyMem_Malloc(view.len + 1);
    if (index) memcpy(index, view.buf, view.len);
    PyBuffer_Release(&view);
    if (!index) return PyErr_NoMemory();

    Copier *c = new_copier(targets, sources);
    if (!c) goto done;
    int outside = rows > c->target_rows;
    for (Py_ssize_t i = 0; i < rows; i++) outside |= (uint64_t)index[i] >= (uint64_t)c->source_rows;
    if (outside) {
        PyErr_SetString(PyExc_IndexError, "an index is outside the sources, or the targets are too short");
        goto done;
    }
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; i < c->count; i++) gather_pair(&c->pairs[i], index, rows);
    Py_END_ALLOW_THREADS
    result = Py_NewRef(Py_None);
done:
    Py_XDECREF((PyObject *)c);
    PyMem_Free(index);
    return result;
}

static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {0, NULL}};
static PyType_Spec spec = {"rlbuffers.native.Copier", sizeof(Copier), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
static PyMethodDef functions[] = {
    {"row_copier", row_copier, METH_VARARGS, NULL},
    {"gather", gather, METH_VARARGS, NULL},
    {NULL},
};

int add_rows(PyObject *module) {
    return (copier_type = PyType_FromSpec(&spec)) ? PyModule_AddFunctions(module, functions) : -1;
}
