/* The episodes that end and start in one step of some columns. The twin documents the arguments. */
#include "kernels.h"

typedef struct {
    PyObject_HEAD
    Py_buffer terminated, truncated, first, totals, lengths, keys, resetting;
    PyObject *ends, *keep, *clear_previous, *clear_state;
    unsigned long long stride;
    Py_ssize_t column, width, steps;
} Finisher;

static PyObject *finisher_type;

static void dealloc(Finisher *v) {
    Py_buffer *views[] = {&v->terminated, &v->truncated, &v->first, &v->totals, &v->lengths, &v->keys, &v->resetting};
    for (size_t i = 0; i < sizeof views / sizeof *views; i++) drop_array(views[i]);
    Py_XDECREF(v->ends);
    Py_XDECREF(v->keep);
    Py_XDECREF(v->clear_previous);
    Py_XDECREF(v->clear_state);
    free_instance((PyObject *)v);
}

static int copy_row(PyObject *copier, Py_ssize_t to, Py_ssize_t from) {
    return copier == Py_None ? 0 : copy_rows(copier, to, from, 1);
}

/* Takes the reference to `item`, which is NULL if it could not be made. */
static int append_new(PyObject *list, PyObject *item) {
    int status = item ? PyList_Append(list, item) : -1;
    Py_XDECREF(item);
    return status;
}

static PyObject *finish_episodes(PyObject *self, PyObject *argument) {
    Finisher *v = (Finisher *)self;
    Py_ssize_t t = row_number(argument), count = v->totals.len / 8;
    if (t == -1 && PyErr_Occurred()) return NULL;
    if (t < 0 || t >= v->steps) return PyErr_Format(PyExc_IndexError, "there is no step %zd", t);
    Py_ssize_t row = t * v->width + v->column, next = row + v->width;
    const char *terminated = (char *)v->terminated.buf + row, *truncated = (char *)v->truncated.buf + row;
    char *first = (char *)v->first.buf + next, *resetting = v->resetting.obj ? v->resetting.buf : NULL;
    double *totals = v->totals.buf;
    uint64_t *lengths = v->lengths.buf, *keys = v->keys.buf;
    for (Py_ssize_t i = 0; resetting && i < count; i++)
        if (resetting[i] && (terminated[i] || truncated[i])) Py_RETURN_NONE;

    PyObject *ended = PyList_New(0);
    for (Py_ssize_t i = 0; ended && i < count; i++) {
        int over = terminated[i] || truncated[i], fresh = resetting ? resetting[i] != 0 : over, failed = 0;
        first[i] = (char)fresh;
        lengths[i]++;
        if (resetting) resetting[i] = (char)over;
        if (over) {
            Py_ssize_t slot = v->column * v->steps + PyList_Size(v->ends);
            long long length = (long long)lengths[i];
            failed = append_new(v->ends, Py_BuildValue("nnnLdO", t, v->column + i, slot, length, totals[i], Py_True)) ||
                     append_new(ended, PyLong_FromSsize_t(i)) || copy_row(v->keep, slot, next + i);
        }
        if (fresh && !failed) {
            totals[i] = 0;
            lengths[i] = 0;
            if (resetting) keys[i] -= v->stride;
            failed = copy_row(v->clear_previous, v->column + i, 0) || copy_row(v->clear_state, next + i, 0);
        }
        if (failed) Py_CLEAR(ended);
    }
    return ended;
}

static PyMethodDef finish_episodes_method = {"finish_episodes", finish_episodes, METH_O, NULL};

static int arrays_match(Finisher *v) {
    const Py_buffer *flags[] = {&v->terminated, &v->truncated, &v->first};
    Py_ssize_t count = v->totals.len / 8;
    if (v->first.ndim != 2) return 0;
    v->steps = v->first.shape[0] - 1;
    v->width = v->first.shape[1];
    for (int i = 0; i < 2; i++)
        if (flags[i]->ndim != 2 || flags[i]->shape[0] != v->steps || flags[i]->shape[1] != v->width) return 0;
    return v->lengths.len == v->totals.len && v->keys.len == v->totals.len && v->column >= 0 &&
           v->column <= v->width - count && (!v->resetting.obj || v->resetting.len == count);
}

static PyObject *episode_finisher(PyObject *module, PyObject *args) {
    PyObject *terminated, *truncated, *first, *totals, *lengths, *ends, *keep, *clear_previous, *clear_state;
    PyObject *resetting, *keys, *function = NULL;
    Py_ssize_t column;
    unsigned long long stride;
    if (!PyArg_ParseTuple(args, "(OOO)n(OOO!)(OOO)(OOK)", &terminated, &truncated, &first, &column, &totals, &lengths,
                          &PyList_Type, &ends, &keep, &clear_previous, &clear_state, &resetting, &keys, &stride))
        return NULL;
    Finisher *v = (Finisher *)PyType_GenericAlloc((PyTypeObject *)finisher_type, 0);
    if (!v) return NULL;
    v->column = column;
    v->stride = stride;
    v->ends = Py_NewRef(ends);
    v->keep = Py_NewRef(keep);
    v->clear_previous = Py_NewRef(clear_previous);
    v->clear_state = Py_NewRef(clear_state);
    if (hold_array(terminated, &v->terminated, 0, 'b', 1) == 0 &&
        hold_array(truncated, &v->truncated, 0, 'b', 1) == 0 && hold_array(first, &v->first, 1, 'b', 1) == 0 &&
        hold_array(totals, &v->totals, 1, 'f', 8) == 0 && hold_array(lengths, &v->lengths, 1, 'i', 8) == 0 &&
        hold_array(keys, &v->keys, 1, 'i', 8) == 0 &&
        (resetting == Py_None || hold_array(resetting, &v->resetting, 1, 'b', 1) == 0)) {
        if (arrays_match(v)) function = PyCFunction_NewEx(&finish_episodes_method, (PyObject *)v, NULL);
        else PyErr_SetString(PyExc_ValueError, "the flags and the columns' arrays do not match");
    }
    Py_DECREF(v);
    return function;
}

static PyMethodDef no_methods[] = {{NULL}};
static PyMethodDef functions[] = {{"episode_finisher", episode_finisher, METH_VARARGS, NULL}, {NULL}};

int add_episodes(PyObject *module) {
    return add_type(module, &finisher_type, "rlbuffers.native.Finisher", sizeof(Finisher), dealloc, no_methods,
                    functions);
}
