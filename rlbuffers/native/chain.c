/* Episodes as chains of slots in a ring: linking, windows and n-step returns. twins/chain.py documents it all.
 * The links are shared memory, so no walk trusts them: each move goes one way, and stops at the span's edge. */
#include "kernels.h"

#include <stdlib.h>

enum { ENDED = 1, TERMINATED = 2, LOST = 4, IS_HELD = 8, DRAWABLE = 16, NO_SUCCESSOR = 32, IN_STREAM = 64 };
enum { NO_TAILS, ALL_TAILS, WHOLE_TAILS };
#define LAST_POSITION (1 << 30)
#define COUNT_SHIFT 7
#define COUNT_LIMIT (1 << 24)
#define COUNT_WRAP 14414400
#define TRIES 16
#define WALKS 64

typedef struct {
    int32_t back, next, position, flags;
} Link;

/* Where a step's key, and the first and last keys of its episode, are in a chain's `order`. */
typedef struct {
    uint32_t own, first, last;
} Place;

typedef struct {
    PyObject_HEAD
    Py_buffer links;
    PyObject *ranks, *masses; /* trees, or NULL */
    Ring ring;
    int frames, behind, ahead, stride, tails, across;
    int skipped;        /* NO_SUCCESSOR if the view passes over such steps, or else 0 */
    int64_t start, end; /* of the call in progress, which keeps the GIL */
    /* This process's index of ended episodes, which never change. `order` has their keys, one episode after another,
     * and `places` an entry for each slot. An entry is valid if `order` has its key there, below `used`. */
    int64_t *order, used;
    Place *places;
} Chain;

/* What a call has changed. The `keys` became `drawable`, or ceased to be, and the trees do not know that yet. */
typedef struct {
    int64_t keys[TREE_BLOCK];
    Py_ssize_t count, steps;
    int drawable;
} Changes;

#define CHANGES(name, now_drawable) Changes name; name.count = name.steps = 0, name.drawable = now_drawable

static PyObject *chain_type;

static void dealloc(Chain *c) {
    drop_array(&c->links);
    Py_XDECREF(c->ranks);
    Py_XDECREF(c->masses);
    PyMem_Free(c->order);
    PyMem_Free(c->places);
    free_instance((PyObject *)c);
}

static inline Link *at(Chain *c, int64_t key) { return (Link *)c->links.buf + ring_slot(&c->ring, key); }
static inline int inside(const Chain *c, int64_t key) { return key >= c->start && key < c->end; }

/* The slot before or after a key that is inside the span, in its episode, or -1. */
static inline int64_t previous(Chain *c, int64_t key) {
    int32_t back = at(c, key)->back;
    return back > 0 && key - back >= c->start ? key - back : -1;
}

static inline int64_t following(Chain *c, int64_t key) {
    int64_t gap = llabs(at(c, key)->next);
    return gap && key + gap < c->end && (!c->across || at(c, key + gap)->back == gap) ? key + gap : -1;
}

/* The step before or after, as the view sees them, or -1. */
static inline int64_t earlier(Chain *c, int64_t key) {
    do {
        int64_t before = previous(c, key);
        int64_t gap = before < 0 ? -1 : -1 - (int64_t)at(c, before)->position; /* negative unless that is a head */
        key = gap < 0 ? before : c->across && gap && key - gap >= c->start ? key - gap : -1;
    } while (key >= 0 && at(c, key)->flags & c->skipped);
    return key;
}

static inline int64_t later(Chain *c, int64_t key) {
    int64_t next = at(c, key)->next;
    while (next < 0 && key - next < c->end) key -= next, next = at(c, key)->next;
    return next > 0 && key + next < c->end ? key + next : -1;
}

static inline int is_step(Chain *c, int64_t key) {
    return inside(c, key) && (at(c, key)->flags & (IS_HELD | LOST | c->skipped)) == IS_HELD;
}

static inline int32_t stream_count(const Link *link) { return link->flags >> COUNT_SHIFT & (COUNT_LIMIT - 1); }
static inline int32_t view_position(Chain *c, const Link *link) { return c->across ? stream_count(link) : link->position; }

static inline int32_t next_count(const Chain *c, int32_t count) {
    return count + 1 < COUNT_LIMIT ? count + 1 : COUNT_LIMIT - COUNT_WRAP + (c->across ? COUNT_WRAP % c->stride : 0);
}

static int64_t walk_back(Chain *c, int64_t key, int64_t steps) {
    if (c->across)
        while (key >= 0 && steps-- > 0) key = earlier(c, key);
    else
        while (key >= 0 && steps-- > 0) key = previous(c, key);
    return key;
}

