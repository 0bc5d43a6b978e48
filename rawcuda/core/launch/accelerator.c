// Launch stubs in C. They do what python_stub.py does, and accelerator.py says what they are given.
//
// A stub recognises arguments that are plainly right, packs them, and calls the function pointer that ctypes
// resolved. It has no rules of its own, and it raises no error of its own: on anything else it calls the general
// path. This file uses only Python's limited API, includes no CUDA header, and links to no CUDA library.

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <structmember.h>

#include <math.h>
#include <stdint.h>
#include <string.h>

enum { INTERFACE_VERSION = 2, MAX_SLOTS = 256, MAX_BYTES = 4096, MAX_ADAPTERS = 4, MAX_STEPS = 4 };
enum { STREAM_LEGACY = 1 };
enum { OPTION_COUNT = 8 };  // This is the number of fields of `LaunchOptions`.

// These are the values of `Encoding` in parameters.py.
enum { ENCODING_NONE, ENCODING_INTEGER, ENCODING_FLOAT };

// The steps of a launch return one of these. UNUSUAL may leave an exception set.
typedef enum { UNUSUAL = -1, NOT_THIS_KIND = 0, PACKED = 1 } Outcome;

// This has the layout of the driver's CUlaunchConfig.
typedef struct {
    unsigned sizes[7];
    void *stream;
    void *attributes;
    unsigned attribute_count;
} Config;

// These have the layouts of DLPack's DLTensor and DLPackExchangeAPI.
typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint32_t dtype;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} Tensor;

typedef struct {
    uint32_t major, minor;
    void *unused[4];
    int (*describe)(PyObject *array, Tensor *out);
    int (*current_stream)(int32_t device_type, int32_t device_id, void **out);
} ExchangeTable;

// The objects in `Probe`, `Library` and `Slot` are borrowed from tuples that the stub holds.
typedef struct {
    int step_count, is_call[MAX_STEPS];
    PyObject *name[MAX_STEPS];
} Probe;

typedef struct {
    PyObject *adapter, *array_types;
    Probe address, dtype, device, is_contiguous, is_lazy;
    int device_type, has_asked_for_table;
    const ExchangeTable *table;
} Library;

typedef struct {
    int encoding, offset, nbytes, takes_pointers;
    long long lowest, highest;
    PyObject *plain_types, *type_keys, *strided_type_keys, *address_masks;
    // These were seen last. Each is a member of a set from which nothing is ever removed.
    PyObject *usual_key, *usual_type;
    Library *usual_library;  // This is the library of `usual_type`, or null if that is a type of buffer.
    uint32_t usual_dtype;  // This is the DLPack dtype that was accepted last, or 0.
    uint64_t usual_mask;
} Slot;

// A stub holds these attributes of its plan.
#define PLAN_OBJECTS(X)                                                                                            \
    X(slots) X(adapters) X(signature) X(module) X(own_stream) X(busy) X(captures) X(callback_threads)              \
    X(buffer_types) X(configs) X(configure) X(convert) X(resolve) X(submit) X(try_call) X(retry_or_raise)          \
    X(mark_busy) X(track_current) X(is_alive) X(option_names) X(option_defaults)
#define ALL_OBJECTS(X) PLAN_OBJECTS(X) X(name) X(general) X(own_handle) X(config) X(target) X(config_key)
#define DECLARE(name) PyObject *name;

typedef struct {
    PyObject_HEAD
    ALL_OBJECTS(DECLARE)
    // For a prepared stub, `config` and `target` are fixed. For a one-shot stub, `config` is the one that was used
    // last, and `config_key` has its options. `packed_config` always belongs to `config`.
    Config packed_config;
    int is_strided, ordinal;
    // These are borrowed from `option_names`, `option_defaults` and `config_key`.
    PyObject *option_name[OPTION_COUNT], *option_default[OPTION_COUNT], *config_option[OPTION_COUNT];
    void *function, *context;
    unsigned long long context_id;
    // These are null if the driver is written in Python.
    int (*launch_kernel)(const Config *, void *function, void **arguments, void **extra);
    int (*get_context_id)(void *context, unsigned long long *id);
    Py_ssize_t slot_count, library_count;
    Slot *slot;
    Library library[MAX_ADAPTERS];
    PyMethodDef method;
} Stub;

