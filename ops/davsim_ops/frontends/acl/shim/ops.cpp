// The two phases of every op. signatures.py writes the entries that call them.
#include "channel.h"

#define DAVSIM_EXPORT extern "C" __attribute__((visibility("default")))

namespace davsim {

struct OptionalText {
    const char *bytes;
};
std::string encode(OptionalText text) { return text.bytes ? encode(Text{text.bytes}) : "null"; }

// An op's `char *` is text. Elsewhere in the shim it is an address.
OptionalText sent(char *text) { return OptionalText{text}; }

template <class Value>
Value sent(Value value) {
    return value;
}

template <class... Arguments>
aclnnStatus plan(const char *op, aclnnStatus status_for_null, uint64_t *workspaceSize,
                 aclOpExecutor **executor, Arguments... arguments) {
    if (!workspaceSize) return null_argument(op, "workspaceSize", status_for_null);
    if (!executor) return null_argument(op, "executor", status_for_null);
    const Reply reply = ask("GetWorkspaceSize", Name{op}, sent(arguments)...);
    *workspaceSize = 0;  // Intermediate tensors live in the simulator.
    *executor = nullptr;
    return reply.into(executor);
}

aclnnStatus launch(const char *op, void *workspace, uint64_t workspaceSize,
                   aclOpExecutor *executor, aclrtStream stream) {
    return ask("launch", Name{op}, workspace, workspaceSize, executor, stream).status;
}

}  // namespace davsim

// In a namespace, so that an op may have the name of one of the shim's types.
namespace davsim_entries {
#include "entries.h"
}

using namespace davsim;

DAVSIM_EXPORT aclnnStatus aclnnNpuFormatCastCalculateSizeAndFormat(
    const aclTensor *srcTensor, int dstFormat, int additionalDtype, int64_t **dstShape,
    uint64_t *dstShapeSize, int *actualFormat) {
    if (!dstShape || !dstShapeSize || !actualFormat) {
        return null_argument(__func__, kResult, ACLNN_ERR_PARAM_NULLPTR);
    }
    Reply reply = ask(__func__, srcTensor, dstFormat, additionalDtype);
    if (reply.status == OK) {
        const int format = static_cast<int>(reply.values.back());
        if (format != ACL_FORMAT_UNDEFINED) *actualFormat = format;  // Else upstream leaves it.
        reply.values.pop_back();
    }
    return reply.into_array(dstShape, dstShapeSize);
}