/* Whether every frame of the observation in a slot is still there. */
static int is_whole(Chain *c, int64_t key) {
    for (int i = 1; key >= 0 && i < c->frames && at(c, key)->back > 0; i++) key = previous(c, key);
    return key >= 0;
}

static int enter(Chain *c, int64_t start, int64_t end) {
    c->start = start;
    c->end = end;
    return check_span(start, end, c->ring.capacity);
}

static void update_trees(Chain *c, Changes *changes) {
    const double rank = changes->drawable;
    if (changes->count && c->ranks) set_masses(c->ranks, changes->keys, changes->count, &rank, 0, 1);
    if (changes->count && c->masses) set_masses(c->masses, changes->keys, changes->count, NULL, 0, rank ? 1 : -1);
    changes->count = 0;
}

static void note(Chain *c, Changes *changes, int64_t key) {
    changes->keys[changes->count++] = key;
    if (changes->count == TREE_BLOCK) update_trees(c, changes);
}

static PyObject *place_steps(Chain *c, PyObject *args) {
    PyObject *o[4];
    long long start, end;
    if (!PyArg_ParseTuple(args, "LLOOOO", &start, &end, o, o + 1, o + 2, o + 3)) return NULL;
    HELD(held);
    int64_t *keys = take(&held, o[0], 1, 'i', 8, ANY_COUNT);
    Py_ssize_t n = elements(&held, 0), added = 0, interrupted = 0;
    int32_t *heads = take(&held, o[1], 1, 'i', 4, n);
    const char *starts = take(&held, o[2], 0, 'b', 1, n);
    const int64_t *last_keys = take(&held, o[3], 0, 'i', 8, ANY_COUNT);
    Py_ssize_t width = elements(&held, 3);
    held.failed = held.failed || !enter(c, start, end);
    for (Py_ssize_t i = 0; !held.failed && i < n; i++) {
        int64_t last_key = i < width ? last_keys[i] : 0;
        int head = starts[i] || (i < width && !(last_key > 0 && inside(c, last_key) && is_whole(c, last_key)));
        interrupted += head && last_key > 0;
        added += heads[i] = head;
        keys[i] = end + i + added;
    }
    drop_all(&held);
    return held.failed ? NULL : Py_BuildValue("nn", added, interrupted);
}

static inline void put(Chain *c, int64_t key, int64_t back, int32_t position, int32_t flags) {
    if (inside(c, key)) *at(c, key) = (Link){(int32_t)(back < INT32_MAX ? back : INT32_MAX), 0, position, flags};
}

/* Write the links of one step and its heads, and advance its stream. Returns 0 with an error set if it cannot. */
static inline int link_step(Chain *c, int64_t key, int32_t heads, int flags, int64_t *last_key, int64_t *cursor) {
    int64_t slots = llabs(heads), position = *cursor & UINT32_MAX;
    int32_t count = *cursor >> 32 & (COUNT_LIMIT - 1);
    if (key < slots || key >= KEY_LIMIT || slots > c->frames || *last_key <= -KEY_LIMIT || position > INT32_MAX) {
        PyErr_SetString(PyExc_ValueError, "a key, a last key, a position or a count of heads is out of range");
        return 0;
    }
    int64_t gap = key - llabs(*last_key), stream_gap = !*last_key || gap < 0 ? 0 : gap < INT32_MAX ? gap : INT32_MAX;
    for (int64_t j = slots; j > 0; j--)
        put(c, key - j, j < slots ? 1 : heads < 0 ? -1 : 0, (int32_t)(j > 1 ? -1 : -1 - stream_gap), 0);
    put(c, key, slots ? 1 : gap, (int32_t)position, flags | IN_STREAM | count << COUNT_SHIFT);
    *last_key = flags ? -key : key;
    position = flags ? 0 : position + 1 - (position >= LAST_POSITION ? c->stride : 0);
    *cursor = (int64_t)(flags & c->skipped ? count : next_count(c, count)) << 32 | (uint32_t)position;
    return 1;
}

static inline int end_flags(int terminated, int truncated, int unknown) {
    return terminated ? ENDED | TERMINATED : unknown ? ENDED | NO_SUCCESSOR : truncated ? ENDED : 0;
}