// This is the state of one launch. It is on the stack, so any number of threads can use a stub at once.
typedef struct {
    uint64_t memory[MAX_BYTES / 8];
    void *table[MAX_SLOTS];
    PyObject *held[MAX_SLOTS + 8];  // While these live, another thread's close() frees nothing.
    int held_count, is_strided;
    Library *library;
    PyObject *config, *target;
    Config packed_config;
} Call;

#define NAMES(X) X(stream) X(strided) X(current) X(handle) X(keepalive) X(packed) X(current_stream) X(exchange_table)
static struct { NAMES(DECLARE) } names;
static struct { Py_ssize_t resource, address, type_key, keepalive; } offsets;
static PyObject *stub_type;

// Returns a borrowed reference to what is in one of the __slots__ of an object, or None if it is not set.
static inline PyObject *member(PyObject *object, Py_ssize_t offset) {
    PyObject *value = *(PyObject **)((char *)object + offset);
    return value ? value : Py_None;
}

// Keeps a new reference until the launch is over, and returns it. It may be null.
static inline PyObject *hold(Call *call, PyObject *object) {
    if (object) call->held[call->held_count++] = object;
    return object;
}

// Follows the steps of one of an adapter's probes, and returns a new reference.
static PyObject *probe(const Probe *steps, PyObject *array) {
    PyObject *value = Py_NewRef(array);
    for (int i = 0; value && i < steps->step_count; i++) {
        PyObject *name = steps->name[i], *previous = value;
        value = steps->is_call[i] ? PyObject_CallMethodObjArgs(previous, name, NULL) : PyObject_GetAttr(previous, name);
        Py_DECREF(previous);
    }
    return value;
}

// Consumes a reference to an int or a bool. Returns -1 if there is none, or if it does not fit.
static long long take_integer(PyObject *value) {
    if (!value) return -1;
    long long integer = value == Py_True ? 1 : value == Py_False ? 0 : PyLong_AsLongLong(value);
    Py_DECREF(value);
    return integer;
}

static Outcome pack_buffer(Slot *slot, Call *call, PyObject *buffer, uint64_t *out) {
    PyObject *key = member(buffer, offsets.type_key), *allocation = member(buffer, offsets.resource);
    if (key != slot->usual_key) {
        if (PySet_Contains(slot->type_keys, key) == 1) slot->usual_key = key;
        else if (!call->is_strided || PySet_Contains(slot->strided_type_keys, key) != 1) return NOT_THIS_KIND;
    }
    PyObject *keepalive = member(allocation, offsets.keepalive);
    if (keepalive == Py_None) return NOT_THIS_KIND;
    hold(call, Py_NewRef(keepalive));
    *out = PyLong_AsUnsignedLongLong(member(buffer, offsets.address));
    return *out == (uint64_t)-1 ? UNUSUAL : PACKED;
}

static int is_contiguous(const Tensor *tensor) {
    int64_t step = 1;
    for (int axis = tensor->ndim - 1; tensor->strides && axis >= 0; axis--) {
        if (tensor->shape[axis] != 1 && tensor->strides[axis] != step) return 0;
        step *= tensor->shape[axis];
    }
    return 1;
}

// Returns the bits that must be zero in an array's address, or -1 if the slot has not accepted its dtype yet.
static long long address_mask(Stub *stub, Slot *slot, Library *library, PyObject *array) {
    PyObject *dtype = probe(&library->dtype, array);
    if (!dtype) return -1;
    PyObject *mask = PyDict_GetItemWithError(PyTuple_GetItem(slot->address_masks, library - stub->library), dtype);
    Py_DECREF(dtype);
    return take_integer(Py_XNewRef(mask));
}

// The library's arrays exist by now, so its adapter can say whether it has DLPack's table of C functions.
static int ask_for_exchange_table(Library *library) {
    PyObject *capsule = PyObject_CallMethodObjArgs(library->adapter, names.exchange_table, NULL);
    if (!capsule) return 0;
    library->has_asked_for_table = 1;
    if (PyCapsule_IsValid(capsule, "dlpack_exchange_api")) {
        // DLPack requires the table to live as long as the process.
        const ExchangeTable *table = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
        if (table->major == 1 && table->describe && table->current_stream) library->table = table;
    }
    Py_DECREF(capsule);
    return 1;
}

