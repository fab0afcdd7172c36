/* Waiting between processes, on counters in shared memory. The twins document the arguments. */
#include "kernels.h"

#ifdef _WIN32

int add_flags(PyObject *module) { return 0; } /* the twins serve */

#else

#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>
#if defined(__linux__) && !defined(RLBUFFERS_NO_FUTEX) /* scripts/sanitize tests the other way too */
#define HAS_FUTEX
#include <linux/futex.h>
#include <sys/syscall.h>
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
#ifdef HAS_FUTEX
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
#ifdef HAS_FUTEX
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

static struct {
    int sentinel;
    pid_t starter;
} parent;

static void *await_parent(void *unused) {
    struct pollfd end = {parent.sentinel, POLLIN, 0};
    while ((!parent.starter || getppid() == parent.starter) && !(end.revents & POLLHUP)) {
        if (end.revents) end.fd = -1; /* the descriptor has been closed, or put to another use */
        end.revents = 0;
        poll(&end, 1, 1000);
    }
    poll(NULL, 0, 2000); /* the worker's own, gentler way goes first */
    kill(-getpid(), SIGKILL);
    return NULL;
}

/* end_with_parent(sentinel, caller): in a sampler's worker, which leads its process group, kill that group soon after
 * the process `caller` is gone. It has no twin, since its point is to work while an environment holds the GIL. */
static PyObject *end_with_parent(PyObject *module, PyObject *args) {
    int sentinel, caller;
    if (!PyArg_ParseTuple(args, "ii", &sentinel, &caller)) return NULL;
    if (sentinel <= 2 || getpgrp() != getpid()) return PyErr_Format(PyExc_ValueError, "this is no sampler's worker");
    parent.sentinel = sentinel;
    parent.starter = getppid() == caller ? caller : 0; /* a fork server's end does not matter */
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before); /* the thread inherits this, and so takes none of Python's signals */
    int error = pthread_create(&thread, NULL, await_parent, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) return PyErr_Format(PyExc_RuntimeError, "cannot start a thread: %s", strerror(error));
    pthread_detach(thread);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"post", post, METH_VARARGS, NULL},
    {"wait", wait_for, METH_VARARGS, NULL},
    {"end_with_parent", end_with_parent, METH_VARARGS, NULL},
    {NULL},
};

int add_flags(PyObject *module) { return PyModule_AddFunctions(module, functions); }

#endif
