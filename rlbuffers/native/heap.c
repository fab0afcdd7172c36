/* Moving the rows of a field with no maximum out of their heap, or into it. The twin documents the arguments. */
#include "kernels.h"

static int move_row(char *packed, const Py_buffer *segment, int is_ring, int64_t offset, int64_t size, int to_heap) {
    if (size > segment->len || (!is_ring && offset > segment->len - size)) return 0;
    offset %= segment->len;
    char *heap = segment->buf;
    int64_t first = size < segment->len - offset ? size : segment->len - offset;
    if (to_heap) {
        memmove(heap + offset, packed, first);
        memmove(heap, packed + first, size - first);
    } else {
        memmove(packed, heap + offset, first);
        memmove(packed + first, heap, size - first);
    }
    return 1;
}

static PyObject *move_spans(PyObject *module, PyObject *args) {
    PyObject *packed_array, *segment_list, *length_array, *start_array;
    Py_ssize_t column;
    int to_heap;
    if (!PyArg_ParseTuple(args, "OO!OOnp", &packed_array, &PyList_Type, &segment_list, &length_array, &start_array,
                          &column, &to_heap))
        return NULL;
    HELD(held);
    char *packed = take(&held, packed_array, !to_heap, 0, 0, ANY_COUNT);
    const int32_t *length = take(&held, length_array, 0, 'i', 4, ANY_COUNT);
    const int64_t *start = take(&held, start_array, 0, 'i', 8, ANY_COUNT);
    Py_ssize_t rows = elements(&held, 1), columns = rows ? elements(&held, 2) / rows : 0;
    Py_ssize_t count = PyList_Size(segment_list), taken = 0;
    Py_buffer *segments = PyMem_Calloc(count + 1, sizeof *segments);
    const char *problem = NULL;
    int failed = held.failed || (!segments && !PyErr_NoMemory());
    for (; !failed && taken < count && taken < PyList_Size(segment_list); taken++)
        failed = hold_array(PyList_GetItem(segment_list, taken), &segments[taken], to_heap, 'u', 1) < 0;
    if (!failed) {
        int64_t left = held.views[0].shape[0], entry_bytes = row_bytes(&held.views[0]);
        if (rows && (column < 0 || column >= columns)) problem = "there is no such column";
        for (Py_ssize_t i = 0; !problem && i < rows; i++) {
            int64_t entries = length[i], address = start[i * columns + column];
            if (entries < 0 || (left -= entries) < 0) break;
            int64_t size = entries * entry_bytes, number = count > 1 ? address >> OFFSET_BITS : 0;
            int64_t offset = count > 1 ? address & OFFSET_MASK : address;
            if (size && (address < 0 || number >= taken || !move_row(packed, &segments[number], count == 1, offset, size, to_heap)))
                problem = "a row lies outside its heap";
            packed += size;
        }
        for (Py_ssize_t i = 0; i < rows; i++) left |= length[i] < 0;
        if (left && !problem) problem = "the rows' lengths do not add up to the packed array's";
    }
    while (taken) drop_array(&segments[--taken]);
    PyMem_Free(segments);
    drop_all(&held);
    if (problem) PyErr_SetString(PyExc_ValueError, problem);
    return failed || problem ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {{"move_spans", move_spans, METH_VARARGS, NULL}, {NULL}};

int add_heap(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}