static Outcome pack_library_array(Stub *stub, Slot *slot, Call *call, Library *library, PyObject *array, uint64_t *out) {
    if (call->library && call->library != library) return UNUSUAL;
    call->library = library;
    if (!library->has_asked_for_table && !ask_for_exchange_table(library)) return UNUSUAL;
    long long mask;
    if (library->table) {
        Tensor tensor;
        if (library->table->describe(array, &tensor)) return UNUSUAL;
        if (tensor.device_type != library->device_type || tensor.device_id != stub->ordinal) return UNUSUAL;
        if (!call->is_strided && !is_contiguous(&tensor)) return UNUSUAL;
        *out = (uintptr_t)tensor.data + tensor.byte_offset;
        if (tensor.dtype != slot->usual_dtype) {
            if ((mask = address_mask(stub, slot, library, array)) < 0) return UNUSUAL;
            slot->usual_dtype = tensor.dtype;
            slot->usual_mask = (uint64_t)mask;
        }
        mask = (long long)slot->usual_mask;
    } else {
        long long address;
        if ((mask = address_mask(stub, slot, library, array)) < 0) return UNUSUAL;
        if (take_integer(probe(&library->device, array)) != stub->ordinal) return UNUSUAL;
        if (!call->is_strided && take_integer(probe(&library->is_contiguous, array)) != 1) return UNUSUAL;
        if ((address = take_integer(probe(&library->address, array))) < 0) return UNUSUAL;
        *out = (uint64_t)address;
    }
    if (*out & (uint64_t)mask) return UNUSUAL;
    return !library->is_lazy.step_count || take_integer(probe(&library->is_lazy, array)) == 0 ? PACKED : UNUSUAL;
}

static Outcome pack_pointer(Stub *stub, Slot *slot, Call *call, PyObject *value, uint64_t *out) {
    PyObject *type = (PyObject *)Py_TYPE(value);
    if (type != slot->usual_type) {
        Library *library = NULL;
        for (int i = 0; i < stub->library_count; i++)
            if (PySet_Contains(stub->library[i].array_types, type) == 1) library = &stub->library[i];
        if (!library && PySet_Contains(stub->buffer_types, type) != 1) {
            *out = 0;
            return value == Py_None ? PACKED : NOT_THIS_KIND;
        }
        slot->usual_type = type;
        slot->usual_library = library;
        slot->usual_dtype = 0;
    }
    if (slot->usual_library) return pack_library_array(stub, slot, call, slot->usual_library, value, out);
    return pack_buffer(slot, call, value, out);
}

// Each slot has at least 8 bytes, and CUDA's hosts are little-endian, so a narrow integer is stored as a wide one.
static Outcome pack_number(Slot *slot, PyObject *value, uint64_t *out) {
    int is_exact = PyLong_CheckExact(value) || (PyFloat_CheckExact(value) && slot->encoding == ENCODING_FLOAT);
    if (!is_exact && PySet_Contains(slot->plain_types, (PyObject *)Py_TYPE(value)) != 1) return NOT_THIS_KIND;
    if (slot->encoding == ENCODING_INTEGER) {
        int overflow;
        long long integer = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (integer == -1 && PyErr_Occurred()) return UNUSUAL;
        *out = (uint64_t)integer;
        return !overflow && slot->lowest <= integer && integer <= slot->highest ? PACKED : NOT_THIS_KIND;
    }
    double real = PyFloat_AsDouble(value);
    if (real == -1.0 && PyErr_Occurred()) return UNUSUAL;
    if (slot->nbytes == 8) {
        memcpy(out, &real, 8);
        return PACKED;
    }
    if (!(fabs(real) < 3.4e38)) return NOT_THIS_KIND;
    float narrow = (float)real;
    memcpy(out, &narrow, 4);
    return PACKED;
}

// Calls `ArgumentLayout.convert`. Its result begins with the bytes, and keeps what they point to alive.
static Outcome pack_converted(Stub *stub, Py_ssize_t index, Call *call, PyObject *value, uint64_t *out) {
    PyObject *strided = call->is_strided ? Py_True : Py_False;
    PyObject *converted = hold(call, PyObject_CallFunction(stub->convert, "nOO", index, value, strided));
    PyObject *data = converted ? PyTuple_GetItem(converted, 0) : NULL;
    if (!data || PyBytes_Size(data) != stub->slot[index].nbytes) return UNUSUAL;
    memcpy(out, PyBytes_AsString(data), (size_t)stub->slot[index].nbytes);
    return PACKED;
}