static PyObject *link_steps(Chain *c, PyObject *args) {
    PyObject *o[8] = {[7] = Py_None};
    long long start, end;
    if (!PyArg_ParseTuple(args, "LLOOOOOOO|O", &start, &end, o, o + 1, o + 2, o + 3, o + 4, o + 5, o + 6, o + 7))
        return NULL;
    HELD(held);
    const int64_t *keys = take(&held, o[0], 0, 'i', 8, ANY_COUNT);
    Py_ssize_t n = elements(&held, 0);
    const int32_t *heads = take(&held, o[1], 0, 'i', 4, n);
    const char *terminated = take(&held, o[2], 0, 'b', 1, n), *truncated = take(&held, o[3], 0, 'b', 1, n);
    char *first = take(&held, o[4], 1, 'b', 1, n);
    int64_t *last_keys = take(&held, o[5], 1, 'i', 8, ANY_COUNT);
    Py_ssize_t width = elements(&held, 5);
    int64_t *positions = take(&held, o[6], 1, 'i', 8, width);
    const char *unknown = o[7] == Py_None ? NULL : take(&held, o[7], 0, 'b', 1, n);
    held.failed = held.failed || !enter(c, start, end);
    for (Py_ssize_t i = 0, b = 0; !held.failed && width && i < n; i++, b = b + 1 < width ? b + 1 : 0) {
        if (heads[i] && i >= width) positions[b] &= ~(int64_t)UINT32_MAX;
        first[i] = !(positions[b] & UINT32_MAX);
        int flags = end_flags(terminated[i], truncated[i], unknown && unknown[i]);
        held.failed = !link_step(c, keys[i], heads[i], flags, &last_keys[b], &positions[b]);
    }
    drop_all(&held);
    return held.failed ? NULL : Py_NewRef(Py_None);
}

static void admit(Chain *c, int64_t key, Changes *changes) {
    if (key < 0) return;
    Link *link = at(c, key);
    int32_t position = view_position(c, link);
    if ((link->flags & (IS_HELD | DRAWABLE)) != IS_HELD || position % c->stride) return;
    int64_t earliest = walk_back(c, key, position < c->behind ? position : c->behind);
    if (earliest < 0 || !(at(c, earliest)->flags & IS_HELD)) return;
    link->flags |= DRAWABLE;
    note(c, changes, key);
}

/* Link a step to the episode before it, if it follows the head `before`, and count it as the view does. */
static void join_stream(Chain *c, int64_t key, int64_t before, int sign) {
    int64_t gap = before < 0 ? 0 : -1 - (int64_t)at(c, before)->position;
    if (gap > 0 && key - gap >= c->start) at(c, key - gap)->next = (int32_t)(sign * gap);
    if ((before = earlier(c, key)) < 0) return;
    int32_t count = next_count(c, stream_count(at(c, before)));
    at(c, key)->flags = (at(c, key)->flags & ((1 << COUNT_SHIFT) - 1)) | (count & (COUNT_LIMIT - 1)) << COUNT_SHIFT;
}

static void settle_slot(Chain *c, int64_t key, Changes *changes) {
    Link *link = at(c, key);
    int64_t before = previous(c, key);
    int sign = link->flags & c->skipped ? -1 : 1;
    if (before >= 0) at(c, before)->next = (int32_t)(sign * (key - before));
    if (link->position < 0) return;
    if (!(link->flags & IS_HELD) && (link->flags & LOST || is_whole(c, before))) {
        link->flags |= IS_HELD;
        changes->steps++;
    }
    if (link->flags & LOST) return;
    if (c->across) join_stream(c, key, before, sign);
    if (sign < 0 && (key = earlier(c, key)) < 0) return; /* for the view, the step before ends the episode */
    int64_t position = view_position(c, at(c, key)), start = position - (c->ahead - 1);
    if (start >= 0 && start % c->stride == 0) admit(c, walk_back(c, key, c->ahead - 1), changes);
    if (!(link->flags & ENDED)) return;
    if (c->tails == WHOLE_TAILS && start < 0) admit(c, walk_back(c, key, position), changes);
    for (int i = 1; c->tails == ALL_TAILS && i < c->ahead && key >= 0; i++, key = walk_back(c, key, 1))
        admit(c, key, changes);
}

Py_ssize_t settle_from(PyObject *chain, int64_t key) {
    Chain *c = (Chain *)chain;
    CHANGES(changes, 1);
    for (; inside(c, key); key++) settle_slot(c, key, &changes);
    update_trees(c, &changes);
    return changes.steps;
}

