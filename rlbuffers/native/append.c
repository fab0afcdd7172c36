/* The commonest writes: arrays that need no conversion, and a step of streams that nothing has interrupted.
 * twins/append.py documents the arguments. */
#include "kernels.h"

enum { LAST_KEY = 2, POSITION, NEXT_INDEX, ENTRY_SIZE = 6 };
enum { START, END, DIRTY, INSERTED = 4, STEPS = 10, MAX_MASS, HEADER_SIZE };

typedef struct {
    PyObject_HEAD
    PyObject *chain, *observations, *steps;
    Py_buffer entries, header;
    long long capacity;
    double first_mass;
} Appender;

/* The arguments of one call. */
typedef struct {
    Py_ssize_t n, mass_count;
    int64_t *keys;
    const int64_t *rows;
    long long index;
    PyObject *observations, *next_observations, *steps;
    const char *terminated, *truncated, *starts;
    const double *masses;
} Step;

static PyObject *appender_type;

static void dealloc(Appender *a) {
    Py_XDECREF(a->chain);
    Py_XDECREF(a->observations);
    Py_XDECREF(a->steps);
    drop_array(&a->entries);
    drop_array(&a->header);
    free_instance((PyObject *)a);
}

/* A stream's entry, or NULL with an error set. */
static int64_t *entry_at(const Appender *a, int64_t row) {
    if (row >= 0 && row < a->entries.len / (ENTRY_SIZE * 8)) return (int64_t *)a->entries.buf + row * ENTRY_SIZE;
    PyErr_SetString(PyExc_ValueError, "a stream's row lies outside the entries");
    return NULL;
}

/* How many of the streams start an episode, or -1 on an error. Their last keys go in the step's `keys`. */
static Py_ssize_t count_heads(const Appender *a, const Step *s) {
    Py_ssize_t heads = 0;
    for (Py_ssize_t i = 0; i < s->n; i++) {
        const int64_t *entry = entry_at(a, s->rows[i]);
        if (!entry) return -1;
        heads += (s->keys[i] = entry[LAST_KEY]) < 0;
    }
    return heads;
}

/* Whether each open episode's last step lies in [start, end) and leads on to this one, or -1 on an error. */
static int continues(const Appender *a, const Step *s, int64_t start, int64_t end) {
    for (Py_ssize_t i = 0; i < s->n; i++) {
        const int64_t *entry = entry_at(a, s->rows[i]), last = s->keys[i];
        if (!entry) return -1;
        if (last < 0) continue;
        if (s->starts[i] || !last || last < start || last >= end) return 0;
        if (s->index >= 0 && entry[NEXT_INDEX] != s->index) return 0;
    }
    return records_equal(a->observations, s->keys, s->n, s->observations);
}

/* Store the first observations, and turn the last keys into the new ones, from `end` on. Returns 0 on an error. */
static int store_heads(const Appender *a, const Step *s, int64_t end, Py_ssize_t heads) {
    for (Py_ssize_t i = 0, before = 0; i < s->n; i++) s->keys[i] = s->keys[i] < 0 ? end + i + before++ : -1;
    if (heads && !store_records(a->observations, s->keys, s->n, s->observations)) return 0;
    for (Py_ssize_t i = 0; i < s->n; i++) s->keys[i] = (end += s->keys[i] >= 0) + i;
    return 1;
}

static void add_masses(const Appender *a, const Step *s) {
    double *max_mass = (double *)a->header.buf + MAX_MASS, usual = *max_mass ? *max_mass : a->first_mass;
    double highest = give_masses(a->chain, s->keys, s->n, s->masses ? s->masses : &usual, s->mass_count > 1);
    if (highest > *max_mass) *max_mass = highest;
}

/* Evict the keys below `new_start`, and store the step from `end` on. Returns 1, or -1 on an error. */
static int store(const Appender *a, const Step *s, int64_t new_start, int64_t end, Py_ssize_t heads) {
    volatile int64_t *header = a->header.buf; /* a repair after a crash relies on the order of these writes */
    const int64_t new_end = end + s->n + heads;
    header[DIRTY] = 1;
    uint64_t held_steps = (uint64_t)header[STEPS] - evict_keys(a->chain, new_start, NULL);
    header[START] = new_start;
    if (!store_heads(a, s, end, heads) || !store_records(a->observations, s->keys, s->n, s->next_observations) ||
        !store_records(a->steps, s->keys, s->n, s->steps) || !enter_span(a->chain, new_start, new_end))
        return -1;
    add_masses(a, s);
    for (Py_ssize_t i = 0; i < s->n; i++) {
        volatile int64_t *entry = entry_at(a, s->rows[i]);
        if (!entry) return -1;
        int64_t last_key = entry[LAST_KEY], position = entry[POSITION];
        if (last_key < 0) set_last_flag(a->steps, s->keys[i]);
        if (!link_next(a->chain, s->keys[i], s->terminated[i], s->truncated[i], &last_key, &position)) return -1;
        entry[NEXT_INDEX] = s->index + 1, entry[POSITION] = position, entry[LAST_KEY] = last_key;
    }
    header[STEPS] = held_steps + settle_from(a->chain, end);
    header[END] = new_end;
    header[INSERTED] = (uint64_t)header[INSERTED] + s->n;
    header[DIRTY] = 0;
    return 1;
}

