/* Stands in for libcuda.so.1 under the real cuda-bindings, and for the runtime calls under the real CuPy pool.
 * Device memory is host memory. No kernel can run. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <glob.h>
#include <sys/mman.h>
#include "state.h"

enum { INVALID_VALUE = 1, NOT_INITIALIZED = 3, NOT_FOUND = 500, MAX_BLOCKS = 1 << 16, THREADS = 132 * 2048 };
static const u64 CONTEXT = 500ull << 20;
static int resolved_in, count = -1, rows[MAX_GPUS], active[MAX_GPUS], blocks;
static u64 used[MAX_GPUS], stack_limit[MAX_GPUS];
static struct { u64 address, size; int device, managed; } block[MAX_BLOCKS];
static __thread int stack[16], depth;
#define CURRENT stack[depth]

/* The checkpoint state is a file, so that another process can restore this one. */
enum { RUNNING, LOCKED, CHECKPOINTED, UNSUPPORTED_LIMIT = 215, ILLEGAL_STATE = 401, CAPTURE_UNSUPPORTED = 900 };
static void wait_until_running(void) {
    while (checkpoint_state(getpid()) != RUNNING) usleep(10000);
}

/* CUDA_VISIBLE_DEVICES here lists lines of the gpus file. */
static void initialize(void) {
    if (count >= 0) return;
    /* As the real driver does, once NVML has started too. */
    if (resolved_in && resolved_in != getpid()) abort();
    int total = load_gpus();
    char *visible = getenv("CUDA_VISIBLE_DEVICES");
    count = 0;
    if (!visible) while (count < total) rows[count] = count, count++;
    else for (char *row = strtok(strdup(visible), ","); row; row = strtok(NULL, ",")) rows[count++] = atoi(row);
}

static int publish(int device) {
    char name[64], draft[PATH], path[PATH];
    snprintf(name, sizeof name, "%d.%d", rows[device], getpid());
    FILE *file = fopen(state_path(draft, ".", name), "w");
    fprintf(file, "%llu", CONTEXT + used[device] + (stack_limit[device] - 1024) * THREADS);
    fclose(file);
    return rename(draft, state_path(path, "usage", name));
}

static void open_context(int device) {
    wait_until_running();
    initialize();
    if (!active[device]) active[device] = 1, stack_limit[device] = 1024, publish(device);
}

int cuGetProcAddress_v2(const char *name, void **function, int version, u64 flags, int *status) {
    if (!resolved_in) resolved_in = getpid();
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    if (status) *status = !*function;
    return 0;
}

int cuInit(unsigned flags) { initialize(); return 0; }
int cuDriverGetVersion(int *version) { u64 set = 13000; read_number(".", "cuda_version", &set); *version = set; return 0; }
int cuDeviceGetCount(int *answer) { *answer = count; return count < 0 ? NOT_INITIALIZED : 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, gpus[rows[device]].name); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = attribute == 16 ? 132 : 2048; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) { *flags = 0; *is_active = active[device]; return 0; }
int cuDevicePrimaryCtxRetain(u64 *context, int device) { open_context(device); *context = device + 1; return 0; }
int cuDevicePrimaryCtxRelease(int device) { return 0; }
int cuCtxPushCurrent(u64 context) { stack[++depth] = context - 1; return 0; }
int cuCtxPopCurrent(u64 *context) { *context = stack[depth--] + 1; return 0; }
int cuCtxGetLimit(u64 *value, int limit) { MAY_FAIL(); *value = stack_limit[CURRENT]; return limit ? UNSUPPORTED_LIMIT : 0; }
int cuCtxSetLimit(int limit, u64 value) { MAY_FAIL(); stack_limit[CURRENT] = value; return publish(CURRENT); }

static u64 used_by_all(void) {
    char name[64], path[PATH];
    u64 size, total = 0;
    glob_t files;
    snprintf(name, sizeof name, "%d.*", rows[CURRENT]);
    glob(state_path(path, "usage", name), 0, NULL, &files);
    for (size_t n = 0; n < files.gl_pathc; n++)
        if (read_number("usage", basename(files.gl_pathv[n]), &size)) total += size;
    return globfree(&files), total;
}

int cuMemGetInfo(u64 *free, u64 *total) {
    wait_until_running();
    *total = gpus[rows[CURRENT]].total;
    *free = *total - (600ull << 20) - used_by_all();
    return 0;
}

static int captures;
int cuStreamCreate(u64 *stream, unsigned flags) { wait_until_running(); MAY_FAIL(); *stream = 16; return 0; }
int cuStreamBeginCapture(u64 stream, int mode) { MAY_FAIL(); captures++; return 0; }
int cuStreamEndCapture(u64 stream, u64 *graph) { captures--; *graph = 16; return 0; }
int cuStreamIsCapturing(u64 stream, int *status) { MAY_FAIL(); *status = 0; return 0; }
static __thread int capture_mode;
int cuThreadExchangeStreamCaptureMode(int *mode) { int old = capture_mode; capture_mode = *mode; *mode = old; return 0; }
int cuGraphDestroy(u64 graph) { return 0; }
int cuStreamDestroy(u64 stream) { return 0; }

int cuCtxSynchronize(void) {
    if (captures) return CAPTURE_UNSUPPORTED;
    if (checkpoint_state(getpid()) == CHECKPOINTED) abort();
    MAY_FAIL();
    return 0;
}