static PyObject *settle(Chain *c, PyObject *args) {
    PyObject *key_array;
    long long start, end;
    if (!PyArg_ParseTuple(args, "LLO", &start, &end, &key_array)) return NULL;
    HELD(held);
    const int64_t *keys = take(&held, key_array, 0, 'i', 8, ANY_COUNT);
    held.failed = held.failed || !enter(c, start, end);
    CHANGES(changes, 1);
    for (Py_ssize_t i = 0, n = elements(&held, 0); i < n; i++) {
        int64_t key = keys[i];
        if (inside(c, key)) settle_slot(c, key, &changes);
    }
    update_trees(c, &changes);
    drop_all(&held);
    return held.failed ? NULL : PyLong_FromSsize_t(changes.steps);
}

int is_chain(PyObject *object) { return Py_IS_TYPE(object, (PyTypeObject *)chain_type); }

int link_next(PyObject *chain, int64_t key, int terminated, int truncated, int64_t *last_key, int64_t *position) {
    return link_step((Chain *)chain, key, *last_key < 0, end_flags(terminated, truncated, 0), last_key, position);
}

int enter_span(PyObject *chain, int64_t start, int64_t end) { return enter((Chain *)chain, start, end); }

double give_masses(PyObject *chain, const int64_t *keys, Py_ssize_t n, const double *masses, int step) {
    PyObject *tree = ((Chain *)chain)->masses;
    double highest = 0;
    for (Py_ssize_t i = 0; tree && i < n; i += TREE_BLOCK) {
        double mass = set_masses(tree, keys + i, n - i < TREE_BLOCK ? n - i : TREE_BLOCK, masses + i * step, step, -1);
        highest = mass > highest ? mass : highest;
    }
    return highest;
}

static inline int is_open_end(const Link *link) { return link->position >= 0 && !link->next && !(link->flags & ENDED); }

int has_open_end(PyObject *chain, int64_t from, int64_t to) {
    while (from < to && !is_open_end(at((Chain *)chain, from))) from++;
    return from < to;
}

Py_ssize_t evict_keys(PyObject *chain, int64_t new_start, int *last_keys) {
    Chain *c = (Chain *)chain;
    CHANGES(changes, 0);
    for (int64_t oldest = c->start; oldest < new_start && oldest < c->end; oldest++) {
        int64_t last = oldest;
        for (int64_t i = 0, key = oldest; key >= 0 && i <= c->frames; i++, key = following(c, key)) {
            Link *link = at(c, last = key);
            if (link->flags & DRAWABLE) note(c, &changes, key);
            changes.steps += (link->flags & IS_HELD) != 0;
            if (last_keys) *last_keys |= i < c->frames && is_open_end(link);
            link->flags &= ~(DRAWABLE | IS_HELD);
        }
        for (int i = 0; i < c->behind && (last = later(c, last)) >= 0 && view_position(c, at(c, last)) > i; i++) {
            if (at(c, last)->flags & DRAWABLE) note(c, &changes, last);
            at(c, last)->flags &= ~DRAWABLE;
        }
    }
    update_trees(c, &changes);
    return changes.steps;
}

static PyObject *evict(Chain *c, PyObject *args) {
    long long start, end, new_start;
    if (!PyArg_ParseTuple(args, "LLL", &start, &end, &new_start) || !enter(c, start, end)) return NULL;
    int last_keys = 0;
    Py_ssize_t lost = evict_keys((PyObject *)c, new_start, &last_keys);
    return Py_BuildValue("ni", lost, last_keys);
}

