/* An 8-way tree of sums and minima over a ring's masses. twins/tree.py documents the layout and the arguments.
 * A node's children fill one cache line. A batch moves one level at a time, so that its misses overlap. */
#include "kernels.h"
#include <math.h>

#define WAYS 8
#define MAX_LEVELS 24
#define BLOCK TREE_BLOCK

typedef struct {
    PyObject_HEAD
    Py_buffer nodes;
    int64_t capacity, counts[MAX_LEVELS];
    int top; /* the root's level; the leaves are level 0 */
    double *sums[MAX_LEVELS], *least[MAX_LEVELS];
} Tree;

static PyObject *tree_type;

static void dealloc(Tree *t) {
    drop_array(&t->nodes);
    free_instance((PyObject *)t);
}

static inline double active(double mass) { return mass > 0 ? mass : 0; }

static inline void add_up(const Tree *t, int level, int64_t node) {
    const double *child = t->sums[level - 1] + node * WAYS;
    double sum = 0;
    for (int i = 0; i < WAYS; i++) sum += level == 1 ? active(child[i]) : child[i];
    t->sums[level][node] = sum;
}

/* Returns whether the minimum changed. Less one, the bits of positive doubles sort first, and in their order. */
static inline int take_least(const Tree *t, int level, int64_t node) {
    uint64_t bits[WAYS], least = UINT64_MAX, old;
    memcpy(bits, t->least[level - 1] + node * WAYS, sizeof bits);
    for (int i = 0; i < WAYS; i++) least = bits[i] - 1 < least ? bits[i] - 1 : least;
    least = (least + 1) >> 63 ? 0 : least + 1;
    memcpy(&old, t->least[level] + node, 8);
    memcpy(t->least[level] + node, &least, 8);
    return least != old;
}

static void refresh(const Tree *t, int64_t *slots, Py_ssize_t n) {
    int64_t changed[BLOCK];
    memcpy(changed, slots, n * sizeof *slots);
    for (Py_ssize_t level = 1, count = n; level <= t->top; level++) {
        Py_ssize_t kept = 0;
        for (Py_ssize_t i = 0; i < count; i++) {
            int64_t parent = changed[i] / WAYS;
            if (level < t->top) PREFETCH(t->least[level] + parent);
            if (!kept || changed[kept - 1] != parent) changed[kept++] = parent;
        }
        count = 0;
        for (Py_ssize_t i = 0; i < kept; i++) {
            changed[count] = changed[i];
            count += take_least(t, level, changed[i]);
        }
    }
    for (int level = 1; level <= t->top; level++) {
        Py_ssize_t kept = 0;
        if (t->counts[level] <= n)
            for (; kept < t->counts[level]; kept++) slots[kept] = kept;
        else
            for (Py_ssize_t i = 0; i < n; i++)
                if (!kept || slots[kept - 1] != slots[i] / WAYS) slots[kept++] = slots[i] / WAYS;
        n = kept;
        for (Py_ssize_t i = 0; i < n; i++) add_up(t, level, slots[i]);
    }
}

/* Returns the mass, which stays as it was if none is given. */
static inline double set_leaf(double *leaf, const double *given, int sign) {
    double mass = fabs(given ? *given : *leaf);
    *leaf = copysign(mass, sign ? sign : *leaf);
    return mass;
}

int is_tree(PyObject *object) { return Py_IS_TYPE(object, (PyTypeObject *)tree_type); }

double set_masses(PyObject *tree, const int64_t *keys, Py_ssize_t n, const double *masses, int step, int sign) {
    const Tree *t = (Tree *)tree;
    Ring ring = {t->capacity, 0};
    int64_t slots[BLOCK];
    double highest = 0;
    for (Py_ssize_t i = 0; i < n; i++) {
        double *leaf = t->sums[0] + (slots[i] = ring_slot(&ring, keys[i]));
        double mass = set_leaf(leaf, masses ? masses + i * step : NULL, sign);
        highest = mass > highest ? mass : highest;
    }
    refresh(t, slots, n);
    return highest;
}

