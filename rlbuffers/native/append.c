/* One step of streams whose episodes all go on. twins/append.py documents the arguments. */
#include "kernels.h"

enum { LAST_KEY = 2, POSITION, NEXT_INDEX, ENTRY_SIZE = 6 };

typedef struct {
    PyObject_HEAD
    PyObject *chain, *observations, *steps;
    Py_buffer entries;
} Appender;

static PyObject *appender_type;

static void dealloc(Appender *a) {
    Py_XDECREF(a->chain);
    Py_XDECREF(a->observations);
    Py_XDECREF(a->steps);
    drop_array(&a->entries);
    free_instance((PyObject *)a);
}

/* A stream's entry, or NULL with an error set. */
static int64_t *entry_at(const Appender *a, int64_t row) {
    if (row >= 0 && row < a->entries.len / (ENTRY_SIZE * 8)) return (int64_t *)a->entries.buf + row * ENTRY_SIZE;
    PyErr_SetString(PyExc_ValueError, "a stream's row lies outside the entries");
    return NULL;
}

static PyObject *continues(Appender *a, PyObject *args) {
    PyObject *key_array, *row_array, *start_array, *observations;
    long long start, end, index;
    if (!PyArg_ParseTuple(args, "LLOOLOO!", &start, &end, &key_array, &row_array, &index, &start_array, &PyList_Type,
                          &observations))
        return NULL;
    HELD(held);
    int64_t *keys = take(&held, key_array, 1, 'i', 8, ANY_COUNT);
    Py_ssize_t n = elements(&held, 0);
    const int64_t *rows = take(&held, row_array, 0, 'i', 8, n);
    const char *starts = take(&held, start_array, 0, 'b', 1, n);
    int result = held.failed || !check_span(0, end, KEY_LIMIT) ? -1 : 1;
    for (Py_ssize_t i = 0; result > 0 && i < n; i++) {
        const int64_t *entry = entry_at(a, rows[i]);
        if (!entry) result = -1;
        else {
            keys[i] = entry[LAST_KEY];
            result = !starts[i] && keys[i] > 0 && keys[i] >= start && keys[i] < end &&
                     (index < 0 || entry[NEXT_INDEX] == index);
        }
    }
    if (result > 0) result = records_equal(a->observations, keys, n, observations);
    for (Py_ssize_t i = 0; result > 0 && i < n; i++) keys[i] = end + i;
    drop_all(&held);
    return result < 0 ? NULL : PyBool_FromLong(result);
}

static PyObject *store(Appender *a, PyObject *args) {
    PyObject *key_array, *row_array, *next_observations, *steps;
    long long start, end, index;
    if (!PyArg_ParseTuple(args, "LLOOLO!O!", &start, &end, &key_array, &row_array, &index, &PyList_Type,
                          &next_observations, &PyList_Type, &steps))
        return NULL;
    Py_ssize_t columns = PyList_Size(steps);
    if (columns < 3 || index == INT64_MAX) return PyErr_Format(PyExc_ValueError, "store needs flags and an index");
    HELD(held);
    const int64_t *keys = take(&held, key_array, 0, 'i', 8, ANY_COUNT);
    Py_ssize_t n = elements(&held, 0);
    const int64_t *rows = take(&held, row_array, 0, 'i', 8, n);
    const char *terminated = take(&held, PyList_GetItem(steps, columns - 3), 0, 'b', 1, n);
    const char *truncated = take(&held, PyList_GetItem(steps, columns - 2), 0, 'b', 1, n);
    char *first = take(&held, PyList_GetItem(steps, columns - 1), 1, 'b', 1, n);
    if (!held.failed) memset(first, 0, n);
    int stored = !held.failed && store_records(a->observations, keys, n, next_observations) &&
                 store_records(a->steps, keys, n, steps);
    for (Py_ssize_t i = 0; stored && i < n; i++) {
        int64_t *entry = entry_at(a, rows[i]);
        int64_t last_key = entry ? entry[LAST_KEY] : 0, position = entry ? entry[POSITION] : 0;
        stored = entry &&
                 continue_episode(a->chain, start, end, keys[i], terminated[i], truncated[i], &last_key, &position);
        if (!stored) break;
        /* The last key goes last, since a repair after a crash trusts an entry whose last key is valid. */
        volatile int64_t *cursor = entry;
        cursor[NEXT_INDEX] = index + 1, cursor[POSITION] = position, cursor[LAST_KEY] = last_key;
    }
    Py_ssize_t held_steps = stored ? settle_keys(a->chain, keys, n) : 0;
    drop_all(&held);
    return stored ? PyLong_FromSsize_t(held_steps) : NULL;
}

static PyObject *step_appender(PyObject *module, PyObject *args) {
    PyObject *chain, *observations, *steps, *entries;
    if (!PyArg_ParseTuple(args, "OOOO", &chain, &observations, &steps, &entries)) return NULL;
    if (!is_chain(chain) || !is_mover(observations) || !is_mover(steps))
        return PyErr_Format(PyExc_ValueError, "step_appender needs a chain and two movers");
    Appender *a = (Appender *)PyType_GenericAlloc((PyTypeObject *)appender_type, 0);
    if (!a) return NULL;
    a->chain = Py_NewRef(chain), a->observations = Py_NewRef(observations), a->steps = Py_NewRef(steps);
    if (hold_array(entries, &a->entries, 1, 'i', 8) < 0) Py_CLEAR(a);
    return (PyObject *)a;
}

static PyMethodDef methods[] = {
    {"continues", (PyCFunction)continues, METH_VARARGS, NULL},
    {"store", (PyCFunction)store, METH_VARARGS, NULL},
    {NULL},
};
static PyMethodDef functions[] = {{"step_appender", step_appender, METH_VARARGS, NULL}, {NULL}};

int add_append(PyObject *module) {
    return add_type(module, &appender_type, "rlbuffers.native.StepAppender", sizeof(Appender), dealloc, methods,
                    functions);
}
