/* The write plan: callables write(row, value) that copy one value into its row and pad it.
 *
 * They take only what plainly fits. Anything else goes through a Python callback that casts, crops or raises,
 * so the rules and the messages exist once. The twins document the arguments.
 */
#include "kernels.h"

#include <float.h>
#include <math.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define MAX_RANK 64
#define MOST_PREFETCHED 2048 /* bytes; the processor follows a longer run by itself */

/* A buffer this large does not stay in the cache anyway, so long runs are written past it, which spares reading
 * each line before it is overwritten: 1.9 us instead of 2.9 for 4 x 84 x 84 bytes. */
#define UNCACHED_BUFFER (16 << 20)
#define UNCACHED_RUN 4096

typedef enum { ARRAY, HEAP, RECORD, LINKS } Kind;
typedef enum { SAME, SAME_UNCACHED, NARROW_FLOAT, NARROW_INT, WIDEN_FLOAT } Cast;

typedef struct {
    PyObject_HEAD
    Kind kind;
    PyObject *callback;
    /* ARRAY, HEAP and LINKS. For HEAP, `values` has no rows, and only shows their form. */
    Py_buffer values, length;
    Py_ssize_t bytes;
    /* ARRAY */
    PyObject *known_dtype; /* the last one seen whose elements are of our kind */
    Py_ssize_t known_itemsize;
    char element, pad[16];
    int zero_pad, varying_count;
    uint64_t varying; /* a bit for each axis of a row */
    /* HEAP, and LINKS in a heap */
    PyObject *own, *make_room, *unequal;
    Py_buffer start, cursor;
    Py_ssize_t column;
    /* LINKS */
    Py_buffer node_count, target_count, edge_count;
    /* RECORD */
    PyObject *keys, *children, *ordered_types;
    int lenient;
} Writer;

/* How an ndarray begins. NumPy's own macros compile these offsets into every extension, so they cannot move; all the
 * same, they are used only if `heads_are_known` has confirmed them against the buffer protocol. */
typedef struct {
    PyObject_HEAD
    char *data;
    int ndim;
    Py_ssize_t *shape, *strides;
    PyObject *base, *dtype;
    int flags;
} ArrayHead;

#define WRITABLE_FLAG 0x400

static PyObject *writer_type, *ndarray_type, *scalar_type, *dtype_name;
static int read_heads;

static int write_value(Writer *w, Py_ssize_t row, PyObject *value);

/* NULL unless `object` is an ndarray whose head can be read. */
static inline const ArrayHead *head_of(PyObject *object) {
    return read_heads && (PyObject *)Py_TYPE(object) == ndarray_type ? (ArrayHead *)object : NULL;
}

/* The bytes need not exist. */
static ALWAYS_INLINE void prefetch_bytes(const char *start, Py_ssize_t bytes) {
    for (Py_ssize_t at = 0; at < bytes && at < MOST_PREFETCHED; at += 64) PREFETCH((char *)((uintptr_t)start + at));
}

static void fill(const Writer *w, char *out, Py_ssize_t bytes) {
    Py_ssize_t done = w->values.itemsize;
    if (w->zero_pad || bytes < done) {
        memset(out, 0, bytes);
        return;
    }
    memcpy(out, w->pad, done);
    for (; done < bytes; done *= 2) memcpy(out + done, out, done < bytes - done ? done : bytes - done);
}

static void copy_uncached(char *out, const char *in, size_t bytes) {
#ifdef __SSE2__
    uintptr_t to = (uintptr_t)out, from = (uintptr_t)in;
    if (bytes >= UNCACHED_RUN && (to + bytes <= from || from + bytes <= to)) {
        size_t done = -to % 64;
        memcpy(out, in, done);
        for (; done + 64 <= bytes; done += 64)
            for (int i = 0; i < 4; i++)
                _mm_stream_si128((__m128i *)(out + done) + i, _mm_loadu_si128((const __m128i *)(in + done) + i));
        memcpy(out + done, in + done, bytes - done);
        _mm_sfence(); /* these stores are not otherwise ordered before the flag that announces them */
        return;
    }
#endif
    memmove(out, in, bytes);
}