static Outcome pack_arguments(Stub *stub, Call *call, PyObject *const *arguments, Py_ssize_t count) {
    PyObject *keepalive = member(stub->module, offsets.keepalive);
    if (count != stub->slot_count || keepalive == Py_None) return UNUSUAL;
    if (PyDict_Size(stub->captures) || PySet_Size(stub->callback_threads)) return UNUSUAL;
    hold(call, Py_NewRef(keepalive));
    for (Py_ssize_t index = 0; index < count; index++) {
        Slot *slot = &stub->slot[index];
        PyObject *value = arguments[index];
        uint64_t *out = call->table[index] = &call->memory[slot->offset / 8];
        Outcome outcome = NOT_THIS_KIND;
        if (slot->takes_pointers && !PyLong_CheckExact(value)) outcome = pack_pointer(stub, slot, call, value, out);
        if (outcome == NOT_THIS_KIND && slot->encoding != ENCODING_NONE) outcome = pack_number(slot, value, out);
        if (outcome == NOT_THIS_KIND) outcome = pack_converted(stub, index, call, value, out);
        if (outcome == UNUSUAL) return UNUSUAL;
    }
    return PACKED;
}

// Returns a new reference to the handle of the library's current stream.
static PyObject *current_stream(Stub *stub, Library *library) {
    void *handle = NULL;
    if (library->table && library->device_type != 1) {  // An array in host memory has no stream to ask for.
        if (library->table->current_stream(library->device_type, stub->ordinal, &handle)) return NULL;
    } else {
        PyObject *ordinal = PyLong_FromLong(stub->ordinal);
        PyObject *found = ordinal ? PyObject_CallMethodObjArgs(library->adapter, names.current_stream, ordinal, NULL) : NULL;
        Py_XDECREF(ordinal);
        long long integer = take_integer(found);
        if (integer < 0) return NULL;
        handle = (void *)(uintptr_t)integer;
    }
    return PyLong_FromVoidPtr(handle ? handle : (void *)STREAM_LEGACY);
}

static PyObject *tuple_of(PyObject *const *items, Py_ssize_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; tuple && i < count; i++) PyTuple_SetItem(tuple, i, Py_NewRef(items[i]));
    return tuple;
}

// Calls the driver, and then sees to it that rawcuda's synchronous calls wait for the stream.
static PyObject *call_driver(Stub *stub, Call *call, PyObject *stream) {
    unsigned long long table = (uintptr_t)call->table;
    long long status;
    if (stub->launch_kernel) {
        call->packed_config.stream = PyLong_AsVoidPtr(stream);
        Py_BEGIN_ALLOW_THREADS
        status = stub->launch_kernel(&call->packed_config, stub->function, call->table, NULL);
        Py_END_ALLOW_THREADS
    } else {
        status = take_integer(PyObject_CallFunction(stub->try_call, "OOK", call->config, stream, table));
        if (PyErr_Occurred()) return NULL;
    }
    if (status && !hold(call, PyObject_CallFunction(stub->retry_or_raise, "LOOK", status, call->config, stream, table)))
        return NULL;
    if (PyDict_Contains(stub->busy, stream) == 1) Py_RETURN_NONE;
    if (call->library) return PyObject_CallFunctionObjArgs(stub->track_current, call->library->adapter, stream, NULL);
    return PyObject_CallFunctionObjArgs(stub->mark_busy, stream, NULL);
}

// Launches with packed arguments. Sets `*result` and returns PACKED, unless it finds the stream unusual.
static Outcome queue(Stub *stub, Call *call, PyObject *const *arguments, Py_ssize_t count, PyObject **result) {
    PyObject *target = call->target, *stream = stub->own_handle;
    if (target == Py_None && call->library) {
        if (!(stream = hold(call, current_stream(stub, call->library)))) return UNUSUAL;
    } else if (target != Py_None && (call->library || target != stub->own_stream)) {
        PyObject *keepalive = hold(call, PyObject_GetAttr(target, names.keepalive));
        if (!keepalive || !(stream = hold(call, PyObject_GetAttr(target, names.handle)))) return UNUSUAL;
        if (call->library || keepalive == Py_None) {
            PyObject *adapter = call->library ? call->library->adapter : Py_None;
            unsigned long long table = (uintptr_t)call->table;
            *result = PyObject_CallFunction(
                stub->submit, "OKOON", call->config, table, target, adapter, tuple_of(arguments, count));
            return PACKED;
        }
    }
    *result = call_driver(stub, call, stream);
    return PACKED;
}