static PyObject *append(Appender *a, PyObject *args) {
    PyObject *keys, *rows, *masses;
    Step s;
    if (!PyArg_ParseTuple(args, "OOLO!O!O!O", &keys, &rows, &s.index, &PyList_Type, &s.observations, &PyList_Type,
                          &s.next_observations, &PyList_Type, &s.steps, &masses))
        return NULL;
    Py_ssize_t columns = PyList_Size(s.steps);
    if (columns < 3 || s.index == INT64_MAX) return PyErr_Format(PyExc_ValueError, "append needs flags and an index");
    HELD(held);
    s.keys = take(&held, keys, 1, 'i', 8, ANY_COUNT);
    s.rows = take(&held, rows, 0, 'i', 8, s.n = elements(&held, 0));
    s.terminated = take(&held, PyList_GetItem(s.steps, columns - 3), 0, 'b', 1, s.n);
    s.truncated = take(&held, PyList_GetItem(s.steps, columns - 2), 0, 'b', 1, s.n);
    s.starts = take(&held, PyList_GetItem(s.steps, columns - 1), 0, 'b', 1, s.n);
    s.masses = masses == Py_None ? NULL : take(&held, masses, 0, 'f', 8, ANY_COUNT);
    s.mass_count = masses == Py_None ? 1 : elements(&held, 5);
    if (!held.failed && (held.failed = s.mass_count != 1 && s.mass_count != s.n))
        PyErr_SetString(PyExc_ValueError, "append needs one mass, or one for each key");
    const int64_t *header = a->header.buf, start = header[START], end = header[END];
    Py_ssize_t heads = held.failed || !enter_span(a->chain, start, end) ? -1 : count_heads(a, &s);
    int64_t new_start = heads >= 0 && end + s.n + heads - a->capacity > start ? end + s.n + heads - a->capacity : start;
    int result = heads < 0 ? -1 : continues(a, &s, new_start, end);
    if (result > 0) result = new_start <= end && !has_open_end(a->chain, start, new_start);
    if (result > 0) result = store(a, &s, new_start, end, heads);
    drop_all(&held);
    return result < 0 ? NULL : PyBool_FromLong(result);
}

static PyObject *step_appender(PyObject *module, PyObject *args) {
    PyObject *chain, *observations, *steps, *entries, *header;
    long long capacity;
    double first_mass;
    if (!PyArg_ParseTuple(args, "OOOOOLd", &chain, &observations, &steps, &entries, &header, &capacity, &first_mass))
        return NULL;
    if (!is_chain(chain) || !is_mover(observations) || !is_mover(steps) || capacity < 1)
        return PyErr_Format(PyExc_ValueError, "step_appender needs a chain, two movers and a capacity");
    Appender *a = (Appender *)PyType_GenericAlloc((PyTypeObject *)appender_type, 0);
    if (!a) return NULL;
    a->chain = Py_NewRef(chain), a->observations = Py_NewRef(observations), a->steps = Py_NewRef(steps);
    a->capacity = capacity, a->first_mass = first_mass;
    if (hold_array(entries, &a->entries, 1, 'i', 8) < 0 || hold_array(header, &a->header, 1, 'i', 8) < 0) Py_CLEAR(a);
    else if (a->header.len < HEADER_SIZE * 8) {
        PyErr_SetString(PyExc_ValueError, "the header is too short");
        Py_CLEAR(a);
    }
    return (PyObject *)a;
}

static PyMethodDef methods[] = {{"append", (PyCFunction)append, METH_VARARGS, NULL}, {NULL}};

/* Whether an object is a contiguous array of the `kind` and `dtype` in a converter's tuple, of `count` such rows. */
static int is_column(PyObject *form, PyObject *batch, Py_ssize_t count) {
    static PyObject *name;
    if ((PyObject *)Py_TYPE(batch) != PyTuple_GetItem(form, 0)) return 0;
    PyObject *shape = PyTuple_GetItem(form, 2);
    PyObject *dtype = name || (name = PyUnicode_InternFromString("dtype")) ? PyObject_GetAttr(batch, name) : NULL;
    int fits = dtype && PyObject_RichCompareBool(dtype, PyTuple_GetItem(form, 1), Py_EQ) > 0;
    Py_XDECREF(dtype);
    Py_buffer view;
    if (!fits || PyObject_GetBuffer(batch, &view, PyBUF_C_CONTIGUOUS) < 0) return 0;
    fits = view.ndim == PyTuple_Size(shape) + 1 && view.shape[0] == count;
    for (int axis = 1; fits && axis < view.ndim; axis++)
        fits = view.shape[axis] == PyLong_AsSsize_t(PyTuple_GetItem(shape, axis - 1));
    PyBuffer_Release(&view);
    return fits;
}

static PyObject *convert_column(PyObject *form, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "a converter takes a batch and a count");
    Py_ssize_t rows = row_number(args[1]);
    if (rows == -1 && PyErr_Occurred()) return NULL;
    if (!is_column(form, args[0], rows)) {
        PyErr_Clear(); /* such as that the array is not contiguous */
        return PyObject_CallFunctionObjArgs(PyTuple_GetItem(form, 3), args[0], args[1], NULL);
    }
    PyObject *columns = PyList_New(1);
    if (columns) PyList_SetItem(columns, 0, Py_NewRef(args[0]));
    return columns;
}

static PyObject *column_converter(PyObject *module, PyObject *form) {
    static PyMethodDef convert = {"convert_column", (PyCFunction)(void (*)(void))convert_column, METH_FASTCALL, NULL};
    PyObject *unused;
    if (!PyArg_ParseTuple(form, "OOO!O", &unused, &unused, &PyTuple_Type, &unused, &unused)) return NULL;
    return PyCFunction_NewEx(&convert, form, NULL);
}

static PyMethodDef functions[] = {
    {"step_appender", step_appender, METH_VARARGS, NULL},
    {"column_converter", column_converter, METH_VARARGS, NULL},
    {NULL},
};

int add_append(PyObject *module) {
    return add_type(module, &appender_type, "rlbuffers.native.StepAppender", sizeof(Appender), dealloc, methods,
                    functions);
}
