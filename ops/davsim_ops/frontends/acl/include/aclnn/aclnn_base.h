/* What every op's header includes. */
#ifndef DAVSIM_ACLNN_ACLNN_BASE_H
#define DAVSIM_ACLNN_ACLNN_BASE_H

#include "acl_meta.h"

#ifdef __cplusplus
extern "C" {
#endif

aclnnStatus aclnnInit(const char *configPath);
aclnnStatus aclnnFinalize(void);

#ifdef __cplusplus
}
#endif

#endif