/* Copy `count` elements that lie `stride` apart. Returns 0 if one does not survive its cast. */
static int copy_run(char *out, const char *in, Py_ssize_t count, Py_ssize_t stride, Py_ssize_t size, Cast cast) {
    int lost = 0;
    if (cast == NARROW_FLOAT) {
        for (Py_ssize_t i = 0; i < count; i++) {
            double wide;
            memcpy(&wide, in + i * stride, 8);
            lost |= (fabs(wide) > FLT_MAX) & (fabs(wide) <= DBL_MAX);
            float narrow = (float)wide;
            memcpy(out + 4 * i, &narrow, 4);
        }
    } else if (cast == NARROW_INT) {
        for (Py_ssize_t i = 0; i < count; i++) {
            int64_t wide;
            memcpy(&wide, in + i * stride, 8);
            int32_t narrow = (int32_t)wide;
            lost |= narrow != wide;
            memcpy(out + 4 * i, &narrow, 4);
        }
    } else if (cast == WIDEN_FLOAT) {
        for (Py_ssize_t i = 0; i < count; i++) {
            float narrow;
            memcpy(&narrow, in + i * stride, 4);
            double wide = narrow;
            memcpy(out + 8 * i, &wide, 8);
        }
    } else if (stride == size) {
        if (cast == SAME_UNCACHED) copy_uncached(out, in, count * size);
        else memmove(out, in, count * size);
    } else {
        for (Py_ssize_t i = 0; i < count; i++) {
            if (size == 1) out[i] = in[i * stride];
            else if (size == 4) memmove(out + 4 * i, in + i * stride, 4);
            else memmove(out + i * size, in + i * stride, size);
        }
    }
    return !lost;
}

/* Copy the source's axes from `axis` on into a block of `bytes`, and pad the rest of the block.
 * From the axis `flat` on, the source is one run of elements that has no padding between them. */
static int copy_block(const Writer *w, char *out, Py_ssize_t bytes, const Py_ssize_t *limit, const Py_buffer *source,
                      const char *in, int axis, int flat, Cast cast) {
    Py_ssize_t size = w->values.itemsize, used;
    int kept = 1;
    if (axis >= flat) {
        Py_ssize_t count = 1;
        for (int a = axis; a < source->ndim; a++) count *= source->shape[a];
        Py_ssize_t stride = axis == source->ndim - 1 ? source->strides[axis] : source->itemsize;
        kept = copy_run(out, in, count, stride, size, cast);
        used = count * size;
    } else {
        Py_ssize_t inner = bytes / limit[axis];
        for (Py_ssize_t i = 0; i < source->shape[axis]; i++)
            kept &= copy_block(w, out + i * inner, inner, limit, source, in + i * source->strides[axis], axis + 1,
                               flat, cast);
        used = source->shape[axis] * inner;
    }
    if (used < bytes) fill(w, out + used, bytes - used);
    return kept;
}

/* Copy an array into `bytes` at `out`, which has room for the shape `limit`. 0 if it does not plainly fit. */
static ALWAYS_INLINE int copy_array(const Writer *w, char *out, Py_ssize_t bytes, const Py_ssize_t *limit, int rank,
                                    const Py_buffer *source) {
    if (source->ndim != rank || (rank && !source->strides)) return 0;
    Cast cast = w->values.len >= UNCACHED_BUFFER ? SAME_UNCACHED : SAME;
    if (source->itemsize == 4 && w->values.itemsize == 8 && w->element == 'f') {
        cast = WIDEN_FLOAT;
    } else if (source->itemsize != w->values.itemsize) {
        if (source->itemsize != 8 || w->values.itemsize != 4 || w->element == 'u') return 0;
        cast = w->element == 'f' ? NARROW_FLOAT : NARROW_INT;
    }
    for (int a = 0; a < rank; a++)
        if (w->varying >> a & 1 ? source->shape[a] > limit[a] : source->shape[a] != limit[a]) return 0;

    int flat = rank ? rank - 1 : 0;
    for (Py_ssize_t run = source->itemsize; flat > 0; flat--) {
        if (source->strides[flat] != run || source->shape[flat] != limit[flat]) break;
        run *= source->shape[flat];
        if (source->strides[flat - 1] != run) break;
    }
    return !bytes || copy_block(w, out, bytes, limit, source, source->buf, 0, flat, cast);
}

