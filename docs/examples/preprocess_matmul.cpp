// Chains the preprocessor into the A8W4 matmul, for T-CG and for MX, and checks the products.
// The values are small integers times powers of two, so every order of summation gives one sum.
#include <functional>

#include "acl_helpers.h"
#include "aclnn/opdev/float4_e2m1.h"
#include "aclnnop/aclnn_quant_matmul_weight_nz.h"
#include "aclnnop/aclnn_trans_quant_param_v2.h"
#include "aclnnop/aclnn_weight_quant_preprocess.h"

const int64_t M = 4, K = 128, N = 64, GROUP = 32, G = K / GROUP, P = G / 2;
const uint8_t E8M0_ONE = 127;

const std::vector<uint8_t> codes = someBytes(K * N / 2, 1);
const std::vector<uint8_t> picks = someBytes(M * K, 2), exponents = someBytes(G * N, 3);

float weightAt(int64_t index) {
    op::Float4E2M1 value;
    value.value = nibble(codes, index);
    return value;
}

// Activations of -1, 0, 1 and 2, as values and as E4M3 bytes.
float activation(int64_t m, int64_t k) { return picks[m * K + k] % 4 - 1; }

void writeActivations(const Tensor &x) {
    const uint8_t e4m3[] = {0xB8, 0x00, 0x38, 0x40};
    std::vector<uint8_t> bytes;
    for (uint8_t pick : picks) bytes.push_back(e4m3[pick % 4]);
    x.write(bytes);
}

// Scales of 1 and 2.
float scaleAt(int64_t index) { return 1 + exponents[index] % 2; }

bool report(const char *name, const Tensor &out, std::function<float(int64_t, int64_t)> weight) {
    const std::vector<aclFloat16> found = out.read<aclFloat16>();
    int right = 0;
    for (int64_t m = 0; m < M; ++m) {
        for (int64_t n = 0; n < N; ++n) {
            float sum = 0;
            for (int64_t k = 0; k < K; ++k) sum += activation(m, k) * weight(k, n);
            const float rounded = aclFloat16ToFloat(aclFloatToFloat16(sum));
            right += aclFloat16ToFloat(found[m * N + n]) == rounded;
        }
    }
    printf("%s: %d of %d products are right\n", name, right, static_cast<int>(M * N));
    return right == M * N;
}

// A row-major weight [K, N], a scale for each group and column, and one for each output column.
bool tcg(const Card &card) {
    const Tensor weight(ACL_FLOAT4_E2M1, {K, N}), scale(ACL_FLOAT16, {G, N});
    const Tensor x2(ACL_FLOAT4_E2M1, {K, N}, {}, ACL_FORMAT_FRACTAL_NZ_C0_32,
                    {N / 32, K / 16, 16, 32});
    const Tensor x1(ACL_FLOAT8_E4M3FN, {M, K}), x2Scale(ACL_FLOAT16, {G, N});
    const Tensor factors(ACL_FLOAT, {1, N}), yScale(ACL_UINT64, {1, N}), out(ACL_FLOAT16, {M, N});
    std::vector<aclFloat16> scales;
    for (int64_t at = 0; at < G * N; ++at) scales.push_back(aclFloatToFloat16(scaleAt(at)));
    weight.write(codes);
    scale.write(scales);
    factors.write(std::vector<float>(N, 0.5f));
    writeActivations(x1);

    uint64_t size = 0;
    aclOpExecutor *executor = nullptr;
    CHECK(aclnnWeightQuantPreprocessGetWorkspaceSize(
        weight, scale, nullptr, nullptr, ACL_FLOAT8_E4M3FN, ACL_DT_UNDEFINED, GROUP, x2, x2Scale,
        nullptr, nullptr, &size, &executor));
    card.run(aclnnWeightQuantPreprocess, size, executor);
    CHECK(aclnnTransQuantParamV2GetWorkspaceSize(factors, nullptr, yScale, &size, &executor));
    card.run(aclnnTransQuantParamV2, size, executor);
    CHECK(aclnnQuantMatmulWeightNzGetWorkspaceSize(x1, x2, nullptr, x2Scale, yScale, nullptr,
                                                   nullptr, nullptr, nullptr, false, false, GROUP,
                                                   out, &size, &executor));
    card.run(aclnnQuantMatmulWeightNz, size, executor);

    return report("T-CG", out, [](int64_t k, int64_t n) {
        return weightAt(k * N + n) * scaleAt(k / GROUP * N + n) * 0.5f;
    });
}

// A weight stored as [N, K] and its scale as [N, P, 2], both passed as transposed views.
bool mx(const Card &card) {
    const Tensor weight(ACL_FLOAT4_E2M1, {K, N}, {1, K});
    const Tensor scale(ACL_FLOAT8_E8M0, {P, N, 2}, {2, G, 1});
    const Tensor x2(ACL_FLOAT4_E2M1, {K, N}, {1, K}, ACL_FORMAT_FRACTAL_NZ_C0_32,
                    {K / 32, N / 16, 16, 32});
    const Tensor x2Scale(ACL_FLOAT8_E8M0, {P, N, 2}, {2, G, 1});
    const Tensor x1(ACL_FLOAT8_E4M3FN, {M, K}), x1Scale(ACL_FLOAT8_E8M0, {M, P, 2});
    const Tensor out(ACL_FLOAT16, {M, N});
    std::vector<uint8_t> scales;
    for (uint8_t exponent : exponents) scales.push_back(E8M0_ONE + exponent % 2);
    weight.write(codes);
    scale.write(scales);
    x1Scale.write(std::vector<uint8_t>(M * G, E8M0_ONE));
    writeActivations(x1);

    uint64_t size = 0;
    aclOpExecutor *executor = nullptr;
    CHECK(aclnnWeightQuantPreprocessGetWorkspaceSize(
        weight, scale, nullptr, nullptr, ACL_FLOAT8_E4M3FN, ACL_FLOAT8_E8M0, GROUP, x2, x2Scale,
        nullptr, nullptr, &size, &executor));
    card.run(aclnnWeightQuantPreprocess, size, executor);
    CHECK(aclnnQuantMatmulWeightNzGetWorkspaceSize(x1, x2, x1Scale, x2Scale, nullptr, nullptr,
                                                   nullptr, nullptr, nullptr, false, false, GROUP,
                                                   out, &size, &executor));
    card.run(aclnnQuantMatmulWeightNz, size, executor);

    return report("MX", out, [](int64_t k, int64_t n) {
        return weightAt(n * K + k) * scaleAt(n * G + k / GROUP);
    });
}

int main() {
    const Card card;
    const bool first = tcg(card), second = mx(card);
    return first && second ? 0 : 1;
}
