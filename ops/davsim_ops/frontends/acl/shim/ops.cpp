// The ops. Each passes its arguments on in the order of its signature.
#include "channel.h"

using namespace davsim;

namespace {

template <aclnnStatus kStatusForNull = ACLNN_ERR_PARAM_NULLPTR, class... Arguments>
aclnnStatus plan(const char *op, uint64_t *workspaceSize, aclOpExecutor **executor,
                 Arguments... arguments) {
    if (!workspaceSize) return null_argument(op, "workspaceSize", kStatusForNull);
    if (!executor) return null_argument(op, "executor", kStatusForNull);
    const Reply reply = ask("GetWorkspaceSize", Name{op}, arguments...);
    *workspaceSize = 0;  // Intermediate tensors live in the simulator.
    *executor = nullptr;
    return reply.into(executor);
}

}  // namespace

#define DAVSIM_LAUNCH(op)                                                                    \
    aclnnStatus op(void *workspace, uint64_t workspaceSize, aclOpExecutor *executor,         \
                   aclrtStream stream) {                                                     \
        return ask("launch", Name{#op}, workspace, workspaceSize, executor, stream).status;  \
    }

DAVSIM_LAUNCH(aclnnWeightQuantPreprocess)
DAVSIM_LAUNCH(aclnnNpuFormatCast)
DAVSIM_LAUNCH(aclnnInplaceCopy)
DAVSIM_LAUNCH(aclnnQuantMatmulV5)
DAVSIM_LAUNCH(aclnnQuantMatmulWeightNz)
DAVSIM_LAUNCH(aclnnTransQuantParamV2)
DAVSIM_LAUNCH(aclnnTransQuantParamV3)

aclnnStatus aclnnWeightQuantPreprocessGetWorkspaceSize(
    const aclTensor *weight, const aclTensor *weightScale, const aclTensor *weightOffsetOptional,
    const aclTensor *biasOptional, aclDataType xDtype, aclDataType xScaleDtype,
    int64_t kGroupSize, aclTensor *outWeight, aclTensor *outWeightScale,
    aclTensor *outWeightOffsetOptional, aclTensor *outBiasOptional, uint64_t *workspaceSize,
    aclOpExecutor **executor) {
    return plan<ACLNN_ERR_INNER_NULLPTR>(
        "aclnnWeightQuantPreprocess", workspaceSize, executor, weight, weightScale,
        weightOffsetOptional, biasOptional, xDtype, xScaleDtype, kGroupSize, outWeight,
        outWeightScale, outWeightOffsetOptional, outBiasOptional);
}

aclnnStatus aclnnNpuFormatCastGetWorkspaceSize(
    const aclTensor *srcTensor, aclTensor *dstTensor, uint64_t *workspaceSize,
    aclOpExecutor **executor) {
    return plan("aclnnNpuFormatCast", workspaceSize, executor, srcTensor, dstTensor);
}

aclnnStatus aclnnInplaceCopyGetWorkspaceSize(
    aclTensor *selfRef, const aclTensor *src, uint64_t *workspaceSize, aclOpExecutor **executor) {
    return plan("aclnnInplaceCopy", workspaceSize, executor, selfRef, src);
}

aclnnStatus aclnnQuantMatmulV5GetWorkspaceSize(
    const aclTensor *x1, const aclTensor *x2, const aclTensor *x1Scale, const aclTensor *x2Scale,
    const aclTensor *yScale, const aclTensor *x1Offset, const aclTensor *x2Offset,
    const aclTensor *yOffset, const aclTensor *bias, bool transposeX1, bool transposeX2,
    int64_t groupSize, aclTensor *out, uint64_t *workspaceSize, aclOpExecutor **executor) {
    return plan("aclnnQuantMatmulV5", workspaceSize, executor, x1, x2, x1Scale, x2Scale, yScale,
                x1Offset, x2Offset, yOffset, bias, transposeX1, transposeX2, groupSize, out);
}

aclnnStatus aclnnQuantMatmulWeightNzGetWorkspaceSize(
    const aclTensor *x1, const aclTensor *x2, const aclTensor *x1Scale, const aclTensor *x2Scale,
    const aclTensor *yScale, const aclTensor *x1Offset, const aclTensor *x2Offset,
    const aclTensor *yOffset, const aclTensor *bias, bool transposeX1, bool transposeX2,
    int64_t groupSize, aclTensor *out, uint64_t *workspaceSize, aclOpExecutor **executor) {
    return plan("aclnnQuantMatmulWeightNz", workspaceSize, executor, x1, x2, x1Scale, x2Scale,
                yScale, x1Offset, x2Offset, yOffset, bias, transposeX1, transposeX2, groupSize,
                out);
}

aclnnStatus aclnnTransQuantParamV2GetWorkspaceSize(
    const aclTensor *scale, const aclTensor *offset, const aclTensor *out,
    uint64_t *workspaceSize, aclOpExecutor **executor) {
    return plan("aclnnTransQuantParamV2", workspaceSize, executor, scale, offset, out);
}

aclnnStatus aclnnTransQuantParamV3GetWorkspaceSize(
    const aclTensor *scale, const aclTensor *offset, int64_t roundMode, const aclTensor *out,
    uint64_t *workspaceSize, aclOpExecutor **executor) {
    return plan("aclnnTransQuantParamV3", workspaceSize, executor, scale, offset, roundMode, out);
}

aclnnStatus aclnnNpuFormatCastCalculateSizeAndFormat(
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
