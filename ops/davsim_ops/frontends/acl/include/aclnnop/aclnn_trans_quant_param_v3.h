/* Packs FLOAT scales and offsets into UINT64 words, with a choice of rounding. */
#ifndef DAVSIM_ACLNNOP_ACLNN_TRANS_QUANT_PARAM_V3_H
#define DAVSIM_ACLNNOP_ACLNN_TRANS_QUANT_PARAM_V3_H

#include "../aclnn/aclnn_base.h"

#ifdef __cplusplus
extern "C" {
#endif

aclnnStatus aclnnTransQuantParamV3GetWorkspaceSize(
    const aclTensor *scale, const aclTensor *offset, int64_t roundMode, const aclTensor *out,
    uint64_t *workspaceSize, aclOpExecutor **executor);

aclnnStatus aclnnTransQuantParamV3(
    void *workspace, uint64_t workspaceSize, aclOpExecutor *executor, aclrtStream stream);

#ifdef __cplusplus
}
#endif

#endif
