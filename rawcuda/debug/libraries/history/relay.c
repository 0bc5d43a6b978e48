// Carries CUPTI's callbacks to Python, without ever making a library's thread wait for the GIL for good.
//
// A callback that is written in Python needs the GIL. But libraries call the driver with their own locks held, and
// a thread that has the GIL may be waiting for such a lock. For example, torch.cuda.memory_allocated() waits for
// the lock that PyTorch holds while it allocates. So this callback only copies the call into a queue. The relay's
// own thread takes the GIL, reads the caller's Python stack, and runs the handler. The caller waits a short while
// for its stack to be read, and then goes on regardless.
//
// This file includes no CUDA header, and links to no CUDA library.

#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <execinfo.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// Every CPython exports this function, although the limited API does not declare it.
extern int PyGILState_Check(void);

enum { DOMAIN_DRIVER = 1, SITE_EXIT = 1, STATUS_NOT_READY = 600 };
enum { MAX_FUNCTIONS = 2048, MAX_BYTES = 256, MAX_NATIVE_FRAMES = 32, MAX_PYTHON_FRAMES = 64, POINTEES = 2 };
enum { STACK_TIMEOUT_MS = 50, FLUSH_TIMEOUT_MS = 5000 };

// These are the values of `Interest` in calls.py.
enum { FAILURES, ALL_CALLS, LAUNCHES };

// This has the layout of the start of CUpti_CallbackData. The data of a resource callback begins with a context.
typedef struct {
    int site;
    const char *function_name;
    void *const *parameters;
    const int *status;
    const char *symbol;
    void *context;
    uint32_t context_id;
} CallbackData;

// This says what to copy for one driver function. The pointees are what its first two parameters point to.
typedef struct {
    unsigned interest, parameter_bytes, pointee_bytes[POINTEES];
} Watch;

typedef struct Call {
    struct Call *next;
    unsigned domain, id, context_id;
    int status;
    void *context;
    unsigned long thread;
    Watch copied;
    char parameters[MAX_BYTES], pointees[POINTEES][MAX_BYTES];
    char *symbol;
    void *native[MAX_NATIVE_FRAMES];
    int native_count;
    PyObject *stack;
    // These two are set only while the caller waits for its stack to be read. `*is_read` ends that wait.
    PyThreadState *caller;
    bool *is_read;
} Call;

static Watch watches[MAX_FUNCTIONS];
static PyObject *handler;
static PyThreadState *main_thread;
static _Thread_local bool is_relay_thread;

// The mutex guards the variables below it. No thread waits for the GIL, or runs Python code, while it holds it.
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_work = PTHREAD_COND_INITIALIZER, has_progress = PTHREAD_COND_INITIALIZER;
static Call *first, **last = &first;
static uint64_t queued_count, handled_count;
static bool has_thread, is_stopped;

static struct timespec deadline_after(long milliseconds) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    long long nanoseconds = time.tv_nsec + milliseconds * 1000000LL;
    return (struct timespec){time.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
}

// Returns a list with the code, the globals and the line of each frame of a thread, the innermost first. It needs
// the GIL and never lets go of it, because it runs no Python code. For that, it holds off the garbage collector.
static PyObject *read_stack(PyThreadState *thread) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    int was_collecting = PyGC_Disable();
    PyObject *stack = PyList_New(0), *frame = (PyObject *)PyThreadState_GetFrame(thread);
    while (stack && frame && frame != Py_None && PyList_Size(stack) < MAX_PYTHON_FRAMES) {
        PyObject *entry = Py_BuildValue("NNi", PyFrame_GetCode((PyFrameObject *)frame),
                                        PyObject_GetAttrString(frame, "f_globals"),
                                        PyFrame_GetLineNumber((PyFrameObject *)frame));
        PyObject *outer = entry && !PyList_Append(stack, entry) ? PyObject_GetAttrString(frame, "f_back") : NULL;
        Py_XDECREF(entry);
        Py_DECREF(frame);
        frame = outer;
    }
    Py_XDECREF(frame);
    if (was_collecting) PyGC_Enable();
    PyErr_Restore(type, value, traceback);
    return stack;
}

