/* Two NVIDIA cards for machines that have none. NVML lists them in an order that is neither PCI nor minor order. */
#include <stdio.h>
#include <string.h>

struct card { const char *uuid, *name, *bus; unsigned minor; unsigned long long total; };
static struct card cards[] = {
    {"GPU-bbbbbbbb-0000-0000-0000-000000000000", "NVIDIA GeForce GTX 970", "00000000:0A:00.0", 0, 4ULL << 30},
    {"GPU-aaaaaaaa-0000-0000-0000-000000000000", "NVIDIA GeForce GTX 1080", "00000000:01:00.0", 1, 8ULL << 30},
};
struct pci { char legacy[16]; unsigned ids[5]; char bus[32]; };
struct memory { unsigned version; unsigned long long total, reserved, free, used; };
struct process { unsigned pid; unsigned long long bytes; unsigned gpu_instance, compute_instance; };

/* The process that the file /run/fake-gpu-pid names holds 3 GiB of the GTX 1080. */
static unsigned holder(struct card *card) {
    unsigned pid = 0;
    FILE *file = card == &cards[1] ? fopen("/run/fake-gpu-pid", "r") : NULL;
    if (file) { if (fscanf(file, "%u", &pid) != 1) pid = 0; fclose(file); }
    return pid;
}

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct card **card) { *card = &cards[index]; return 0; }
int nvmlDeviceGetUUID(struct card *card, char *out, unsigned size) { strncpy(out, card->uuid, size); return 0; }
int nvmlDeviceGetName(struct card *card, char *out, unsigned size) { strncpy(out, card->name, size); return 0; }
int nvmlDeviceGetMinorNumber(struct card *card, unsigned *minor) { *minor = card->minor; return 0; }
int nvmlDeviceGetPciInfo_v3(struct card *card, struct pci *pci) { strcpy(pci->bus, card->bus); return 0; }
int nvmlDeviceGetGraphicsRunningProcesses_v3(struct card *card, unsigned *count, struct process *out) { return 3; }

int nvmlDeviceGetMemoryInfo_v2(struct card *card, struct memory *memory) {
    memory->total = card->total;
    memory->used = holder(card) ? 3ULL << 30 : 0;
    memory->free = memory->total - memory->used;
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(struct card *card, unsigned *count, struct process *out) {
    unsigned pid = holder(card), room = *count;
    *count = pid != 0;
    if (pid && !room) return 7;
    if (pid) { out->pid = pid; out->bytes = 3ULL << 30; }
    return 0;
}
