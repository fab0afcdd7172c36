/* Waiting between processes, on counters in shared memory. twins.py documents the arguments. */
#include "kernels.h"

#ifdef _WIN32

int add_flags(PyObject *module) { return 0; } /* the twins serve */

#else

#include <limits.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

typedef struct {
    atomic_int value, sleepers;
    char rest_of_cache_line[56];
} Flag;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* The sleeper announces itself and then reads the value; the poster writes the value and then looks for
 * sleepers. All four accesses are sequentially consistent, so at least one side sees the other. */
static void sleep_on(Flag *flag, int target, double seconds) {
    atomic_fetch_add(&flag->sleepers, 1);
    int seen = atomic_load(&flag->value);
    if (seen < target) {
#ifdef __linux__
        struct timespec limit = {0, (long)(1e9 * (seconds < 0.5 ? seconds : 0.5))};
        syscall(SYS_futex, &flag->value, FUTEX_WAIT, seen, &limit, NULL, 0);
#else
        nanosleep(&(struct timespec){0, 50000}, NULL);
#endif
    }
    atomic_fetch_sub(&flag->sleepers, 1);
}

static int hold_flags(PyObject *array, Py_buffer *view) {
    if (hold_array(array, view, 1, 'i', 4) < 0) return -1;
    if (view->len % sizeof(Flag) == 0) return 0;
    PyBuffer_Release(view);
    PyErr_SetString(PyExc_ValueError, "flags must be an int32 array [n, 16]");
    return -1;
}

static PyObject *post(PyObject *module, PyObject *args) {
    PyObject *array;
    int value;
    Py_buffer view;
    if (!PyArg_ParseTuple(args, "Oi", &array, &value) || hold_flags(array, &view) < 0) return NULL;
    for (Flag *flag = view.buf, *end = flag + view.len / sizeof(Flag); flag < end; flag++) {
        atomic_store(&flag->value, value);
#ifdef __linux__
        if (atomic_load(&flag->sleepers)) syscall(SYS_futex, &flag->value, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
#endif
    }
    PyBuffer_Release(&view);
    Py_RETURN_NONE;
}

static PyObject *wait_for(PyObject *module, PyObject *args) {
    PyObject *array;
    int target;
    double spin, give_way, timeout;
    Py_buffer view;
    if (!PyArg_ParseTuple(args, "Oiddd", &array, &target, &spin, &give_way, &timeout) || hold_flags(array, &view) < 0)
        return NULL;
    Flag *flag = view.buf, *end = flag + view.len / sizeof(Flag);
    while (flag < end && atomic_load(&flag->value) >= target) flag++;
    if (flag < end) {
        Py_BEGIN_ALLOW_THREADS
        for (double start = now(); flag < end;) {
            if (atomic_load(&flag->value) >= target) {
                flag++;
                continue;
            }
            double waited = now() - start;
            if (!(waited < timeout)) break;
            if (waited < spin) relax();
            else if (waited < spin + give_way) sched_yield();
            else sleep_on(flag, target, timeout - waited);
        }
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&view);
    return PyBool_FromLong(flag == end);
}

static PyMethodDef functions[] = {{"post", post, METH_VARARGS, NULL}, {"wait", wait_for, METH_VARARGS, NULL}, {NULL}};

int add_flags(PyObject *module) { return PyModule_AddFunctions(module, functions); }

#endif
