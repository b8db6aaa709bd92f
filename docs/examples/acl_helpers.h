// What the C++ examples share. It uses only the public CANN API.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "acl/acl.h"
#include "aclnn/acl_meta.h"

#define CHECK(call) check((call), #call)

using Dims = std::vector<int64_t>;

inline void check(int status, const char *call) {
    if (status == ACL_SUCCESS) return;
    const char *why = aclGetRecentErrMsg();
    fprintf(stderr, "%s gives %d\n%s", call, status, why ? why : "");
    exit(1);
}

// The same bytes on every run.
inline std::vector<uint8_t> someBytes(size_t count, uint32_t seed) {
    std::vector<uint8_t> bytes(count);
    for (uint8_t &byte : bytes) byte = (seed = seed * 1664525 + 1013904223) >> 24;
    return bytes;
}

// 4-bit values lie two to a byte, the even one in the low half.
inline int nibble(const std::vector<uint8_t> &packed, int64_t index) {
    return packed[index / 2] >> (index % 2 * 4) & 15;
}

class Card {
public:
    aclrtStream stream = nullptr;

    explicit Card(const char *config = nullptr) {
        CHECK(aclInit(config));
        CHECK(aclrtSetDevice(0));
        CHECK(aclrtCreateStream(&stream));
    }
    Card(const Card &) = delete;

    ~Card() {
        aclrtDestroyStream(stream);
        aclrtResetDevice(0);
        aclFinalize();
    }

    // The second phase of any op, and the wait for it.
    void run(aclnnStatus (*launch)(void *, uint64_t, aclOpExecutor *, aclrtStream), uint64_t size,
             aclOpExecutor *executor) const {
        void *workspace = nullptr;
        if (size > 0) CHECK(aclrtMalloc(&workspace, size, ACL_MEM_MALLOC_HUGE_FIRST));
        CHECK(launch(workspace, size, executor, stream));
        CHECK(aclrtSynchronizeStream(stream));
        if (workspace) CHECK(aclrtFree(workspace));
    }
};

// Device memory with its descriptor. No strides means row-major; no storage, the view's shape.
class Tensor {
public:
    void *data = nullptr;

    Tensor(aclDataType dtype, const Dims &shape, const Dims &strides = {},
           aclFormat format = ACL_FORMAT_ND, Dims storage = {}) {
        if (storage.empty()) storage = shape;
        for (int64_t size : storage) bytes_ *= size;
        bytes_ = dtype == ACL_FLOAT4_E2M1 ? (bytes_ + 1) / 2 : bytes_ * aclDataTypeSize(dtype);
        CHECK(aclrtMalloc(&data, bytes_, ACL_MEM_MALLOC_HUGE_FIRST));
        tensor_ = aclCreateTensor(shape.data(), shape.size(), dtype,
                                  strides.empty() ? nullptr : strides.data(), 0, format,
                                  storage.data(), storage.size(), data);
    }
    Tensor(const Tensor &) = delete;

    ~Tensor() {
        aclDestroyTensor(tensor_);
        aclrtFree(data);
    }

    operator aclTensor *() const { return tensor_; }

    template <class Item>
    void write(const std::vector<Item> &items) const {
        CHECK(aclrtMemcpy(data, bytes_, items.data(), items.size() * sizeof(Item),
                          ACL_MEMCPY_HOST_TO_DEVICE));
    }

    template <class Item = uint8_t>
    std::vector<Item> read() const {
        std::vector<Item> items(bytes_ / sizeof(Item));
        CHECK(aclrtMemcpy(items.data(), bytes_, data, bytes_, ACL_MEMCPY_DEVICE_TO_HOST));
        return items;
    }

private:
    aclTensor *tensor_ = nullptr;
    size_t bytes_ = 1;
};
