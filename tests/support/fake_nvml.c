/* Two NVIDIA cards for machines that have none. NVML lists them in an order that is neither PCI nor minor order. */
#define _GNU_SOURCE
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

struct card { const char *uuid, *name, *bus; unsigned minor, clock, watts; unsigned long long total; };
static struct card cards[] = {
    {"GPU-bbbbbbbb-0000-0000-0000-000000000000", "NVIDIA GeForce GTX 970", "00000000:0A:00.0", 0, 3505, 145, 4ULL << 30},
    {"GPU-aaaaaaaa-0000-0000-0000-000000000000", "NVIDIA GeForce GTX 1080", "00000000:01:00.0", 1, 5005, 180, 8ULL << 30},
};
struct pci { char legacy[16]; unsigned ids[5]; char bus[32]; };
struct memory { unsigned version; unsigned long long total, reserved, free, used; };
struct process { unsigned pid; unsigned long long bytes; unsigned gpu_instance, compute_instance; };

/* A process holds N MiB of the card with minor number M if it has FAKE_VRAM_M=N in its environment. */
static unsigned holders(struct card *card, struct process *out) {
    unsigned count = 0;
    char name[32];
    glob_t found;
    int length = sprintf(name, "FAKE_VRAM_%u=", card->minor);
    if (glob("/proc/[0-9]*/environ", 0, NULL, &found)) return 0;
    for (size_t i = 0; i < found.gl_pathc && count < 32; i++) {
        FILE *file = fopen(found.gl_pathv[i], "r");
        char *variable = NULL;
        size_t room = 0;
        while (file && getdelim(&variable, &room, 0, file) > 0)
            if (!strncmp(variable, name, length))
                out[count++] = (struct process){atoi(found.gl_pathv[i] + 6), atoll(variable + length) << 20};
        free(variable);
        if (file) fclose(file);
    }
    globfree(&found);
    return count;
}

int nvmlInitWithFlags(unsigned flags) { return getenv("FAKE_NVML_MISMATCH") ? 18 : 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct card **card) { *card = &cards[index]; return 0; }
int nvmlDeviceGetUUID(struct card *card, char *out, unsigned size) { strncpy(out, card->uuid, size); return 0; }
int nvmlDeviceGetName(struct card *card, char *out, unsigned size) { strncpy(out, card->name, size); return 0; }
int nvmlDeviceGetMinorNumber(struct card *card, unsigned *minor) { *minor = card->minor; return 0; }
int nvmlDeviceGetPciInfo_v3(struct card *card, struct pci *pci) { strcpy(pci->bus, card->bus); return 0; }
int nvmlDeviceGetMaxClockInfo(struct card *card, int kind, unsigned *clock) { *clock = card->clock; return 0; }
int nvmlDeviceGetMemoryBusWidth(struct card *card, unsigned *width) { *width = 256; return 0; }
int nvmlDeviceGetEnforcedPowerLimit(struct card *card, unsigned *limit) { *limit = card->watts * 1000; return 0; }
int nvmlDeviceGetTemperature(struct card *card, int sensor, unsigned *celsius) { *celsius = 41; return 0; }
int nvmlDeviceGetGraphicsRunningProcesses_v3(struct card *card, unsigned *count, struct process *out) { return 3; }
/* The older card supports neither. */
int nvmlDeviceGetPowerUsage(struct card *card, unsigned *power) { *power = 12400; return card->minor ? 0 : 3; }
int nvmlDeviceGetUtilizationRates(struct card *card, unsigned *rates) { *rates = 0; return card->minor ? 0 : 3; }

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, struct card **card) {
    *card = &cards[!strcasecmp(bus, cards[1].bus + 4)];
    return strcasecmp(bus, (*card)->bus + 4) ? 6 : 0;
}

int nvmlDeviceGetMemoryInfo_v2(struct card *card, struct memory *memory) {
    struct process found[32];
    *memory = (struct memory){memory->version, card->total};
    for (unsigned i = holders(card, found); i--;) memory->used += found[i].bytes;
    memory->free = memory->total - memory->used;
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(struct card *card, unsigned *count, struct process *out) {
    struct process found[32];
    unsigned room = *count;
    *count = holders(card, found);
    if (*count > room) return 7;
    memcpy(out, found, *count * sizeof *found);
    return 0;
}
