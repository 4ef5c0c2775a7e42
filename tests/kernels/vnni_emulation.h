// Runs the real code of the VNNI tiles on a processor that lacks VNNI, under Linux. Each vpdpbusd and
// vpdpwssd traps, and a scalar stand-in does its work on the saved registers.
#pragma once

#include <cpuid.h>
#include <signal.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

// The registers in an XSAVE area, where each is in up to three pieces.
class SavedVectors {
public:
    explicit SavedVectors(void* area) : area_(static_cast<uint8_t*>(area)) {}

    static void find_offsets() {
        unsigned ignored;
        for (int part : {2, 6, 7}) __cpuid_count(0xd, part, sizes_[part], offsets_[part], ignored, ignored);
    }

    template <class T> T& at(int index, int byte) {
        int part = index >= 16 ? 7 : byte >= 32 ? 6 : byte >= 16 ? 2 : 1, piece = part == 7 ? 64 : part == 6 ? 32 : 16;
        uint8_t& in_use = area_[512];
        if (!(in_use >> part & 1)) std::memset(area_ + offsets_[part], 0, sizes_[part]);
        in_use |= 1 << part;
        return *reinterpret_cast<T*>(area_ + offsets_[part] + index % 16 * piece + byte % piece);
    }

private:
    static inline unsigned offsets_[8] = {0, 160}, sizes_[8] = {0, 256};
    uint8_t* area_;
};

// Returns the length of the instruction, or 0 if it is no form that the tiles use.
inline int emulate_vnni(const uint8_t* code, SavedVectors vectors) {
    bool is_evex = code[0] == 0x62;
    if (!is_evex && code[0] != 0xc4) return 0;
    int length = 5 + is_evex, opcode = code[length - 2], operands = code[length - 1];
    if ((code[1] & (is_evex ? 15 : 31)) != 2 || (code[2] & 0x87) != 5 || (is_evex && (code[3] & 0xf7) != 0x40)) return 0;
    if ((opcode != 0x50 && opcode != 0x52) || operands < 0xc0) return 0;
    auto cleared = [&](int byte, int bit) { return ~code[byte] >> bit & 1; };
    int to = (operands >> 3 & 7) + 8 * cleared(1, 7) + 16 * is_evex * cleared(1, 4);
    int first = (~code[2] >> 3 & 15) + 16 * is_evex * cleared(3, 3);
    int second = (operands & 7) + 8 * cleared(1, 5) + 16 * is_evex * cleared(1, 6);
    for (int word = 0; word < 32 << is_evex; word += 4) {
        const uint8_t *a = &vectors.at<uint8_t>(first, word), *b = &vectors.at<uint8_t>(second, word);
        uint32_t sum = 0;
        if (opcode == 0x50)
            for (int i = 0; i < 4; i++) sum += a[i] * int8_t(b[i]);
        else
            for (int i = 0; i < 4; i += 2) sum += int16_t(a[i] | a[i + 1] << 8) * int16_t(b[i] | b[i + 1] << 8);
        vectors.at<uint32_t>(to, word) += sum;
    }
    return length;
}

inline void emulate_missing_vnni() {
    SavedVectors::find_offsets();
    struct sigaction action{};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = [](int, siginfo_t*, void* context) {
        mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
        greg_t &next = machine.gregs[REG_RIP], trapped = next;
        while (int length = emulate_vnni(reinterpret_cast<const uint8_t*>(next), SavedVectors(machine.fpregs))) next += length;
        if (next == trapped) std::abort();
    };
    sigaction(SIGILL, &action, nullptr);
}
