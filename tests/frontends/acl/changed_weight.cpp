// The host overwrites the start of a preprocessed weight before the matmul reads it.
#include "acl_helpers.h"
#include "aclnnop/aclnn_quant_matmul_weight_nz.h"
#include "aclnnop/aclnn_weight_quant_preprocess.h"

int main() {
    const Card card;
    const Tensor weight(ACL_FLOAT4_E2M1, {64, 32}), scale(ACL_FLOAT16, {2, 32});
    const Tensor tiled(ACL_FLOAT4_E2M1, {64, 32}, {}, ACL_FORMAT_FRACTAL_NZ_C0_32, {1, 4, 16, 32});
    const Tensor copied(ACL_FLOAT16, {2, 32}), x(ACL_FLOAT8_E4M3FN, {1, 64});
    const Tensor factors(ACL_UINT64, {1, 32}), out(ACL_FLOAT16, {1, 32});
    weight.write(someBytes(1024, 1));
    scale.write(std::vector<uint16_t>(64, 0x3c00));
    x.write(std::vector<uint8_t>(64, 0x38));
    factors.write(std::vector<uint64_t>(32, 0x40003f800000));
    uint64_t size;
    aclOpExecutor *executor;
    CHECK(aclnnWeightQuantPreprocessGetWorkspaceSize(
        weight, scale, nullptr, nullptr, ACL_FLOAT8_E4M3FN, ACL_DT_UNDEFINED, 32, tiled, copied,
        nullptr, nullptr, &size, &executor));
    card.run(aclnnWeightQuantPreprocess, size, executor);
    tiled.write(someBytes(100, 2));
    CHECK(aclnnQuantMatmulWeightNzGetWorkspaceSize(
        x, tiled, nullptr, copied, factors, nullptr, nullptr, nullptr, nullptr, false, false, 32,
        out, &size, &executor));
    card.run(aclnnQuantMatmulWeightNz, size, executor);
}
