/* The arithmetic that ends a step of some environments. The twins document the arguments.
 * It is little, but NumPy's code for it has left the cache by the time that the environments have stepped. */
#include "kernels.h"

#include <math.h>
#include <string.h>

typedef struct {
    PyObject_HEAD
    Py_buffer rewards, totals, stored, keys;
    unsigned long long stride;
} Tally;

static PyObject *tally_type;

static void dealloc(Tally *t) {
    drop_array(&t->rewards);
    drop_array(&t->totals);
    drop_array(&t->stored);
    drop_array(&t->keys);
    free_instance((PyObject *)t);
}

static PyObject *call_tally(PyObject *self, PyObject *argument) {
    Tally *t = (Tally *)self;
    Py_ssize_t count = t->rewards.len / 8, row = row_number(argument);
    if (row == -1 && PyErr_Occurred()) return NULL;
    if (row < 0 || row > t->stored.len / 4 - count) return PyErr_Format(PyExc_IndexError, "no room at row %zd", row);
    Py_ssize_t overflowed = -1;
    for (Py_ssize_t i = count - 1; i >= 0; i--) {
        double reward = ((double *)t->rewards.buf)[i];
        if (isinf((float)reward) && !isinf(reward)) overflowed = i;
        ((double *)t->totals.buf)[i] += reward;
        ((float *)t->stored.buf)[row + i] = (float)reward;
        ((uint64_t *)t->keys.buf)[i] += t->stride;
    }
    return PyLong_FromSsize_t(overflowed);
}

static PyMethodDef tally_method = {"tally", call_tally, METH_O, NULL};

static PyObject *step_tally(PyObject *module, PyObject *args) {
    PyObject *rewards, *totals, *stored, *keys, *tally = NULL;
    unsigned long long stride;
    if (!PyArg_ParseTuple(args, "OOOOK", &rewards, &totals, &stored, &keys, &stride)) return NULL;
    Tally *t = (Tally *)PyType_GenericAlloc((PyTypeObject *)tally_type, 0);
    if (!t) return NULL;
    t->stride = stride;
    if (hold_array(rewards, &t->rewards, 0, 'f', 8) == 0 && hold_array(totals, &t->totals, 1, 'f', 8) == 0 &&
        hold_array(stored, &t->stored, 1, 'f', 4) == 0 && hold_array(keys, &t->keys, 1, 'i', 8) == 0) {
        if (t->totals.len == t->rewards.len && t->keys.len == t->rewards.len)
            tally = PyCFunction_NewEx(&tally_method, (PyObject *)t, NULL);
        else
            PyErr_SetString(PyExc_ValueError, "rewards, totals and keys must be equally long");
    }
    Py_DECREF(t);
    return tally;
}

static PyObject *all_finite(PyObject *module, PyObject *array) {
    Py_buffer view;
    if (hold_array(array, &view, 0, 0, 0) < 0) return NULL;
    int known = element_kind(&view) == 'f' && (view.itemsize == 4 || view.itemsize == 8), finite = 1;
    for (Py_ssize_t at = 0; known && at < view.len; at += view.itemsize) {
        float narrow = 0;
        double wide = 0;
        if (view.itemsize == 4) memcpy(&narrow, (char *)view.buf + at, 4); /* the array may be misaligned */
        else memcpy(&wide, (char *)view.buf + at, 8);
        finite &= isfinite(narrow) && isfinite(wide);
    }
    drop_array(&view);
    return known ? PyBool_FromLong(finite) : PyErr_Format(PyExc_ValueError, "all_finite needs float32 or float64");
}

static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {0, NULL}};
static PyType_Spec spec = {"rlbuffers.native.Tally", sizeof(Tally), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
static PyMethodDef functions[] = {
    {"step_tally", step_tally, METH_VARARGS, NULL},
    {"all_finite", all_finite, METH_O, NULL},
    {NULL},
};

int add_tally(PyObject *module) {
    return (tally_type = PyType_FromSpec(&spec)) ? PyModule_AddFunctions(module, functions) : -1;
}
