// Rust extensions need bcryptprimitives.dll, which Wine 8 lacks. SystemFunction036 is RtlGenRandom.
#include <stddef.h>

unsigned char SystemFunction036(void* buffer, unsigned long bytes);

__declspec(dllexport) int ProcessPrng(void* buffer, size_t bytes) { return SystemFunction036(buffer, bytes); }