static int read_config(PyObject *config, Config *out) {
    PyObject *packed = PyObject_GetAttr(config, names.packed);
    int fits = packed && PyBytes_Size(packed) == (Py_ssize_t)sizeof *out;
    if (fits) memcpy(out, PyBytes_AsString(packed), sizeof *out);
    Py_XDECREF(packed);
    return fits;
}

// Finds the configuration for the fields of a `LaunchOptions`.
static Outcome find_config(Stub *stub, Call *call, PyObject *const options[OPTION_COUNT]) {
    if (!memcmp(options, stub->config_option, sizeof stub->config_option)) {
        call->config = hold(call, Py_NewRef(stub->config));
        call->packed_config = stub->packed_config;
        return PACKED;
    }
    PyObject *key = hold(call, tuple_of(options, OPTION_COUNT));
    if (!key) return UNUSUAL;
    PyObject *cached = PyDict_GetItemWithError(stub->configs, key);
    if (!cached && PyErr_Occurred()) {  // A list cannot be a key, but it is a valid option.
        if (!PyErr_ExceptionMatches(PyExc_TypeError)) return UNUSUAL;
        PyErr_Clear();
    }
    call->config = hold(call, cached ? Py_NewRef(cached) : PyObject_CallObject(stub->configure, key));
    if (!call->config || call->config == Py_None || !read_config(call->config, &call->packed_config)) return UNUSUAL;
    if (cached) {
        PyObject *old_key = stub->config_key, *old_config = stub->config;
        stub->config_key = Py_NewRef(key);
        memcpy(stub->config_option, options, sizeof stub->config_option);
        stub->config = Py_NewRef(call->config);
        stub->packed_config = call->packed_config;
        Py_XDECREF(old_key);
        Py_XDECREF(old_config);
    }
    return PACKED;
}

// Reads the keyword arguments of a one-shot launch, and checks that the context has not been reset.
static Outcome read_options(Stub *stub, Call *call, PyObject *const *values, PyObject *keywords) {
    PyObject *options[OPTION_COUNT], *stream = Py_None, *strided = Py_False;
    memcpy(options, stub->option_default, sizeof options);
    for (Py_ssize_t i = 0, count = keywords ? PyTuple_Size(keywords) : 0; i < count; i++) {
        PyObject *name = PyTuple_GetItem(keywords, i);
        int field = 0;
        while (field < OPTION_COUNT && name != stub->option_name[field]) field++;
        if (field < OPTION_COUNT) options[field] = values[i];
        else if (name == names.stream) stream = values[i];
        else if (name == names.strided) strided = values[i];
        else return UNUSUAL;
    }
    if (strided != Py_True && strided != Py_False) return UNUSUAL;
    call->is_strided = strided == Py_True;

    unsigned long long id;
    if (stub->get_context_id ? stub->get_context_id(stub->context, &id) || id != stub->context_id
                             : take_integer(PyObject_CallNoArgs(stub->is_alive)) != 1)
        return UNUSUAL;
    if (stream == Py_None) call->target = stub->own_stream;
    else if (stream == names.current) call->target = Py_None;
    else if (!(call->target = hold(call, PyObject_CallFunctionObjArgs(stub->resolve, stream, NULL)))) return UNUSUAL;
    return find_config(stub, call, options);
}

static PyObject *call_general(Stub *stub, PyObject *const *arguments, Py_ssize_t count, PyObject *keywords) {
    // The general path words any error again. KeyboardInterrupt and its like must not be lost.
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    PyErr_Clear();
    PyObject *positional = tuple_of(arguments, count), *options = positional ? PyDict_New() : NULL;
    int failed = !options;
    for (Py_ssize_t i = 0; !failed && keywords && i < PyTuple_Size(keywords); i++)
        failed = PyDict_SetItem(options, PyTuple_GetItem(keywords, i), arguments[count + i]);
    PyObject *result = failed ? NULL : PyObject_Call(stub->general, positional, options);
    Py_XDECREF(positional);
    Py_XDECREF(options);
    return result;
}

