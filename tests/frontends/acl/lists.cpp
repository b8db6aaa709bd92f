// Prints what becomes of lists, and of the tensors in them.
#include "acl_helpers.h"
#include "aclnnop/aclnn_grouped_matmul_v5.h"

int main() {
    Card card;
    const int64_t values[] = {1, 2, 3};
    aclTensor *tensor =
        aclCreateTensor(values, 2, ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, values, 2, nullptr);
    const aclTensor *items[] = {tensor, nullptr};
    aclTensorList *list = aclCreateTensorList(items, 2), *blank = aclCreateTensorList(nullptr, 2);
    aclIntArray *array = aclCreateIntArray(values, 3);
    uint64_t sizes[3], workspace;
    CHECK(aclGetTensorListSize(list, sizes));
    CHECK(aclGetTensorListSize(blank, sizes + 1));
    CHECK(aclGetIntArraySize(array, sizes + 2));
    printf("%d %d %d ", int(sizes[0]), int(sizes[1]), int(sizes[2]));
    printf("%d %d ", aclGetTensorListSize(nullptr, sizes), aclGetTensorListSize(list, nullptr));
    CHECK(aclDestroyTensorList(list));
    CHECK(aclDestroyTensorList(nullptr));
    CHECK(aclDestroyIntArray(array));
    printf("%d ", aclDestroyTensor(tensor));
    aclOpExecutor *executor;
    for (aclTensorList *x : {blank, list}) {
        printf("%d ", aclnnGroupedMatmulV5GetWorkspaceSize(x, x, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 3, 0,
                                                           1, 0, 0, x, 0, 0, &workspace, &executor));
    }
}