/* The segment that this process appends to. */
static int hold_segment(const Writer *w, Py_buffer *segment) {
    PyObject *array = PyList_GetItem(w->own, 0);
    const ArrayHead *head = array ? head_of(array) : NULL;
    if (head && head->ndim == 1 && head->strides[0] == 1 && head->flags & WRITABLE_FLAG) {
        *segment = (Py_buffer){.buf = head->data, .len = head->shape[0]}; /* with no object, so nothing to release */
        return 0;
    }
    if (!array || PyObject_GetBuffer(array, segment, PyBUF_WRITABLE) < 0) return -1;
    if (segment->itemsize == 1) return 0;
    PyBuffer_Release(segment);
    PyErr_SetString(PyExc_ValueError, "a heap's segment must be an array of bytes");
    return -1;
}

/* Take a callback's result, and give `status` if there is one. */
static int after_callback(PyObject *result, int status) {
    Py_XDECREF(result);
    return result ? status : -1;
}

static int append_view(const Writer *w, Py_ssize_t row, const Py_buffer *source) {
    Py_ssize_t limit[MAX_RANK], rank = w->values.ndim;
    if (source->ndim != rank || source->shape[0] > INT32_MAX) return 0;
    for (int a = 1; a < rank; a++)
        if ((limit[a] = source->shape[a]) != w->values.shape[a]) return 0;
    Py_ssize_t count = limit[0] = source->shape[0];
    if (w->bytes && count > PY_SSIZE_T_MAX / 4 / w->bytes) return 0;
    Py_ssize_t bytes = count * w->bytes, size = (bytes + HEAP_ALIGNMENT - 1) / HEAP_ALIGNMENT * HEAP_ALIGNMENT;
    int32_t *length = (int32_t *)w->length.buf + row;
    if (w->column && *length != count) return after_callback(PyObject_CallFunction(w->unequal, "in", *length, count), 0);

    int64_t *used = w->cursor.buf, tag = used[1];
    Py_buffer segment;
    for (int tries = 0;; tries++) {
        if (hold_segment(w, &segment) < 0) return -1;
        if (*used >= 0 && *used <= segment.len - size) break;
        drop_array(&segment);
        if (tries) return 0;
        if (after_callback(PyObject_CallFunction(w->make_room, "n", size), 0) < 0) return -1;
    }
    int written = copy_array(w, (char *)segment.buf + *used, bytes, limit, (int)rank, source);
    drop_array(&segment);
    if (written) {
        ((int64_t *)w->start.buf)[row * w->start.shape[1] + w->column] = (int64_t)((uint64_t)tag + (uint64_t)*used);
        *length = (int32_t)count;
        *used += size;
        prefetch_bytes((char *)segment.buf + *used, size);
    }
    return written;
}

static int copy_view(const Writer *w, Py_ssize_t row, const Py_buffer *source) {
    if (w->kind == HEAP) return append_view(w, row, source);
    int rank = w->values.ndim - 1;
    if (!copy_array(w, (char *)w->values.buf + row * w->bytes, w->bytes, w->values.shape + 1, rank, source)) return 0;
    if (w->varying_count) {
        prefetch_bytes((char *)w->values.buf + (row + 1) * w->bytes, w->bytes); /* while the next environment steps */
        int32_t *length = (int32_t *)w->length.buf + row * w->varying_count;
        for (int a = 0; a < rank; a++)
            if (w->varying >> a & 1) *length++ = (int32_t)source->shape[a];
    }
    return 1;
}

/* A Python number, for a field of one element. */
static int copy_number(const Writer *w, Py_ssize_t row, PyObject *value) {
    char *out = (char *)w->values.buf + row * w->bytes;
    Py_ssize_t size = w->values.itemsize;
    double real;
    if (PyBool_Check(value) && w->element == 'b') {
        *out = value == Py_True;
        return 1;
    }
    if (size != 4 && size != 8) return 0;
    if (PyFloat_Check(value)) {
        real = PyFloat_AsDouble(value);
    } else {
        int overflow;
        int64_t whole = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (overflow) return 0;
        if (w->element == 'i') return copy_run(out, (char *)&whole, 1, 8, size, size == 4 ? NARROW_INT : SAME);
        if (whole > 1 << 24 || whole < -(1 << 24)) return 0; /* a float may not hold it exactly */
        real = (double)whole;
    }
    return w->element == 'f' && copy_run(out, (char *)&real, 1, 8, size, size == 4 ? NARROW_FLOAT : SAME);
}

