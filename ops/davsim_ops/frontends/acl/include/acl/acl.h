/* The ACL runtime, as davsim serves it. */
#ifndef DAVSIM_ACL_ACL_H
#define DAVSIM_ACL_ACL_H

#include "acl_mdl.h"
#include "acl_rt.h"

#endif