static PyObject *set(Tree *t, PyObject *args) {
    PyObject *key_array, *mass_array;
    long long start, end;
    int sign;
    if (!PyArg_ParseTuple(args, "OOLLi", &key_array, &mass_array, &start, &end, &sign)) return NULL;
    HELD(held);
    const int64_t *keys = take(&held, key_array, 0, 'i', 8, ANY_COUNT);
    const double *masses = mass_array == Py_None ? NULL : take(&held, mass_array, 0, 'f', 8, ANY_COUNT);
    Py_ssize_t n = elements(&held, 0), step = masses && elements(&held, 1) != 1, applied = 0;
    if (!held.failed && (held.failed = step && elements(&held, 1) != n))
        PyErr_SetString(PyExc_ValueError, "set needs one mass, or one for each key");
    Ring ring = {t->capacity, 0};
    double highest = 0, *leaves = t->sums[0];
    for (Py_ssize_t from = 0; !held.failed && from < n; from += BLOCK) {
        int64_t slots[BLOCK];
        Py_ssize_t count = 0;
        for (Py_ssize_t i = from; i < n && i < from + BLOCK; i++) {
            int64_t key = keys[i];
            if (key < start || key >= end || key < 0) continue;
            double *leaf = leaves + (slots[count++] = ring_slot(&ring, key));
            double mass = set_leaf(leaf, masses ? masses + i * step : NULL, sign);
            highest = mass > highest ? mass : highest;
        }
        refresh(t, slots, count);
        applied += count;
    }
    drop_all(&held);
    return held.failed ? NULL : Py_BuildValue("nd", applied, highest);
}

static PyObject *rebuild(Tree *t, PyObject *unused) {
    for (int level = 1; level <= t->top; level++)
        for (int64_t node = 0; node < t->counts[level]; node++) {
            add_up(t, level, node);
            take_least(t, level, node);
        }
    Py_RETURN_NONE;
}

static PyObject *total(Tree *t, PyObject *unused) { return PyFloat_FromDouble(t->sums[t->top][0]); }

static inline void step_down(const Tree *t, int level, int leaves, double *targets, int64_t *nodes, Py_ssize_t n) {
    const double *sums = t->sums[level], *below = t->sums[leaves ? 0 : level - 1];
    const int64_t last = t->counts[level] - 1;
    for (Py_ssize_t i = 0; i < n; i++) {
        const double *child = sums + nodes[i] * WAYS;
        double before[WAYS], sum = 0, target = targets[i];
        int way = 0;
        before[0] = 0;
        for (int j = 1; j < WAYS; j++) {
            before[j] = sum += leaves ? active(child[j - 1]) : child[j - 1];
            way += sum <= target;
        }
        while (!(child[way] > 0) && way) way--; /* rounding can carry a target past the last child with mass */
        targets[i] = target - before[way];
        int64_t node = nodes[i] * WAYS + way;
        nodes[i] = node = node < last ? node : last; /* only a damaged tree points further */
        if (!leaves) PREFETCH(below + node * WAYS);
    }
}

/* Turns targets into slots. */
static void descend(const Tree *t, double *targets, int64_t *nodes, Py_ssize_t n) {
    memset(nodes, 0, n * sizeof *nodes);
    for (int level = t->top - 1; level > 0; level--) step_down(t, level, 0, targets, nodes, n);
    step_down(t, 0, 1, targets, nodes, n);
}

static inline int64_t key_of(const Tree *t, int64_t slot, int64_t start, int64_t first) {
    return start + slot - first + (slot < first ? t->capacity : 0);
}