/* 1 if the value was written, 0 if it does not plainly fit, and -1 on an error. */
static int try_array(Writer *w, Py_ssize_t row, PyObject *value) {
    if ((PyObject *)Py_TYPE(value) != ndarray_type) {
        if (w->values.ndim != 1 || w->kind == HEAP) return 0;
        if (PyFloat_Check(value) || PyLong_CheckExact(value) || PyBool_Check(value))
            return copy_number(w, row, value);
        if (!PyType_IsSubtype(Py_TYPE(value), (PyTypeObject *)scalar_type)) return 0;
    } else if (read_heads && ((ArrayHead *)value)->dtype == w->known_dtype) {
        /* A buffer request on a new array allocates, and costs several times the copy of a small one. */
        const ArrayHead *head = (ArrayHead *)value;
        Py_buffer view = {.buf = head->data, .itemsize = w->known_itemsize, .ndim = head->ndim,
                          .shape = head->shape, .strides = head->strides};
        return copy_view(w, row, &view);
    }
    /* NumPy builds the format string anew for each request, which takes longer than copying a small array. */
    Py_buffer source;
    PyObject *dtype = PyObject_GetAttr(value, dtype_name);
    int known = dtype && dtype == w->known_dtype, written = 0;
    if (!dtype || PyObject_GetBuffer(value, &source, known ? PyBUF_STRIDES : PyBUF_RECORDS_RO) < 0) {
        PyErr_Clear();
    } else {
        if (known || element_kind(&source) == w->element) {
            written = copy_view(w, row, &source);
            PyObject *previous = w->known_dtype;
            w->known_dtype = dtype;
            w->known_itemsize = source.itemsize;
            dtype = previous;
        }
        PyBuffer_Release(&source);
    }
    Py_XDECREF(dtype);
    return written;
}

static int write_array(Writer *w, Py_ssize_t row, PyObject *value) {
    int written = try_array(w, row, value);
    if (written) return written < 0 ? -1 : 0;
    PyObject *fitted = PyObject_CallFunctionObjArgs(w->callback, value, NULL);
    if (!fitted) return -1;
    written = try_array(w, row, fitted);
    Py_DECREF(fitted);
    if (written) return written < 0 ? -1 : 0;
    PyErr_SetString(PyExc_ValueError, "a writer's callback returned an array that does not fit");
    return -1;
}

/* An end is outside its nodes if it is negative, or if the last node's number minus it is. Both ends of a link are
 * taken as one word, which lets the compiler check several links at once. */
static int any_link_outside(const char *links, Py_ssize_t count, uint32_t sources, uint32_t targets) {
    uint32_t last_nodes[2] = {sources - 1, targets - 1};
    uint64_t last, signs = 0;
    memcpy(&last, last_nodes, 8);
    for (Py_ssize_t i = 0; i < count; i++) {
        uint64_t ends;
        memcpy(&ends, links + 8 * i, 8);
        signs |= ends | (last - ends);
    }
    return (signs & 0x8000000080000000) != 0;
}

static int check_links(Writer *w, Py_ssize_t row) {
    uint32_t sources = ((uint32_t *)w->node_count.buf)[row], targets = ((uint32_t *)w->target_count.buf)[row];
    uint32_t count = ((uint32_t *)w->length.buf)[row], bad = count != ((uint32_t *)w->edge_count.buf)[row];
    const char *links = (char *)w->values.buf + row * w->bytes;
    Py_ssize_t room = w->bytes;
    Py_buffer segment = {0};
    if (w->own) {
        if (hold_segment(w, &segment) < 0) return -1;
        int64_t offset = *(const int64_t *)links & OFFSET_MASK;
        room = offset <= segment.len ? segment.len - offset : 0;
        links = (char *)segment.buf + (room ? offset : 0);
    }
    bad = bad || 8 * (int64_t)count > room || any_link_outside(links, count, sources, targets);
    drop_array(&segment);
    return bad ? after_callback(PyObject_CallFunction(w->callback, "n", row), 0) : 0;
}

