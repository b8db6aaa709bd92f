/* Packs FLOAT scales and offsets into UINT64 words. */
#ifndef DAVSIM_ACLNNOP_ACLNN_TRANS_QUANT_PARAM_V2_H
#define DAVSIM_ACLNNOP_ACLNN_TRANS_QUANT_PARAM_V2_H

#include "../aclnn/aclnn_base.h"

#ifdef __cplusplus
extern "C" {
#endif

aclnnStatus aclnnTransQuantParamV2GetWorkspaceSize(
    const aclTensor *scale, const aclTensor *offset, const aclTensor *out,
    uint64_t *workspaceSize, aclOpExecutor **executor);

aclnnStatus aclnnTransQuantParamV2(
    void *workspace, uint64_t workspaceSize, aclOpExecutor *executor, aclrtStream stream);

#ifdef __cplusplus
}
#endif

#endif