int cuDeviceGetUuid(unsigned char *bytes, int device) {
    for (char *digits = gpus[rows[device]].uuid + 4; *digits; digits += 2)
        sscanf(digits += *digits == '-', "%2hhx", bytes++);
    return 0;
}

int cuMemGetAddressRange(u64 *base, u64 *size, u64 address) {
    for (int n = 0; n < blocks; n++)
        if (address - block[n].address < block[n].size) return *base = block[n].address, *size = block[n].size, 0;
    return NOT_FOUND;
}

int cuPointerGetAttribute(void *value, int attribute, u64 address) { return INVALID_VALUE; }
int cuMemHostRegister(void *address, u64 size, unsigned flags) { wait_until_running(); MAY_FAIL(); return 0; }
int cuMemHostUnregister(void *address) { wait_until_running(); return 0; }
int cuMemHostGetDevicePointer(void **device, void *host, unsigned flags) { *device = host; return 0; }
int cuMemcpy(void *to, void *from, u64 size) { wait_until_running(); MAY_FAIL(); memcpy(to, from, size); return 0; }
int cuMemcpyDtoH(void *to, void *from, u64 size) { MAY_FAIL(); memcpy(to, from, size); return 0; }
int cuMemcpyHtoD(void *to, void *from, u64 size) { MAY_FAIL(); memcpy(to, from, size); return 0; }

int cuDevicePrimaryCtxReset(int device) {
    char name[64], path[PATH];
    MAY_FAIL();
    for (int n = blocks - 1; n >= 0; n--)
        if (block[n].device == device) munmap((void *)block[n].address, block[n].size), block[n] = block[--blocks];
    active[device] = used[device] = 0;
    snprintf(name, sizeof name, "%d.%d", rows[device], getpid());
    return unlink(state_path(path, "usage", name)), 0;
}

static int change_state(int pid, int from, int to, const char *old_folder, const char *new_folder) {
    char name[64], old_path[PATH], new_path[PATH];
    if (checkpoint_state(pid) != from) return ILLEGAL_STATE;
    for (int row = 0; old_folder && row < MAX_GPUS; row++) {
        snprintf(name, sizeof name, "%d.%d", row, pid);
        rename(state_path(old_path, old_folder, name), state_path(new_path, new_folder, name));
    }
    snprintf(name, sizeof name, "%d", pid);
    FILE *file = fopen(state_path(old_path, "parked", "draft"), "w");
    fprintf(file, "%d", to);
    fclose(file);
    return rename(old_path, state_path(new_path, "parked", name));
}

int cuCheckpointProcessGetState(int pid, int *state) { MAY_FAIL(); *state = checkpoint_state(pid); return 0; }
int cuCheckpointProcessLock(int pid, void *_) { MAY_FAIL(); return change_state(pid, RUNNING, LOCKED, NULL, NULL); }
int cuCheckpointProcessUnlock(int pid, void *_) { MAY_FAIL(); return change_state(pid, LOCKED, RUNNING, NULL, NULL); }

int cuCheckpointProcessCheckpoint(int pid, void *_) {
    MAY_FAIL();
    return change_state(pid, LOCKED, CHECKPOINTED, "usage", "parked");
}

int cuCheckpointProcessRestore(int pid, void *_) {
    MAY_FAIL();
    return change_state(pid, CHECKPOINTED, LOCKED, "parked", "usage");
}

/* What follows has the signatures of CuPy's own wrappers, which raise Python exceptions. */
extern void PyErr_SetObject(void *type, void *value);
extern void *PyLong_FromLong(long value);
void *runtime_error;

static u64 allocate(u64 size, int managed) {
    open_context(CURRENT);
    if ((600ull << 20) + CONTEXT + used[CURRENT] + size > gpus[rows[CURRENT]].total) {
        PyErr_SetObject(runtime_error, PyLong_FromLong(2));
        return 0;
    }
    u64 address = (u64)mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    block[blocks].address = address, block[blocks].size = size;
    block[blocks].device = CURRENT, block[blocks++].managed = managed;
    used[CURRENT] += managed ? 0 : size;
    publish(CURRENT);
    return address;
}

extern void *_Py_NoneStruct;
extern void Py_IncRef(void *object);
static void *none(void) { Py_IncRef(&_Py_NoneStruct); return &_Py_NoneStruct; }

u64 runtime_malloc(u64 size) { return allocate(size, 0); }
u64 runtime_mallocManaged(u64 size) { return allocate(size, 1); }
u64 runtime_hostAlloc(u64 size) { open_context(CURRENT); return (u64)malloc(size); }
void *runtime_freeHost(void *address) { free(address); return none(); }
int runtime_getDevice(void) { initialize(); return CURRENT; }
int runtime_getDeviceCount(void) { initialize(); return count; }
/* Since CUDA 12, choosing a device creates its context. */
void *runtime_setDevice(int device) { open_context(CURRENT = device); return none(); }

void *runtime_free(u64 address) {
    wait_until_running();
    for (int n = 0; n < blocks; n++)
        if (block[n].address == address) {
            munmap((void *)address, block[n].size);
            used[block[n].device] -= block[n].managed ? 0 : block[n].size;
            publish(block[n].device);
            block[n] = block[--blocks];
            break;
        }
    return none();
}
