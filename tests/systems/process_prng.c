// For tests under Wine 8, which has no bcryptprimitives.dll. SystemFunction036 is RtlGenRandom.
#include <stddef.h>

unsigned char SystemFunction036(void* buffer, unsigned long bytes);

__declspec(dllexport) int ProcessPrng(void* buffer, size_t bytes) { return SystemFunction036(buffer, bytes); }
