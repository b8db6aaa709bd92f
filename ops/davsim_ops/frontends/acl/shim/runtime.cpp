// The ACL runtime: set-up, contexts, streams and host conversions.
#include <unistd.h>

#include <climits>
#include <cmath>

#include "channel.h"

using namespace davsim;

namespace {

// Relative paths, those inside the file too, count from where the program is now.
aclError configure(const char *function, const char *path) {
    char folder[PATH_MAX];
    return ask(function, Text{getcwd(folder, sizeof folder)}, Text{path}).status;
}

template <class Value, class... Arguments>
aclError fetch(const char *function, Value *out, Arguments... arguments) {
    return out ? ask(function, arguments...).into(out) : null_argument(function, kResult);
}

}  // namespace

aclError aclInit(const char *configPath) { return configure(__func__, configPath); }
aclError aclFinalize() { return ask(__func__).status; }

aclError aclmdlInitDump() { return ask(__func__).status; }
aclError aclmdlSetDump(const char *dumpCfgPath) { return configure(__func__, dumpCfgPath); }
aclError aclmdlFinalizeDump() { return ask(__func__).status; }

aclError aclrtSetDevice(int32_t deviceId) { return ask(__func__, deviceId).status; }
aclError aclrtResetDevice(int32_t deviceId) { return ask(__func__, deviceId).status; }
aclError aclrtGetDevice(int32_t *deviceId) { return fetch(__func__, deviceId); }
aclError aclrtGetDeviceCount(uint32_t *count) { return fetch(__func__, count); }
aclError aclrtGetRunMode(aclrtRunMode *runMode) { return fetch(__func__, runMode); }

aclError aclrtCreateContext(aclrtContext *context, int32_t deviceId) {
    return fetch(__func__, context, deviceId);
}
aclError aclrtDestroyContext(aclrtContext context) { return ask(__func__, context).status; }
aclError aclrtSetCurrentContext(aclrtContext context) { return ask(__func__, context).status; }
aclError aclrtGetCurrentContext(aclrtContext *context) { return fetch(__func__, context); }

aclError aclrtCreateStream(aclrtStream *stream) { return fetch(__func__, stream); }
aclError aclrtDestroyStream(aclrtStream stream) { return ask(__func__, stream).status; }
aclError aclrtSynchronizeStream(aclrtStream stream) { return ask(__func__, stream).status; }
aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t) {
    return ask(__func__, stream).status;
}
aclError aclrtSynchronizeDevice() { return ask(__func__).status; }

const char *aclrtGetSocName() {
    static char name[64];
    Turn turn;
    if (!name[0]) {
        const Reply reply = ask(__func__);
        for (size_t at = 0; at < reply.values.size() && at + 1 < sizeof name; ++at) {
            name[at] = static_cast<char>(reply.values[at]);
        }
    }
    return name[0] ? name : nullptr;
}

size_t aclDataTypeSize(aclDataType dataType) {
    size_t size = 0;
    ask(__func__, dataType).into(&size);
    return size;
}

// Programs convert whole tensors value by value, so these two stay in the process.
float aclFloat16ToFloat(aclFloat16 value) {
    const int exponent = value >> 10 & 31, fraction = value & 1023;
    const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                       : exponent == 0 ? std::ldexp(float(fraction), -24)
                                       : std::ldexp(float(1024 + fraction), exponent - 25);
    return value & 0x8000 ? -size : size;
}

aclFloat16 aclFloatToFloat16(float value) {
    const int sign = std::signbit(value) ? 0x8000 : 0;
    const float size = std::fabs(value);
    if (std::isnan(size)) return sign | 0x7e00;
    if (size >= 65520.0f) return sign | 0x7c00;
    // Count in units of the last place, ties to even. A carry runs into the exponent by itself.
    const int exponent = size < std::ldexp(1.0f, -14) ? -14 : std::ilogb(size);
    const int units = static_cast<int>(std::nearbyint(std::ldexp(size, 10 - exponent)));
    return sign | (((exponent + 14) << 10) + units);
}
