/* The state that both stand-in libraries share, in the folder that STANDIN_NVIDIA names.
 *
 *   gpus              one line for each card or MIG instance: index, MIG slot or -1, UUID, total bytes, name
 *   usage/ROW.PID     what a process holds on the GPU of that line
 *   fail/FUNCTION     an error code for that function to return
 *   hang/FUNCTION     the function waits for as long as this file is there
 *   parked/PID        the checkpoint state of a process, beside its usage while it is parked
 *   cuda_version      what the driver supports, as 13000
 *   pid_offset        added to each listed PID, as where a container is shown the host's
 *   process_bytes     listed in place of each process's figure
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long u64;
typedef struct { int index, slot; char uuid[64], name[64]; u64 total; } Gpu;
enum { MAX_GPUS = 32, PATH = 1024 };
static Gpu gpus[MAX_GPUS];

static char *state_path(char *path, const char *folder, const char *name) {
    snprintf(path, PATH, "%s/%s/%s", getenv("STANDIN_NVIDIA"), folder, name);
    return path;
}

static int read_number(const char *folder, const char *name, u64 *number) {
    char path[PATH];
    FILE *file = fopen(state_path(path, folder, name), "r");
    int found = file && fscanf(file, "%llu", number) == 1;
    if (file) fclose(file);
    return found;
}

static int load_gpus(void) {
    char path[PATH];
    int count = 0;
    FILE *file = fopen(state_path(path, ".", "gpus"), "r");
    for (Gpu *g = gpus; file && count < MAX_GPUS; g++, count++)
        if (fscanf(file, "%d %d %63s %llu %63[^\n]", &g->index, &g->slot, g->uuid, &g->total, g->name) != 5) break;
    if (file) fclose(file);
    return count;
}

static int checkpoint_state(int pid) {
    char name[16];
    u64 state = 0;
    snprintf(name, sizeof name, "%d", pid);
    read_number("parked", name, &state);
    return state;
}

/* NVML hangs in a parked process. */
#define MAY_FAIL() do { \
    u64 code; \
    while (read_number("hang", __func__, &code) || (__func__[0] == 'n' && checkpoint_state(getpid()))) usleep(10000); \
    if (read_number("fail", __func__, &code)) return code; \
} while (0)