/* The members of `value` as a new tuple in the order of the keys, or NULL with or without an error set. */
static PyObject *plain_members(Writer *w, PyObject *value) {
    Py_ssize_t count = PyTuple_Size(w->keys);
    PyObject *members;
    if (PyDict_CheckExact(value)) {
        if (!w->lenient && PyDict_Size(value) != count) return NULL;
        if (!(members = PyTuple_New(count))) return NULL;
        for (Py_ssize_t i = 0; i < count; i++) {
            PyObject *member = PyDict_GetItemWithError(value, PyTuple_GetItem(w->keys, i));
            if (!member) {
                Py_DECREF(members);
                return NULL;
            }
            PyTuple_SetItem(members, i, Py_NewRef(member));
        }
    } else if (PyTuple_Check(value) && PyTuple_Size(value) == count &&
               PySet_Contains(w->ordered_types, (PyObject *)Py_TYPE(value)) == 1) {
        members = Py_NewRef(value);
    } else {
        return NULL;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        if ((PyTuple_GetItem(members, i) == Py_None) != (PyTuple_GetItem(w->children, i) == Py_None)) {
            Py_DECREF(members);
            return NULL;
        }
    }
    return members;
}

/* Arrays that an environment made long ago have left the cache. This waits for them all at once, and not in turn. */
static void prefetch_arrays(PyObject *members, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        const ArrayHead *head = head_of(PyTuple_GetItem(members, i));
        if (!head) continue;
        PREFETCH(head->shape);
        prefetch_bytes(head->data, MOST_PREFETCHED / 2);
    }
}

static int write_record(Writer *w, Py_ssize_t row, PyObject *value) {
    Py_ssize_t count = PyTuple_Size(w->keys), total = PyTuple_Size(w->children);
    PyObject *members = plain_members(w, value);
    if (!members && (PyErr_Occurred() || !(members = PyObject_CallFunctionObjArgs(w->callback, value, NULL))))
        return -1;
    int status = 0;
    if (!PyTuple_Check(members) || PyTuple_Size(members) != count) {
        PyErr_SetString(PyExc_ValueError, "a writer's callback must return a tuple with a member for each key");
        status = -1;
    } else {
        prefetch_arrays(members, count);
    }
    for (Py_ssize_t i = 0; i < total && status == 0; i++) {
        PyObject *child = PyTuple_GetItem(w->children, i);
        PyObject *member = i < count ? PyTuple_GetItem(members, i) : Py_None;
        if (child == Py_None) continue;
        PyObject *owner = PyCFunction_Check(child) ? PyCFunction_GetSelf(child) : NULL;
        if (owner && (PyObject *)Py_TYPE(owner) == writer_type) {
            status = write_value((Writer *)owner, row, member);
        } else {
            PyObject *result = PyObject_CallFunction(child, "nO", row, member);
            status = result ? 0 : -1;
            Py_XDECREF(result);
        }
    }
    Py_DECREF(members);
    return status;
}

static int write_value(Writer *w, Py_ssize_t row, PyObject *value) {
    if (w->kind == RECORD) return write_record(w, row, value);
    Py_ssize_t rows = w->kind == HEAP ? w->start.shape[0] : w->values.shape[0];
    if (row < 0 || row >= rows) {
        PyErr_Format(PyExc_IndexError, "row %zd is outside a buffer of %zd rows", row, rows);
        return -1;
    }
    return w->kind == LINKS ? check_links(w, row) : write_array(w, row, value);
}

static PyObject *call_write(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "write takes a row and a value");
    Py_ssize_t row = row_number(args[0]);
    if ((row == -1 && PyErr_Occurred()) || write_value((Writer *)self, row, args[1]) < 0) return NULL;
    Py_RETURN_NONE;
}

static PyMethodDef write_method = {"write", (PyCFunction)(void (*)(void))call_write, METH_FASTCALL, NULL};

static Writer *new_writer(Kind kind, PyObject *callback) {
    Writer *w = (Writer *)PyType_GenericAlloc((PyTypeObject *)writer_type, 0);
    if (w) {
        w->kind = kind;
        w->callback = Py_NewRef(callback);
    }
    return w;
}

