/* Stands in for libnvidia-ml.so.1 under the real pynvml. Beside the state in state.h, it reads:
 *
 *   nonsense/FUNCTION   a byte, with which that function fills its answer while it reports success
 */
#include <dirent.h>
#include <signal.h>
#include "state.h"

enum { NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, MAX_PROCESSES = 1024 };
typedef struct { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned version; u64 total, reserved, free, used; } MemoryV2;
static const u64 RESERVED = 600ull << 20;
static int rows;

#define MAY_BABBLE(answer, size) do { \
    u64 byte; \
    if (read_number("nonsense", __func__, &byte)) return memset(answer, byte, size), 0; \
} while (0)
#define MAY_GO_WRONG(answer, size) do { MAY_FAIL(); MAY_BABBLE(answer, size); } while (0)

static Gpu *find(int index, int slot) {
    for (int row = 0; row < rows; row++)
        if (gpus[row].index == index && gpus[row].slot == slot) return &gpus[row];
    return NULL;
}

static int is_partitioned(Gpu *gpu) { return gpu->slot < 0 && find(gpu->index, 0); }

static unsigned list_processes(Gpu *gpu, Process *found) {
    char path[PATH];
    unsigned count = 0, pid;
    int row;
    u64 bytes;
    DIR *folder = opendir(state_path(path, "usage", ""));
    for (struct dirent *entry; folder && count < MAX_PROCESSES && (entry = readdir(folder));)
        if (sscanf(entry->d_name, "%d.%u", &row, &pid) == 2 && &gpus[row] == gpu && !kill(pid, 0)
            && read_number("usage", entry->d_name, &bytes))
            found[count++] = (Process){pid, bytes, -1, -1};
    if (folder) closedir(folder);
    return count;
}

static u64 used_bytes(Gpu *gpu) {
    Process found[MAX_PROCESSES];
    u64 used = 0;
    for (unsigned n = list_processes(gpu, found); n--;) used += found[n].bytes;
    return used;
}

const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlInitWithFlags(unsigned flags) { MAY_FAIL(); rows = load_gpus(); return 0; }
int nvmlShutdown(void) { return 0; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    MAY_GO_WRONG(text, size - 1);
    strcpy(text, "580.00");
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    MAY_GO_WRONG(count, 4);
    for (*count = 0; find(*count, -1);) ++*count;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) { MAY_FAIL(); *gpu = find(index, -1); return 0; }
int nvmlDeviceGetUUID(Gpu *gpu, char *text, unsigned size) { MAY_GO_WRONG(text, 40); strcpy(text, gpu->uuid); return 0; }
int nvmlDeviceGetName(Gpu *gpu, char *text, unsigned size) { MAY_GO_WRONG(text, 40); strcpy(text, gpu->name); return 0; }
int nvmlDeviceGetMaxMigDeviceCount(Gpu *gpu, unsigned *count) { MAY_GO_WRONG(count, 4); *count = 7; return 0; }
int nvmlDeviceGetTemperature(Gpu *gpu, int sensor, unsigned *heat) { MAY_GO_WRONG(heat, 4); *heat = 41; return 0; }
int nvmlDeviceGetPowerUsage(Gpu *gpu, unsigned *mw) { MAY_GO_WRONG(mw, 4); *mw = 75500; return 0; }
int nvmlDeviceGetEnforcedPowerLimit(Gpu *gpu, unsigned *mw) { MAY_GO_WRONG(mw, 4); *mw = 300000; return 0; }

/* jupyterlab-nvdashboard asks for these when it starts, in benchmarks/panel.py. */
int nvmlDeviceGetNvLinkVersion(Gpu *gpu, unsigned link, unsigned *version) { return NOT_SUPPORTED; }
int nvmlDeviceGetMaxPcieLinkGeneration(Gpu *gpu, unsigned *generation) { return NOT_SUPPORTED; }

int nvmlDeviceGetMigMode(Gpu *gpu, unsigned *current, unsigned *pending) {
    MAY_GO_WRONG(current, 4);
    *current = *pending = 1;
    return is_partitioned(gpu) ? 0 : NOT_SUPPORTED;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Gpu *gpu, unsigned slot, Gpu **instance) {
    MAY_FAIL();
    return (*instance = find(gpu->index, slot)) ? 0 : NOT_FOUND;
}

int nvmlDeviceGetUtilizationRates(Gpu *gpu, unsigned rates[2]) {
    MAY_GO_WRONG(rates, 8);
    rates[0] = rates[1] = 12;
    return gpu->slot < 0 && !is_partitioned(gpu) ? 0 : NOT_SUPPORTED;
}

int nvmlDeviceGetMemoryInfo(Gpu *gpu, u64 memory[3]) {
    MAY_GO_WRONG(memory, 24);
    u64 used = used_bytes(gpu) + RESERVED;
    memory[0] = gpu->total, memory[1] = gpu->total - used, memory[2] = used;
    return is_partitioned(gpu) ? NO_PERMISSION : 0;
}

int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, MemoryV2 *memory) {
    MAY_GO_WRONG(memory, sizeof *memory);
    u64 used = used_bytes(gpu);
    *memory = (MemoryV2){memory->version, gpu->total, RESERVED, gpu->total - RESERVED - used, used};
    return is_partitioned(gpu) ? NO_PERMISSION : 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, unsigned *count, Process *listed) {
    MAY_FAIL();
    Process found[MAX_PROCESSES];
    unsigned room = *count;
    u64 offset = 0;
    if ((*count = list_processes(gpu, found)) > room) return INSUFFICIENT_SIZE;
    read_number(".", "pid_offset", &offset);
    for (unsigned n = 0; n < *count; n++) {
        listed[n] = found[n];
        listed[n].pid += offset;
        read_number(".", "process_bytes", &listed[n].bytes);
    }
    MAY_BABBLE(listed, *count * sizeof *listed);
    return 0;
}
