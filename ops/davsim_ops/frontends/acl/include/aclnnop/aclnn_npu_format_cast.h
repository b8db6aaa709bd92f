/* Converts between ND and the NZ formats. */
#ifndef DAVSIM_ACLNNOP_ACLNN_NPU_FORMAT_CAST_H
#define DAVSIM_ACLNNOP_ACLNN_NPU_FORMAT_CAST_H

#include "../aclnn/aclnn_base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The caller frees *dstShape with delete[]. */
aclnnStatus aclnnNpuFormatCastCalculateSizeAndFormat(
    const aclTensor *srcTensor, int dstFormat, int additionalDtype, int64_t **dstShape,
    uint64_t *dstShapeSize, int *actualFormat);

aclnnStatus aclnnNpuFormatCastGetWorkspaceSize(
    const aclTensor *srcTensor, aclTensor *dstTensor, uint64_t *workspaceSize,
    aclOpExecutor **executor);

aclnnStatus aclnnNpuFormatCast(
    void *workspace, uint64_t workspaceSize, aclOpExecutor *executor, aclrtStream stream);

#ifdef __cplusplus
}
#endif

#endif