/* The writer's `write` function, or NULL if setting it up failed. Takes the reference to `w`. */
static PyObject *finish(Writer *w, int sound) {
    if (!sound && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "a writer's arrays do not match");
    PyObject *write = sound ? PyCFunction_NewEx(&write_method, (PyObject *)w, NULL) : NULL;
    Py_DECREF(w);
    return write;
}

static int hold_counts(PyObject *array, Py_buffer *view, Py_ssize_t count) {
    return hold_array(array, view, 1, 'i', 4) == 0 && view->len / 4 == count;
}

static PyObject *array_writer(PyObject *module, PyObject *args) {
    PyObject *values, *fit, *length = Py_None, *axes = NULL;
    const char *pad = "";
    Py_ssize_t pad_size = 0;
    if (!PyArg_ParseTuple(args, "OO|OO!y#", &values, &fit, &length, &PyTuple_Type, &axes, &pad, &pad_size))
        return NULL;
    Writer *w = new_writer(ARRAY, fit);
    if (!w) return NULL;
    if (hold_array(values, &w->values, 1, 0, 0) < 0 || w->values.ndim > MAX_RANK) return finish(w, 0);
    w->element = element_kind(&w->values);
    w->bytes = row_bytes(&w->values);
    w->zero_pad = 1;
    if (length == Py_None) return finish(w, 1);

    if (!axes || pad_size != w->values.itemsize || pad_size > (Py_ssize_t)sizeof w->pad) return finish(w, 0);
    memcpy(w->pad, pad, pad_size);
    for (Py_ssize_t i = 0; i < pad_size; i++) w->zero_pad &= !pad[i];
    for (Py_ssize_t i = 0; i < PyTuple_Size(axes); i++, w->varying_count++) {
        long axis = PyLong_AsLong(PyTuple_GetItem(axes, i));
        if (axis < 0 || axis >= w->values.ndim - 1 || w->varying >> axis) return finish(w, 0);
        w->varying |= (uint64_t)1 << axis;
    }
    return finish(w, hold_counts(length, &w->length, w->values.shape[0] * w->varying_count));
}

static PyObject *heap_writer(PyObject *module, PyObject *args) {
    PyObject *template, *length, *start, *own, *cursor, *fit, *make_room, *unequal;
    Py_ssize_t column;
    if (!PyArg_ParseTuple(args, "OOOnO!O(OOO)", &template, &length, &start, &column, &PyList_Type, &own, &cursor, &fit,
                          &make_room, &unequal))
        return NULL;
    Writer *w = new_writer(HEAP, fit);
    if (!w) return NULL;
    w->own = Py_NewRef(own);
    w->make_room = Py_NewRef(make_room);
    w->unequal = Py_NewRef(unequal);
    w->column = column;
    w->zero_pad = 1;
    if (hold_array(template, &w->values, 0, 0, 0) < 0 || w->values.ndim > MAX_RANK || w->values.shape[0] ||
        hold_array(start, &w->start, 1, 'i', 8) < 0 || w->start.ndim != 2 || column < 0 || column >= w->start.shape[1] ||
        hold_array(cursor, &w->cursor, 1, 'i', 8) < 0 || w->cursor.len != 16)
        return finish(w, 0);
    w->element = element_kind(&w->values);
    w->bytes = w->values.itemsize;
    for (int a = 1; a < w->values.ndim; a++) w->bytes *= w->values.shape[a];
    return finish(w, hold_counts(length, &w->length, w->start.shape[0]));
}

static PyObject *link_checker(PyObject *module, PyObject *args) {
    PyObject *links, *length, *nodes, *edges, *complain, *targets = NULL, *own = NULL;
    if (!PyArg_ParseTuple(args, "OOOOO|OO!", &links, &length, &nodes, &edges, &complain, &targets, &PyList_Type, &own))
        return NULL;
    Writer *w = new_writer(LINKS, complain);
    if (!w) return NULL;
    w->own = Py_XNewRef(own);
    if (hold_array(links, &w->values, 0, 'i', own ? 8 : 4) < 0 || w->values.ndim != (own ? 2 : 3) ||
        w->values.shape[w->values.ndim - 1] != (own ? 1 : 2))
        return finish(w, 0);
    Py_ssize_t rows = w->values.shape[0];
    w->bytes = row_bytes(&w->values);
    return finish(w, hold_counts(length, &w->length, rows) && hold_counts(nodes, &w->node_count, rows) &&
                         hold_counts(targets ? targets : nodes, &w->target_count, rows) &&
                         hold_counts(edges, &w->edge_count, rows));
}

