// A stand-in for NVIDIA's management library: two GPUs, which CUDA itself cannot see.
#include <stdio.h>

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) { *device = index + 1; return 0; }
int nvmlDeviceGetUUID(long device, char *text, unsigned size) { snprintf(text, size, "GPU-test-%ld", device); return 0; }
int nvmlDeviceGetName(long device, char *text, unsigned size) { snprintf(text, size, "Test G%ld00", device); return 0; }
int nvmlDeviceGetCudaComputeCapability(long device, int *major, int *minor) { *major = 6 + device; *minor = 0; return 0; }

struct memory { unsigned version; unsigned long long total, reserved, free, used; };
int nvmlDeviceGetMemoryInfo_v2(long device, struct memory *memory) { memory->total = device * (16ull << 30); return 0; }
