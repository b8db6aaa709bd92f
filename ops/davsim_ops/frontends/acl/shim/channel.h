// The line to the simulator, a child process. The shim only marshals: all state lives there.
#pragma once

#pragma GCC visibility push(default)
#include "acl/acl.h"
#include "aclnn/aclnn_base.h"
#include "aclnn/opdev/op_errno.h"
#pragma GCC visibility pop

#include <string>
#include <vector>

namespace davsim {

// The bytes of a copy pass through shared memory, this many at a time.
constexpr size_t kWindowBytes = 4 << 20;

struct Reply {
    int status;
    std::vector<int64_t> values;

    // Stores the first value, a number or a handle, if the call succeeded.
    template <class Value>
    int into(Value *out) const {
        if (status == ACL_SUCCESS) *out = (Value)values[0];
        return status;
    }

    // Stores all values in an array that the caller frees with delete[].
    int into_array(int64_t **array, uint64_t *count) const;
};

// Holds the channel, and with it the window, for one thread. It may be nested.
class Turn {
public:
    Turn();
    ~Turn();
    Turn(const Turn &) = delete;
    char *window() const;
};

// Arguments travel as JSON: numbers, pointers as numbers, and these three.
struct Name {
    const char *identifier;
};
struct Text {
    const char *bytes;
};
struct Dims {
    const int64_t *values;
    uint64_t count;
};

std::string encode(Name name);
std::string encode(Text text);
std::string encode(Dims dims);
std::string encode(uint64_t size);
std::string encode(double real);

template <class Value>
std::string encode(Value number_or_pointer) {
    return std::to_string((long long)number_or_pointer);
}

Reply exchange(const char *function, const std::string &arguments);

template <class... Arguments>
Reply ask(const char *function, Arguments... arguments) {
    std::string list;
    for (const std::string &each : {std::string(), ("," + encode(arguments))...}) list += each;
    return exchange(function, list);
}

constexpr char kResult[] = "a pointer for the result";

// Has the simulator fail a call whose pointer is null, and returns `status`.
inline int null_argument(const char *function, const char *name,
                         int status = ACL_ERROR_INVALID_PARAM) {
    return ask("null", Name{function}, Name{name}, status).status;
}

}  // namespace davsim