static PyObject *sift(Chain *c, PyObject *args) {
    PyObject *out_array, *key_array;
    long long start, end;
    int flag;
    if (!PyArg_ParseTuple(args, "LLOOi", &start, &end, &out_array, &key_array, &flag)) return NULL;
    HELD(held);
    int64_t *out = take(&held, out_array, 1, 'i', 8, ANY_COUNT);
    const int64_t *keys = take(&held, key_array, 0, 'i', 8, elements(&held, 0));
    held.failed = held.failed || !enter(c, start, end);
    for (Py_ssize_t i = 0, n = elements(&held, 0); i < n; i++) {
        int64_t key = keys[i];
        out[i] = inside(c, key) && (at(c, key)->flags & (flag | LOST)) == flag ? key : -1;
    }
    drop_all(&held);
    return held.failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *draw(Chain *c, PyObject *args) {
    PyObject *out_array;
    long long start, end;
    unsigned long long stream;
    if (!PyArg_ParseTuple(args, "LLOK", &start, &end, &out_array, &stream)) return NULL;
    HELD(held);
    int64_t *out = take(&held, out_array, 1, 'i', 8, ANY_COUNT), keys[256];
    Py_ssize_t n = elements(&held, 0), found = 0;
    held.failed = held.failed || !enter(c, start, end);
    for (int64_t place = 0; !held.failed && found < n && place < TRIES * ((int64_t)n + 4);) {
        int64_t count = TRIES * ((int64_t)n + 4) - place;
        count = count < n - found ? count : n - found;
        count = count < 256 ? count : 256;
        for (int i = 0; i < count; i++) {
            keys[i] = start + (int64_t)(random_unit(stream, place++) * (double)(end - start));
            PREFETCH(at(c, keys[i]));
        }
        for (int i = 0; i < count; i++) {
            out[found] = keys[i];
            found += (at(c, keys[i])->flags & DRAWABLE) != 0;
        }
    }
    drop_all(&held);
    return held.failed ? NULL : PyBool_FromLong(found == n);
}

/* A walk along a chain. `gap` is its last move's, and it is `steady` for as long as all its moves have been alike. */
typedef struct {
    int64_t key, slot, gap;
    int steady;
} Walk;

static inline int64_t slot_after(int64_t slot, int64_t gap, int64_t capacity) {
    return slot + gap < capacity ? slot + gap : slot + gap - capacity;
}

/* The span fits in the ring, so a move that stays inside it is less than a lap. */
static inline int may_move(const Walk *walk, int64_t gap, int64_t end) {
    return walk->key >= 0 && gap > 0 && walk->key + gap < end;
}

static ALWAYS_INLINE void prefetch_link(const Link *links, const Walk *walk, int64_t gap, int64_t end, int64_t size) {
    if (may_move(walk, gap, end)) PREFETCH(links + slot_after(walk->slot, gap, size));
}

/* Move `gap` keys on, or end the walk with the key -1. A negative gap leads to a step that is passed over. */
static inline void advance(Chain *c, Walk *walk, int64_t gap, int64_t end, int64_t capacity) {
    if (gap < 0 && walk->key >= 0) gap = later(c, walk->key) - walk->key;
    if (may_move(walk, gap, end))
        *walk = (Walk){walk->key + gap, slot_after(walk->slot, gap, capacity), gap, walk->steady && gap == walk->gap};
    else walk->key = -1;
}

/* Fill each row of `out` [rows, n] from the one before it. The columns advance together, so that their misses overlap.
 * A link names both its neighbours, so a walk that guesses the next gap right reads only every other link. */
static void follow_ahead(Chain *c, int64_t *out, Py_ssize_t rows, Py_ssize_t n) {
    /* In locals, since the compiler must assume that a store to `out` changes whatever `c` points to. */
    const Link *const links = c->links.buf;
    const int64_t end = c->end, capacity = c->ring.capacity;
    const int skipped = c->skipped;
    Walk walks[WALKS];
    for (Py_ssize_t from = 0; rows > 1 && from < n; from += WALKS, out += WALKS) {
        const Py_ssize_t count = n - from < WALKS ? n - from : WALKS;
        for (Py_ssize_t i = 0; i < count; i++) {
            int64_t key = inside(c, out[i]) ? out[i] : -1, slot = key < 0 ? 0 : ring_slot(&c->ring, key);
            walks[i] = (Walk){key, slot, links[slot].next, 1};
            prefetch_link(links, &walks[i], walks[i].gap, end, capacity);
        }
        for (Py_ssize_t row = 1; row < rows; row += 2)
            for (Py_ssize_t i = 0; i < count; i++) {
                Walk walk = walks[i];
                const Link *guess = walk.steady && may_move(&walk, walk.gap, end)
                                        ? links + slot_after(walk.slot, walk.gap, capacity) : NULL;
                if (guess && guess->back == walk.gap && !(guess->flags & skipped))
                    advance(c, &walk, walk.gap, end, capacity);
                else advance(c, &walk, links[walk.slot].next, end, capacity);
                out[row * n + i] = walk.key;
                if (row + 1 == rows) continue;
                advance(c, &walk, links[walk.slot].next, end, capacity);
                out[(row + 1) * n + i] = walk.key;
                prefetch_link(links, &walk, walk.gap, end, capacity);
                if (!walk.steady) PREFETCH(links + walk.slot);
                else if (row + 4 < rows) prefetch_link(links, &walk, 3 * walk.gap, end, capacity);
                walks[i] = walk;
            }
    }
}

static PyObject *follow(Chain *c, PyObject *args) {
    PyObject *out_array, *key_array;
    long long start, end;
    Py_ssize_t before;
    if (!PyArg_ParseTuple(args, "LLOOn", &start, &end, &out_array, &key_array, &before)) return NULL;
    HELD(held);
    int64_t *out = take(&held, out_array, 1, 'i', 8, ANY_COUNT);
    const int64_t *keys = take(&held, key_array, 0, 'i', 8, ANY_COUNT);
    Py_ssize_t n = elements(&held, 1), rows = n ? elements(&held, 0) / n : 0;
    held.failed = held.failed || !enter(c, start, end);
    if (!held.failed && n && (held.failed = before < 0 || before >= rows || rows * n != elements(&held, 0)))
        PyErr_SetString(PyExc_ValueError, "follow needs out [more than `before`, n] for keys [n]");
    int64_t signs = 0;
    if (!held.failed && n) {
        memmove(out + before * n, keys, n * sizeof *out);
        follow_ahead(c, out + before * n, rows - before, n);
        for (Py_ssize_t i = before * n - 1; i >= 0; i--) {
            int64_t key = out[i + n];
            key = inside(c, key) ? earlier(c, key) : -1;
            out[i] = key >= 0 && at(c, key)->flags & IS_HELD ? key : -1;
        }
        for (Py_ssize_t i = 0; i < n; i++) signs |= out[i] | out[(rows - 1) * n + i];
    }
    drop_all(&held);
    return held.failed ? NULL : PyBool_FromLong(signs >= 0);
}

static PyObject *lengths(Chain *c, PyObject *args) {
    PyObject *out_array, *key_array;
    long long start, end;
    if (!PyArg_ParseTuple(args, "LLOO", &start, &end, &out_array, &key_array)) return NULL;
    HELD(held);
    int64_t *out = take(&held, out_array, 1, 'i', 8, ANY_COUNT);
    const int64_t *keys = take(&held, key_array, 0, 'i', 8, elements(&held, 0));
    held.failed = held.failed || !enter(c, start, end);
    for (Py_ssize_t i = 0, n = elements(&held, 0); i < n; i++) {
        int64_t length = 0;
        for (int64_t key = keys[i]; inside(c, key); key = later(c, key)) length++;
        out[i] = length;
    }
    drop_all(&held);
    return held.failed ? NULL : Py_NewRef(Py_None);
}

static inline Place *indexed(Chain *c, int64_t key) {
    Place *place = c->used ? c->places + ring_slot(&c->ring, key) : NULL;
    return place && place->own < c->used && c->order[place->own] == key ? place : NULL;
}

/* Add the episode of `length` steps from `key` on to the index, which starts afresh when it is full. */
static void index_episode(Chain *c, int64_t key, int64_t length) {
    int64_t room = 2 * (int64_t)c->ring.capacity;
    if (!c->order) c->order = PyMem_Calloc(room, sizeof *c->order);
    if (!c->places) c->places = PyMem_Calloc(c->ring.capacity, sizeof *c->places);
    if (!c->order || !c->places || room > UINT32_MAX) return; /* walks give the same answers */
    if (c->used + length > room) c->used = 0; /* no episode is longer than the ring */
    uint32_t first = (uint32_t)c->used;
    for (; key >= 0 && c->used < first + length; key = later(c, key)) {
        c->places[ring_slot(&c->ring, key)] = (Place){(uint32_t)c->used, first, (uint32_t)(first + length - 1)};
        c->order[c->used++] = key;
    }
}

static PyObject *extents(Chain *c, PyObject *args) {
    PyObject *o[3];
    long long start, end;
    if (!PyArg_ParseTuple(args, "LLOOO", &start, &end, o, o + 1, o + 2)) return NULL;
    HELD(held);
    int64_t *preceding = take(&held, o[0], 1, 'i', 8, ANY_COUNT);
    int64_t *remaining = take(&held, o[1], 1, 'i', 8, elements(&held, 0));
    const int64_t *keys = take(&held, o[2], 0, 'i', 8, elements(&held, 0));
    held.failed = held.failed || !enter(c, start, end);
    for (Py_ssize_t i = 0, n = elements(&held, 0); i < n; i++) {
        int64_t key = keys[i], before = 0, after = 0;
        const Place *place = is_step(c, key) ? indexed(c, key) : NULL;
        if (place) {
            /* Eviction takes an episode's front, so a search finds its oldest step that is still held. */
            int64_t low = place->first, high = is_step(c, c->order[low]) ? low : place->own;
            while (low < high) {
                int64_t middle = (low + high) / 2;
                if (is_step(c, c->order[middle])) high = middle;
                else low = middle + 1;
            }
            before = place->own - low, after = (int64_t)place->last - place->own + 1;
        } else if (is_step(c, key)) {
            int64_t first = key, last = key;
            for (int64_t step = earlier(c, key); is_step(c, step); step = earlier(c, step)) first = step, before++;
            for (int64_t step = key; step >= 0; step = later(c, step)) last = step, after++;
            if (!c->across && (at(c, last)->flags & ENDED || at(c, last)->next < 0))
                index_episode(c, first, before + after);
        }
        preceding[i] = before, remaining[i] = after;
    }
    drop_all(&held);
    return held.failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *offset(Chain *c, PyObject *args) {
    PyObject *o[3];
    long long start, end;
    if (!PyArg_ParseTuple(args, "LLOOO", &start, &end, o, o + 1, o + 2)) return NULL;
    HELD(held);
    int64_t *out = take(&held, o[0], 1, 'i', 8, ANY_COUNT);
    const int64_t *keys = take(&held, o[1], 0, 'i', 8, elements(&held, 0));
    const int64_t *offsets = take(&held, o[2], 0, 'i', 8, elements(&held, 0));
    held.failed = held.failed || !enter(c, start, end);
    for (Py_ssize_t i = 0, n = elements(&held, 0); i < n; i++) {
        int64_t key = is_step(c, keys[i]) ? keys[i] : -1, steps = offsets[i];
        const Place *place = key < 0 ? NULL : indexed(c, key);
        if (place) {
            int64_t own = place->own;
            key = steps >= place->first - own && steps <= place->last - own ? c->order[own + steps] : -1;
        } else {
            for (int64_t j = 0; key >= 0 && j < steps; j++) key = later(c, key);
            for (int64_t j = 0; key >= 0 && j > steps; j--) key = earlier(c, key);
        }
        out[i] = steps < 0 && !is_step(c, key) ? -1 : key;
    }
    drop_all(&held);
    return held.failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *frames(Chain *c, PyObject *args) {
    PyObject *out_array, *key_array;
    long long start, end;
    int successors;
    if (!PyArg_ParseTuple(args, "LLOOp", &start, &end, &out_array, &key_array, &successors)) return NULL;
    HELD(held);
    const int64_t *keys = take(&held, key_array, 0, 'i', 8, ANY_COUNT);
    Py_ssize_t n = elements(&held, 0);
    int64_t *out = take(&held, out_array, 1, 'i', 8, n <= PY_SSIZE_T_MAX / c->frames ? n * c->frames : -2);
    held.failed = held.failed || !enter(c, start, end);
    for (Py_ssize_t i = 0; !held.failed && i < n; i++) {
        if (i + 16 < n && keys[i + 16] >= 0) PREFETCH(at(c, keys[i + 16]));
        int64_t key = keys[i];
        key = !inside(c, key) ? -1 : successors ? key : previous(c, key);
        int whole = key >= 0;
        for (Py_ssize_t j = c->frames - 1; j >= 0; j--) {
            out[i * c->frames + j] = key;
            int32_t back = j && key >= 0 ? at(c, key)->back : 0;
            if (back) key = previous(c, key);
            whole &= key >= 0 || back <= 0;
        }
        for (Py_ssize_t j = 0; !whole && j < c->frames; j++) out[i * c->frames + j] = -1;
    }
    drop_all(&held);
    return held.failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *single_steps(Chain *c, PyObject *args) {
    PyObject *o[3];
    long long start, end;
    double gamma;
    if (!PyArg_ParseTuple(args, "LLOOOd", &start, &end, o, o + 1, o + 2, &gamma)) return NULL;
    HELD(held);
    int64_t *origins = take(&held, o[0], 1, 'i', 8, ANY_COUNT);
    Py_ssize_t n = elements(&held, 0);
    float *discounts = take(&held, o[1], 1, 'f', 4, n);
    const int64_t *keys = take(&held, o[2], 0, 'i', 8, n);
    held.failed = held.failed || !enter(c, start, end);
    const Link *const links = c->links.buf;
    const float choices[2] = {(float)gamma, 0};
    Ring ring = c->ring;
    for (Py_ssize_t i = 0, count = held.failed ? 0 : n; i < count; i++) {
        int64_t key = keys[i];
        Link link = key >= start && key < end ? links[ring_slot(&ring, key)] : (Link){0};
        origins[i] = link.back > 0 && key - link.back >= start ? key - link.back : -1;
        discounts[i] = choices[(link.flags & TERMINATED) != 0];
    }
    drop_all(&held);
    return held.failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *returns(Chain *c, PyObject *args) {
    PyObject *o[5];
    double gamma;
    if (!PyArg_ParseTuple(args, "OOOOOd", o, o + 1, o + 2, o + 3, o + 4, &gamma)) return NULL;
    HELD(held);
    int64_t *last = take(&held, o[0], 1, 'i', 8, ANY_COUNT);
    Py_ssize_t n = elements(&held, 0);
    float *discounts = take(&held, o[1], 1, 'f', 4, n);
    char *sums = take(&held, o[2], 1, 0, 0, ANY_COUNT);
    const int64_t *steps = take(&held, o[3], 0, 'i', 8, ANY_COUNT);
    Py_ssize_t size = held.failed ? 4 : held.views[2].itemsize;
    const char *rewards = take(&held, o[4], 0, 'f', size == 8 ? 8 : 4, ANY_COUNT);
    Py_ssize_t width = n ? elements(&held, 2) / n : 0, depth = n ? elements(&held, 3) / n : 0;
    if (!held.failed && (held.failed = (size != 4 && size != 8) || element_kind(&held.views[2]) != 'f' ||
                                       (double)depth * n * width > (double)elements(&held, 4)))
        PyErr_SetString(PyExc_ValueError, "returns needs sums [n, ...], steps [k, n] and rewards [k, n, ...]");
    for (Py_ssize_t i = 0; !held.failed && depth && i < n; i++) {
        Py_ssize_t count = 1;
        double discount = gamma;
        for (; count < depth && steps[count * n + i] >= 0; count++) discount *= gamma;
        int64_t key = last[i] = steps[(count - 1) * n + i];
        discounts[i] = at(c, key)->flags & TERMINATED ? 0 : (float)discount;
        for (Py_ssize_t cell = i * width; cell < (i + 1) * width; cell++) {
            double sum = 0, factor = 1;
            for (Py_ssize_t j = 0, from = cell; j < count; j++, from += n * width, factor *= gamma)
                sum += factor * (size == 8 ? ((const double *)rewards)[from] : ((const float *)rewards)[from]);
            float narrow = (float)sum;
            if (size == 8) memcpy(sums + 8 * cell, &sum, 8);
            else memcpy(sums + 4 * cell, &narrow, 4);
        }
    }
    drop_all(&held);
    return held.failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *step_chain(PyObject *module, PyObject *args) {
    PyObject *links, *ranks = Py_None, *masses = Py_None;
    Chain *c = (Chain *)PyType_GenericAlloc((PyTypeObject *)chain_type, 0);
    if (!c) return NULL;
    if (!PyArg_ParseTuple(args, "Oiiiii|OOpp", &links, &c->frames, &c->behind, &c->ahead, &c->stride, &c->tails,
                          &ranks, &masses, &c->skipped, &c->across) ||
        hold_array(links, &c->links, 1, 'i', 4) < 0)
        Py_CLEAR(c);
    else if (!(c->ring.capacity = c->links.len / sizeof(Link)) || c->frames < 1 || c->behind < 0 || c->ahead < 1 ||
             c->stride < 1 || !(ranks == Py_None || is_tree(ranks)) || !(masses == Py_None || is_tree(masses))) {
        PyErr_SetString(PyExc_ValueError, "step_chain needs links [N, 4], positive sizes, and trees or None");
        Py_CLEAR(c);
    } else {
        c->skipped = c->skipped ? NO_SUCCESSOR : 0;
        c->ranks = ranks == Py_None ? NULL : Py_NewRef(ranks);
        c->masses = masses == Py_None ? NULL : Py_NewRef(masses);
    }
    return (PyObject *)c;
}

static PyMethodDef methods[] = {
    {"place", (PyCFunction)place_steps, METH_VARARGS, NULL},
    {"link", (PyCFunction)link_steps, METH_VARARGS, NULL},
    {"settle", (PyCFunction)settle, METH_VARARGS, NULL},
    {"evict", (PyCFunction)evict, METH_VARARGS, NULL},
    {"sift", (PyCFunction)sift, METH_VARARGS, NULL},
    {"draw", (PyCFunction)draw, METH_VARARGS, NULL},
    {"follow", (PyCFunction)follow, METH_VARARGS, NULL},
    {"lengths", (PyCFunction)lengths, METH_VARARGS, NULL},
    {"extents", (PyCFunction)extents, METH_VARARGS, NULL},
    {"offset", (PyCFunction)offset, METH_VARARGS, NULL},
    {"frames", (PyCFunction)frames, METH_VARARGS, NULL},
    {"single_steps", (PyCFunction)single_steps, METH_VARARGS, NULL},
    {"returns", (PyCFunction)returns, METH_VARARGS, NULL},
    {NULL},
};
static PyMethodDef functions[] = {{"step_chain", step_chain, METH_VARARGS, NULL}, {NULL}};

int add_chain(PyObject *module) {
    return add_type(module, &chain_type, "rlbuffers.native.StepChain", sizeof(Chain), dealloc, methods, functions);
}