// Takes all the queued calls, and lets their callers go on. It needs the GIL.
static Call *take_calls(void) {
    pthread_mutex_lock(&mutex);
    Call *calls = first;
    first = NULL, last = &first;
    for (Call *call = calls; call; call = call->next) {
        if (!call->is_read) continue;
        call->stack = call->caller ? read_stack(call->caller) : NULL;
        // A library's own thread, such as the one that runs PyTorch's backward pass, works for the main thread.
        if (!call->stack || !PyList_Size(call->stack)) {
            Py_XDECREF(call->stack);
            call->stack = main_thread ? read_stack(main_thread) : NULL;
        }
        *call->is_read = true;
    }
    pthread_cond_broadcast(&has_progress);
    pthread_mutex_unlock(&mutex);
    return calls;
}

static void handle(Call *call) {
    const Watch *copied = &call->copied;
    PyObject *result = PyObject_CallFunction(
        handler, "IIiKIky#(y#y#)yy#O", call->domain, call->id, call->status, (unsigned long long)call->context,
        call->context_id, call->thread, call->parameters, (Py_ssize_t)copied->parameter_bytes, call->pointees[0],
        (Py_ssize_t)copied->pointee_bytes[0], call->pointees[1], (Py_ssize_t)copied->pointee_bytes[1],
        call->symbol ? call->symbol : "", (char *)call->native, (Py_ssize_t)(call->native_count * sizeof(void *)),
        call->stack ? call->stack : Py_None);
    if (!result) PyErr_WriteUnraisable(handler);
    Py_XDECREF(result);
    Py_XDECREF(call->stack);
    free(call->symbol);
    free(call);
}

static void *relay_calls(void *Py_UNUSED(nothing)) {
    is_relay_thread = true;
    PyGILState_Ensure();
    for (;;) {
        uint64_t count = 0;
        for (Call *call = take_calls(), *next; call; call = next, count++) {
            next = call->next;
            handle(call);
        }
        Py_BEGIN_ALLOW_THREADS
        pthread_mutex_lock(&mutex);
        handled_count += count;
        pthread_cond_broadcast(&has_progress);
        while (!first) pthread_cond_wait(&has_work, &mutex);
        pthread_mutex_unlock(&mutex);
        Py_END_ALLOW_THREADS
    }
    return NULL;
}

// Starts the relay's thread, which takes no signal. It is started late, so that a process without CUDA can fork.
static bool start_thread(void) {
    pthread_t thread;
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    bool has_started = !pthread_create(&thread, NULL, relay_calls, NULL);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return has_started;
}

static void copy_driver_call(Call *call, const CallbackData *data, Watch watch) {
    call->status = *data->status, call->context = data->context, call->context_id = data->context_id;
    if (watch.interest == LAUNCHES && !call->status && data->symbol) call->symbol = strdup(data->symbol);
    if (!data->parameters) return;
    memcpy(call->parameters, data->parameters, call->copied.parameter_bytes = watch.parameter_bytes);
    for (int i = 0; i < POINTEES; i++) {
        if (watch.pointee_bytes[i] && data->parameters[i]) {
            memcpy(call->pointees[i], data->parameters[i], call->copied.pointee_bytes[i] = watch.pointee_bytes[i]);
        }
    }
}

// Queues a call. Unless its stack was read already, waits for the relay's thread to read it.
static void submit(Call *call, PyThreadState *caller) {
    bool is_read = call->stack;
    pthread_mutex_lock(&mutex);
    if (!is_stopped && (has_thread = has_thread || start_thread())) {
        if (!is_read) call->caller = caller, call->is_read = &is_read;
        *last = call, last = &call->next, queued_count++;
        pthread_cond_signal(&has_work);
        struct timespec deadline = deadline_after(STACK_TIMEOUT_MS);
        while (!is_read && !pthread_cond_timedwait(&has_progress, &mutex, &deadline)) continue;
        if (!is_read) call->is_read = NULL;  // The call is still in the queue, and goes without a stack.
    }
    pthread_mutex_unlock(&mutex);
}