static PyObject *record_writer(PyObject *module, PyObject *args) {
    PyObject *keys, *children, *split, *ordered_types;
    int lenient;
    if (!PyArg_ParseTuple(args, "O!O!OO!p", &PyTuple_Type, &keys, &PyTuple_Type, &children, &split, &PySet_Type,
                          &ordered_types, &lenient))
        return NULL;
    Writer *w = new_writer(RECORD, split);
    if (!w) return NULL;
    w->keys = Py_NewRef(keys);
    w->children = Py_NewRef(children);
    w->ordered_types = Py_NewRef(ordered_types);
    w->lenient = lenient;
    return finish(w, PyTuple_Size(children) >= PyTuple_Size(keys));
}

static int traverse(Writer *w, visitproc visit, void *arg) {
    Py_VISIT(w->callback);
    Py_VISIT(w->own);
    Py_VISIT(w->make_room);
    Py_VISIT(w->unequal);
    Py_VISIT(w->children);
    Py_VISIT(w->ordered_types);
    Py_VISIT(Py_TYPE((PyObject *)w));
    return 0;
}

static void dealloc(Writer *w) {
    PyObject_GC_UnTrack(w);
    drop_array(&w->values);
    drop_array(&w->length);
    drop_array(&w->node_count);
    drop_array(&w->target_count);
    drop_array(&w->edge_count);
    drop_array(&w->start);
    drop_array(&w->cursor);
    Py_XDECREF(w->own);
    Py_XDECREF(w->make_room);
    Py_XDECREF(w->unequal);
    Py_XDECREF(w->callback);
    Py_XDECREF(w->known_dtype);
    Py_XDECREF(w->keys);
    Py_XDECREF(w->children);
    Py_XDECREF(w->ordered_types);
    free_instance((PyObject *)w);
}

static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {Py_tp_traverse, traverse}, {0, NULL}};
static PyType_Spec spec = {"rlbuffers.native.Writer", sizeof(Writer), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
static PyMethodDef functions[] = {
    {"array_writer", array_writer, METH_VARARGS, NULL},
    {"heap_writer", heap_writer, METH_VARARGS, NULL},
    {"link_checker", link_checker, METH_VARARGS, NULL},
    {"record_writer", record_writer, METH_VARARGS, NULL},
    {NULL},
};

static int heads_are_known(PyObject *numpy) {
    Py_buffer view = {0};
    PyObject *array = PyObject_CallMethod(numpy, "zeros", "(ii)s", 2, 3, "int32");
    PyObject *dtype = array ? PyObject_GetAttr(array, dtype_name) : NULL;
    const ArrayHead *head = (ArrayHead *)array;
    int known = dtype && PyObject_GetBuffer(array, &view, PyBUF_STRIDES) == 0 && head->data == view.buf &&
                head->ndim == 2 && head->dtype == dtype && head->shape[1] == 3 && head->strides[0] == 12 &&
                head->flags & WRITABLE_FLAG;
    drop_array(&view);
    Py_XDECREF(dtype);
    Py_XDECREF(array);
    PyErr_Clear();
    return known;
}

int add_writers(PyObject *module) {
    PyObject *numpy = PyImport_ImportModule("numpy");
    if (!numpy) return -1;
    ndarray_type = PyObject_GetAttrString(numpy, "ndarray");
    scalar_type = ndarray_type ? PyObject_GetAttrString(numpy, "generic") : NULL;
    dtype_name = scalar_type ? PyUnicode_InternFromString("dtype") : NULL;
    read_heads = dtype_name && heads_are_known(numpy);
    Py_DECREF(numpy);
    if (!dtype_name) return -1;
    if (!(writer_type = PyType_FromSpec(&spec))) return -1;
    return PyModule_AddFunctions(module, functions);
}