static PyObject *launch(PyObject *self, PyObject *const *arguments, Py_ssize_t count, PyObject *keywords) {
    Stub *stub = (Stub *)self;
    Call call;
    call.held_count = 0;
    call.library = NULL;
    Outcome outcome = keywords ? UNUSUAL : PACKED;
    if (stub->target) {
        call.config = stub->config;
        call.packed_config = stub->packed_config;
        call.target = stub->target;
        call.is_strided = stub->is_strided;
    } else {
        outcome = read_options(stub, &call, arguments + count, keywords);
    }
    PyObject *result = NULL;
    if (outcome == PACKED) outcome = pack_arguments(stub, &call, arguments, count);
    if (outcome == PACKED) outcome = queue(stub, &call, arguments, count, &result);
    while (call.held_count) Py_DECREF(call.held[--call.held_count]);
    return outcome == PACKED ? result : call_general(stub, arguments, count, keywords);
}

static int read_number(PyObject *plan, const char *name, unsigned long long *out) {
    PyObject *value = PyObject_GetAttrString(plan, name);
    *out = value ? PyLong_AsUnsignedLongLong(value) : 0;
    Py_XDECREF(value);
    return !PyErr_Occurred();
}

static int read_probe(PyObject *steps, void *address) {
    Probe *out = address;
    if ((size_t)(out->step_count = (int)PyTuple_Size(steps)) > MAX_STEPS) {
        PyErr_SetString(PyExc_ValueError, "a probe has too many steps");
        return 0;
    }
    for (int i = 0; i < out->step_count; i++)
        if (!PyArg_ParseTuple(PyTuple_GetItem(steps, i), "Up", &out->name[i], &out->is_call[i])) return 0;
    return 1;
}

static int read_plan(Stub *stub, PyObject *plan) {
#define READ(name) if (!(stub->name = PyObject_GetAttrString(plan, #name))) return 0;
    PLAN_OBJECTS(READ)
    unsigned long long ordinal, function, context, launch_address, get_id_address;
    if (!(read_number(plan, "ordinal", &ordinal) && read_number(plan, "function", &function) &&
          read_number(plan, "context", &context) && read_number(plan, "context_id", &stub->context_id) &&
          read_number(plan, "launch_address", &launch_address) && read_number(plan, "get_id_address", &get_id_address) &&
          (stub->own_handle = PyObject_GetAttr(stub->own_stream, names.handle))))
        return 0;
    stub->ordinal = (int)ordinal;
    stub->function = (void *)(uintptr_t)function;
    stub->context = (void *)(uintptr_t)context;
    stub->launch_kernel = (int (*)(const Config *, void *, void **, void **))(uintptr_t)launch_address;
    stub->get_context_id = (int (*)(void *, unsigned long long *))(uintptr_t)get_id_address;
    for (int i = 0; i < OPTION_COUNT; i++) {
        if (!(stub->option_name[i] = PyTuple_GetItem(stub->option_names, i))) return 0;
        if (!(stub->option_default[i] = PyTuple_GetItem(stub->option_defaults, i))) return 0;
    }

    stub->slot_count = PyTuple_Size(stub->slots);
    stub->library_count = PyTuple_Size(stub->adapters);
    if ((size_t)stub->slot_count > MAX_SLOTS || (size_t)stub->library_count > MAX_ADAPTERS) {
        PyErr_SetString(PyExc_ValueError, "the plan has too many slots or adapters");
        return 0;
    }
    if (!(stub->slot = PyMem_Calloc((size_t)stub->slot_count + 1, sizeof(Slot)))) return PyErr_NoMemory() != NULL;
    for (Py_ssize_t i = 0; i < stub->slot_count; i++) {
        Slot *s = &stub->slot[i];
        if (!PyArg_ParseTuple(PyTuple_GetItem(stub->slots, i), "iiipLLOOOO", &s->encoding, &s->offset, &s->nbytes,
                              &s->takes_pointers, &s->lowest, &s->highest, &s->plain_types, &s->type_keys,
                              &s->strided_type_keys, &s->address_masks))
            return 0;
    }
    for (Py_ssize_t i = 0; i < stub->library_count; i++) {
        Library *l = &stub->library[i];
        if (!PyArg_ParseTuple(PyTuple_GetItem(stub->adapters, i), "OOiO&O&O&O&O&", &l->adapter, &l->array_types,
                              &l->device_type, read_probe, &l->address, read_probe, &l->dtype, read_probe, &l->device,
                              read_probe, &l->is_contiguous, read_probe, &l->is_lazy))
            return 0;
    }
    return 1;
}