static void on_callback(void *Py_UNUSED(user_data), unsigned domain, unsigned id, const void *data) {
    const CallbackData *driver = domain == DOMAIN_DRIVER ? data : NULL;
    Watch watch = driver && id < MAX_FUNCTIONS ? watches[id] : (Watch){0};
    if (is_relay_thread || (driver && (driver->site != SITE_EXIT || !driver->status))) return;
    bool has_failed = driver && *driver->status && *driver->status != STATUS_NOT_READY;
    if (driver && watch.interest == FAILURES && !has_failed) return;

    Call *call = calloc(1, sizeof(Call));
    if (!call) return;
    call->domain = domain, call->id = id, call->thread = (unsigned long)pthread_self();
    if (driver) copy_driver_call(call, driver, watch);
    else call->context = *(void *const *)data;
    if (has_failed || watch.interest != LAUNCHES) call->native_count = backtrace(call->native, MAX_NATIVE_FRAMES);
    PyThreadState *caller = PyGILState_GetThisThreadState();
    if (caller && PyGILState_Check()) call->stack = read_stack(caller);
    submit(call, caller);
}

static void forget_parent(void) {
    pthread_mutex_init(&mutex, NULL);
    pthread_cond_init(&has_work, NULL);
    pthread_cond_init(&has_progress, NULL);
    first = NULL, last = &first, queued_count = handled_count = 0, has_thread = false;
    main_thread = PyGILState_GetThisThreadState();
}

static PyObject *start(PyObject *Py_UNUSED(module), PyObject *function) {
    if (handler) return PyErr_Format(PyExc_RuntimeError, "the relay has been started already");
    handler = Py_NewRef(function), main_thread = PyThreadState_Get();
    void *frame;
    backtrace(&frame, 1);  // The first call loads a library, which a callback should not do.
    pthread_atfork(NULL, NULL, forget_parent);
    return PyLong_FromUnsignedLongLong((uintptr_t)on_callback);
}

static PyObject *watch(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned id;
    Watch new;
    unsigned *sizes = new.pointee_bytes;
    if (!PyArg_ParseTuple(arguments, "III(II)", &id, &new.interest, &new.parameter_bytes, sizes, sizes + 1)) return NULL;
    if (id >= MAX_FUNCTIONS || new.parameter_bytes > MAX_BYTES || sizes[0] > MAX_BYTES || sizes[1] > MAX_BYTES) {
        return PyErr_Format(PyExc_ValueError, "driver function %u is beyond the relay's limits", id);
    }
    watches[id] = new;
    Py_RETURN_NONE;
}

static PyObject *flush(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    Py_BEGIN_ALLOW_THREADS
    struct timespec deadline = deadline_after(FLUSH_TIMEOUT_MS);
    pthread_mutex_lock(&mutex);
    uint64_t wanted = is_relay_thread ? 0 : queued_count;
    while (handled_count < wanted && !pthread_cond_timedwait(&has_progress, &mutex, &deadline)) continue;
    pthread_mutex_unlock(&mutex);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *stop(PyObject *module, PyObject *nothing) {
    pthread_mutex_lock(&mutex);
    is_stopped = true;
    pthread_mutex_unlock(&mutex);
    return flush(module, nothing);
}

static PyMethodDef functions[] = {
    {"start", start, METH_O, "Take the handler, and return the address of the callback. Call it on the main thread."},
    {"watch", watch, METH_VARARGS, "Take a function's id, its interest, and the sizes of its parameters and pointees."},
    {"flush", flush, METH_NOARGS, "Wait until the handler has had every call that was made so far."},
    {"stop", stop, METH_NOARGS, "Flush, and ignore all later calls. Call it before the interpreter ends."},
    {0},
};

static struct PyModuleDef definition = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "_relay", .m_methods = functions};

PyMODINIT_FUNC PyInit__relay(void) { return PyModule_Create(&definition); }