static PyObject *find(Tree *t, PyObject *args) {
    PyObject *key_array, *rank_array;
    long long start;
    if (!PyArg_ParseTuple(args, "OOL", &key_array, &rank_array, &start) || !check_span(start, start, 0)) return NULL;
    HELD(held);
    int64_t *keys = take(&held, key_array, 1, 'i', 8, ANY_COUNT), first = start % t->capacity, nodes[BLOCK];
    Py_ssize_t n = elements(&held, 0);
    const int64_t *ranks = take(&held, rank_array, 0, 'i', 8, n);
    double sum = t->sums[t->top][0], newer = 0, targets[BLOCK];
    for (int64_t level = 0, node = first; level < t->top; level++, node /= WAYS)
        for (int64_t i = node - node % WAYS; i < node; i++) newer += active(t->sums[level][i]);
    for (Py_ssize_t from = 0; !held.failed && from < n; from += BLOCK) {
        Py_ssize_t count = n - from < BLOCK ? n - from : BLOCK;
        for (Py_ssize_t i = 0; i < count; i++) {
            double target = (double)ranks[from + i] + 0.5 + newer;
            targets[i] = target - (target >= sum) * sum;
        }
        descend(t, targets, nodes, count);
        for (Py_ssize_t i = 0; i < count; i++) keys[from + i] = key_of(t, nodes[i], start, first);
    }
    drop_all(&held);
    return held.failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *draw(Tree *t, PyObject *args) {
    PyObject *key_array, *weight_array, *probability_array;
    unsigned long long stream;
    long long start;
    double beta;
    if (!PyArg_ParseTuple(args, "OOOKLd", &key_array, &weight_array, &probability_array, &stream, &start, &beta) ||
        !check_span(start, start, 0))
        return NULL;
    HELD(held);
    int64_t *keys = take(&held, key_array, 1, 'i', 8, ANY_COUNT), first = start % t->capacity, nodes[BLOCK];
    Py_ssize_t n = elements(&held, 0);
    float *weights = take(&held, weight_array, 1, 'f', 4, n);
    double *probabilities = take(&held, probability_array, 1, 'f', 8, n), targets[BLOCK];
    const double sum = t->sums[t->top][0], least = t->least[t->top][0];
    for (Py_ssize_t from = 0; !held.failed && from < n; from += BLOCK) {
        Py_ssize_t count = n - from < BLOCK ? n - from : BLOCK;
        for (Py_ssize_t i = 0; i < count; i++) targets[i] = random_unit(stream, from + i) * sum;
        descend(t, targets, nodes, count);
        for (Py_ssize_t i = 0; i < count; i++) {
            double mass = t->sums[0][nodes[i]];
            keys[from + i] = key_of(t, nodes[i], start, first);
            probabilities[from + i] = mass / sum;
            weights[from + i] = (float)pow(least / mass, beta);
        }
    }
    drop_all(&held);
    return held.failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *mass_tree(PyObject *module, PyObject *args) {
    PyObject *nodes;
    long long capacity;
    if (!PyArg_ParseTuple(args, "OL", &nodes, &capacity)) return NULL;
    if (capacity < 1 || capacity > (1LL << 50)) return PyErr_Format(PyExc_ValueError, "the capacity is out of range");
    Tree *t = (Tree *)PyType_GenericAlloc((PyTypeObject *)tree_type, 0);
    if (!t) return NULL;
    int64_t starts[MAX_LEVELS + 1] = {0};
    t->counts[0] = t->capacity = capacity;
    do {
        t->counts[t->top + 1] = (t->counts[t->top] + WAYS - 1) / WAYS;
        starts[t->top + 1] = starts[t->top] + t->counts[t->top + 1] * WAYS;
    } while (t->counts[++t->top] > 1);
    int64_t inner = starts[t->top] + WAYS - starts[1];
    if (hold_array(nodes, &t->nodes, 1, 'f', 8) < 0) Py_CLEAR(t);
    else if (t->nodes.len / 8 != starts[1] + 2 * inner) {
        PyErr_SetString(PyExc_ValueError, "the nodes do not number tree_size(capacity)");
        Py_CLEAR(t);
    }
    for (int level = 0; t && level <= t->top; level++) {
        t->sums[level] = (double *)t->nodes.buf + starts[level];
        t->least[level] = t->sums[level] + (level ? inner : 0);
    }
    return (PyObject *)t;
}

static PyObject *to_masses(PyObject *module, PyObject *args) {
    PyObject *out_array, *priority_array;
    double alpha, eps, limit;
    if (!PyArg_ParseTuple(args, "OOddd", &out_array, &priority_array, &alpha, &eps, &limit)) return NULL;
    HELD(held);
    double *out = take(&held, out_array, 1, 'f', 8, ANY_COUNT);
    Py_ssize_t n = elements(&held, 0), bad = -1;
    const char *in = take(&held, priority_array, 0, 0, 0, n);
    Py_ssize_t size = held.failed ? 0 : held.views[1].itemsize;
    if (!held.failed && (held.failed = element_kind(&held.views[1]) != 'f' || (size != 4 && size != 8)))
        PyErr_SetString(PyExc_ValueError, "priorities must be float32 or float64");
    for (Py_ssize_t i = 0; !held.failed && i < n && bad < 0; i++) {
        double priority;
        float narrow;
        if (size == 8) memcpy(&priority, in + 8 * i, 8);
        else priority = (memcpy(&narrow, in + 4 * i, 4), narrow);
        out[i] = alpha == 1 ? priority + eps : pow(priority + eps, alpha);
        if (!(priority >= 0 && priority < INFINITY && out[i] <= limit)) bad = i;
    }
    drop_all(&held);
    return held.failed ? NULL : PyLong_FromSsize_t(bad);
}

static PyMethodDef methods[] = {
    {"set", (PyCFunction)set, METH_VARARGS, NULL},
    {"rebuild", (PyCFunction)rebuild, METH_NOARGS, NULL},
    {"total", (PyCFunction)total, METH_NOARGS, NULL},
    {"find", (PyCFunction)find, METH_VARARGS, NULL},
    {"draw", (PyCFunction)draw, METH_VARARGS, NULL},
    {NULL},
};
static PyMethodDef functions[] = {
    {"mass_tree", mass_tree, METH_VARARGS, NULL},
    {"to_masses", to_masses, METH_VARARGS, NULL},
    {NULL},
};

int add_tree(PyObject *module) {
    return add_type(module, &tree_type, "rlbuffers.native.MassTree", sizeof(Tree), dealloc, methods, functions);
}