// make_stub(plan, name, general, fixed) returns a stub. `fixed` is (config, target, strided), or None for one-shot.
static PyObject *make_stub(PyObject *module, PyObject *arguments) {
    PyObject *plan, *name, *general, *fixed, *config, *target, *function = NULL;
    if (!PyArg_ParseTuple(arguments, "OSOO", &plan, &name, &general, &fixed)) return NULL;
    Stub *stub = (Stub *)PyType_GenericAlloc((PyTypeObject *)stub_type, 0);
    if (!stub) return NULL;
    stub->name = Py_NewRef(name);
    stub->general = Py_NewRef(general);
    int is_ready = read_plan(stub, plan);
    if (is_ready && fixed != Py_None) {
        is_ready = PyArg_ParseTuple(fixed, "OOp", &config, &target, &stub->is_strided) &&
                   read_config(config, &stub->packed_config);
        stub->config = is_ready ? Py_NewRef(config) : NULL;
        stub->target = is_ready ? Py_NewRef(target) : NULL;
    }
    if (is_ready) {
        stub->method = (PyMethodDef){PyBytes_AsString(name), (PyCFunction)(void (*)(void))launch,
                                     METH_FASTCALL | METH_KEYWORDS, PyBytes_AsString(stub->signature)};
        function = PyCFunction_NewEx(&stub->method, (PyObject *)stub, NULL);
    }
    Py_DECREF(stub);
    (void)module;
    return function;
}

static int find_offset(PyObject *type, const char *name, Py_ssize_t *out) {
    for (PyMemberDef *m = PyType_GetSlot((PyTypeObject *)type, Py_tp_members); m && m->name; m++) {
        if (m->type == T_OBJECT_EX && !strcmp(m->name, name)) {
            *out = m->offset;
            return 1;
        }
    }
    PyErr_Format(PyExc_AttributeError, "%R has no slot %s", type, name);
    return 0;
}

// locate_slots(Closeable, Buffer, Resource) finds the __slots__ that the stubs read. Call it before make_stub.
static PyObject *locate_slots(PyObject *module, PyObject *arguments) {
    PyObject *closeable, *buffer, *resource;
    (void)module;
    if (PyArg_ParseTuple(arguments, "OOO", &closeable, &buffer, &resource) &&
        find_offset(closeable, "_resource", &offsets.resource) && find_offset(buffer, "_address", &offsets.address) &&
        find_offset(buffer, "_type_key", &offsets.type_key) && find_offset(resource, "keepalive", &offsets.keepalive))
        Py_RETURN_NONE;
    return NULL;
}

static int stub_traverse(Stub *stub, visitproc visit, void *arg) {
#define VISIT(name) Py_VISIT(stub->name);
    ALL_OBJECTS(VISIT)
    Py_VISIT(Py_TYPE((PyObject *)stub));
    return 0;
}

static void stub_dealloc(Stub *stub) {
    PyObject_GC_UnTrack(stub);
#define RELEASE(name) Py_XDECREF(stub->name);
    ALL_OBJECTS(RELEASE)
    PyMem_Free(stub->slot);
    PyObject_GC_Del(stub);
    Py_DECREF(stub_type);
}

static PyType_Slot stub_slots[] = {{Py_tp_traverse, stub_traverse}, {Py_tp_dealloc, stub_dealloc}, {0, NULL}};
static PyType_Spec stub_spec = {
    "rawcuda.Kernel", sizeof(Stub), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION, stub_slots,
};
static PyMethodDef functions[] = {
    {"make_stub", make_stub, METH_VARARGS, NULL},
    {"locate_slots", locate_slots, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_accelerator", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__accelerator(void) {
#define INTERN(name) if (!(names.name = PyUnicode_InternFromString(#name))) return NULL;
    NAMES(INTERN)
    if (!(stub_type = PyType_FromSpec(&stub_spec))) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntMacro(module, INTERFACE_VERSION) || PyModule_AddIntMacro(module, MAX_SLOTS) ||
                   PyModule_AddIntMacro(module, MAX_BYTES)))
        Py_CLEAR(module);
    return module;
}
