/* The ACL runtime, as davsim serves it. */
#ifndef DAVSIM_ACL_ACL_H
#define DAVSIM_ACL_ACL_H

#include "acl_mdl.h"
#include "acl_rt.h"

#ifdef __cplusplus
extern "C" {
#endif

aclError aclInit(const char *configPath);
aclError aclFinalize(void);

/* Returns and clears this thread's error text; NULL if there is none. */
const char *aclGetRecentErrMsg(void);

#ifdef __cplusplus
}
#endif

#endif
