// Tensors, lists and executors. All are handles that are never reused, so a stale one is known.
#include "channel.h"

using namespace davsim;

namespace {

template <class Value>
aclnnStatus field(const char *function, const void *handle, Value *out) {
    if (!out) return null_argument(function, kResult, ACLNN_ERR_PARAM_NULLPTR);
    return ask(function, handle).into(out);
}

aclnnStatus dims(const char *function, const aclTensor *tensor, int64_t **out, uint64_t *count) {
    if (!out || !count) return null_argument(function, kResult, ACLNN_ERR_PARAM_NULLPTR);
    return ask(function, tensor).into_array(out, count);
}

}  // namespace

aclnnStatus aclnnInit(const char *) { return OK; }
aclnnStatus aclnnFinalize() { return OK; }

aclTensor *aclCreateTensor(const int64_t *viewDims, uint64_t viewDimsNum, aclDataType dataType,
                           const int64_t *stride, int64_t offset, aclFormat format,
                           const int64_t *storageDims, uint64_t storageDimsNum, void *tensorData) {
    aclTensor *tensor = nullptr;
    if ((!viewDims && viewDimsNum) || (!storageDims && storageDimsNum)) {
        null_argument(__func__, !viewDims && viewDimsNum ? "viewDims" : "storageDims");
        return tensor;
    }
    ask(__func__, Dims{viewDims, viewDimsNum}, dataType, Dims{stride, viewDimsNum}, offset, format,
        Dims{storageDims, storageDimsNum}, tensorData)
        .into(&tensor);
    return tensor;
}

aclnnStatus aclDestroyTensor(const aclTensor *tensor) {
    return tensor ? ask(__func__, tensor).status : OK;
}

aclIntArray *aclCreateIntArray(const int64_t *value, uint64_t size) {
    aclIntArray *array = nullptr;
    ask(__func__, Dims{value, size}).into(&array);
    return array;
}
aclnnStatus aclDestroyIntArray(const aclIntArray *array) {
    return array ? ask(__func__, array).status : OK;
}
aclnnStatus aclGetIntArraySize(const aclIntArray *array, uint64_t *size) {
    return field(__func__, array, size);
}

aclTensorList *aclCreateTensorList(const aclTensor *const *value, uint64_t size) {
    std::vector<int64_t> handles;
    for (uint64_t at = 0; value && at < size; ++at) handles.push_back((int64_t)value[at]);
    aclTensorList *list = nullptr;
    ask(__func__, Dims{handles.data(), handles.size()}).into(&list);
    return list;
}
aclnnStatus aclDestroyTensorList(const aclTensorList *array) {
    return array ? ask(__func__, array).status : OK;
}
aclnnStatus aclGetTensorListSize(const aclTensorList *tensorList, uint64_t *size) {
    return field(__func__, tensorList, size);
}

aclnnStatus aclGetViewShape(const aclTensor *tensor, int64_t **viewDims, uint64_t *viewDimsNum) {
    return dims(__func__, tensor, viewDims, viewDimsNum);
}
aclnnStatus aclGetStorageShape(const aclTensor *tensor, int64_t **storageDims,
                               uint64_t *storageDimsNum) {
    return dims(__func__, tensor, storageDims, storageDimsNum);
}
aclnnStatus aclGetViewStrides(const aclTensor *tensor, int64_t **stridesValue,
                              uint64_t *stridesNum) {
    return dims(__func__, tensor, stridesValue, stridesNum);
}

aclnnStatus aclGetViewOffset(const aclTensor *tensor, int64_t *offset) {
    return field(__func__, tensor, offset);
}
aclnnStatus aclGetFormat(const aclTensor *tensor, aclFormat *format) {
    return field(__func__, tensor, format);
}
aclnnStatus aclGetDataType(const aclTensor *tensor, aclDataType *dataType) {
    return field(__func__, tensor, dataType);
}
aclnnStatus aclGetRawTensorAddr(const aclTensor *tensor, void **addr) {
    return field(__func__, tensor, addr);
}
aclnnStatus aclSetRawTensorAddr(aclTensor *tensor, void *addr) {
    return ask(__func__, tensor, addr).status;
}

aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor *executor) {
    return ask(__func__, executor).status;
}
aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor *executor) {
    return ask(__func__, executor).status;
}
aclnnStatus aclSetInputTensorAddr(aclOpExecutor *executor, size_t index, aclTensor *tensor,
                                  void *addr) {
    return ask(__func__, executor, index, tensor, addr).status;
}
aclnnStatus aclSetOutputTensorAddr(aclOpExecutor *executor, size_t index, aclTensor *tensor,
                                   void *addr) {
    return ask(__func__, executor, index, tensor, addr).status;
}
aclnnStatus aclSetTensorAddr(aclOpExecutor *executor, size_t index, aclTensor *tensor, void *addr) {
    return ask(__func__, executor, index, tensor, addr).status;
}
