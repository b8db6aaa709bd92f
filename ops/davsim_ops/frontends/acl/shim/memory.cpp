// Device pointers are addresses that are reserved here and never made accessible. Arithmetic on
// them works, no host pointer can equal one, and a dereference crashes at the faulty line.
#include <sys/mman.h>

#include <cstring>

#include "channel.h"

using namespace davsim;

namespace {

// On each side of an allocation, so that a pointer which leaves it is still known as its own.
constexpr size_t kGuardBytes = 64 << 10;
constexpr size_t kHostAlignment = 64;

// What the simulator leaves for this side to do, once it has approved a copy or a fill.
enum Work { kNothing, kOnHost, kUpload, kDownload };

char *reserve(size_t span) {
    void *got = mmap(nullptr, span, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return got == MAP_FAILED ? nullptr : static_cast<char *>(got);
}

// Freed addresses stay reserved, so that a later use is recognised, until room runs out.
void release_freed_addresses() {
    const Reply freed = ask("forgetFreed");
    for (size_t at = 0; at + 1 < freed.values.size(); at += 2) {
        munmap(reinterpret_cast<void *>(freed.values[at]), freed.values[at + 1]);
    }
}

aclError finish_copy(const Reply &approval, void *dst, const void *src, size_t count) {
    Work work = kNothing;
    aclError status = approval.into(&work);
    if (work == kOnHost) memmove(dst, src, count);
    if (work != kUpload && work != kDownload) return status;
    for (size_t done = 0; done < count && status == ACL_SUCCESS; done += kWindowBytes) {
        const size_t size = count - done < kWindowBytes ? count - done : kWindowBytes;
        char *to = static_cast<char *>(dst) + done;
        const char *from = static_cast<const char *>(src) + done;
        Turn turn;
        if (work == kUpload) {
            memcpy(turn.window(), from, size);
            status = ask("upload", to, size).status;
        } else if ((status = ask("download", from, size).status) == ACL_SUCCESS) {
            memcpy(to, turn.window(), size);
        }
    }
    return status;
}

aclError finish_fill(const Reply &approval, void *dst, int32_t value, size_t count) {
    Work work = kNothing;
    const aclError status = approval.into(&work);
    if (work == kOnHost) memset(dst, value, count);
    return status;
}

}  // namespace

aclError aclrtMalloc(void **devPtr, size_t size, aclrtMemMallocPolicy) {
    if (!devPtr) return null_argument(__func__, "devPtr");
    const size_t span = size > SIZE_MAX - 2 * kGuardBytes ? SIZE_MAX : size + 2 * kGuardBytes;
    Turn turn;
    char *reserved = reserve(span);
    if (!reserved) {
        release_freed_addresses();
        reserved = reserve(span);
    }
    char *address = reserved ? reserved + kGuardBytes : nullptr;
    const aclError status = ask(__func__, address, size, kGuardBytes).status;
    if (status == ACL_SUCCESS) {
        *devPtr = address;
    } else if (reserved) {
        munmap(reserved, span);
    }
    return status;
}

aclError aclrtFree(void *devPtr) { return ask(__func__, devPtr).status; }

aclError aclrtMallocHost(void **hostPtr, size_t size) {
    if (!hostPtr) return null_argument(__func__, "hostPtr");
    void *address = nullptr;
    if (size && posix_memalign(&address, kHostAlignment, size) != 0) address = nullptr;
    const aclError status = ask(__func__, address, size).status;
    if (status == ACL_SUCCESS) {
        *hostPtr = address;
    } else {
        free(address);
    }
    return status;
}

aclError aclrtFreeHost(void *hostPtr) {
    const aclError status = ask(__func__, hostPtr).status;
    if (status == ACL_SUCCESS) free(hostPtr);
    return status;
}

aclError aclrtMemcpy(void *dst, size_t destMax, const void *src, size_t count,
                     aclrtMemcpyKind kind) {
    return finish_copy(ask(__func__, dst, destMax, src, count, kind), dst, src, count);
}

aclError aclrtMemcpyAsync(void *dst, size_t destMax, const void *src, size_t count,
                          aclrtMemcpyKind kind, aclrtStream stream) {
    return finish_copy(ask(__func__, dst, destMax, src, count, kind, stream), dst, src, count);
}

aclError aclrtMemset(void *devPtr, size_t maxCount, int32_t value, size_t count) {
    return finish_fill(ask(__func__, devPtr, maxCount, value, count), devPtr, value, count);
}

aclError aclrtMemsetAsync(void *devPtr, size_t maxCount, int32_t value, size_t count,
                          aclrtStream stream) {
    return finish_fill(ask(__func__, devPtr, maxCount, value, count, stream), devPtr, value, count);
}
