// Preprocesses an FP4 weight for the T-CG matmul in both layouts, and checks every output byte.
// An optional argument is the configuration file for aclInit.
#include "acl_helpers.h"
#include "aclnnop/aclnn_weight_quant_preprocess.h"

// Neither K nor N fills its last fractal, so the padding is checked too.
const int64_t K = 72, N = 40, GROUP = 32, G = (K + GROUP - 1) / GROUP;
const int64_t K1 = (K + 15) / 16, N1 = (N + 31) / 32;

// Element (k, n) goes to [n / 32, k / 16, k % 16, n % 32], and the rest is zero.
std::vector<uint8_t> asFractals(const std::vector<uint8_t> &rowMajor) {
    std::vector<uint8_t> tiled(N1 * K1 * 16 * 32 / 2);
    for (int64_t k = 0; k < K; ++k) {
        for (int64_t n = 0; n < N; ++n) {
            const int64_t at = (n / 32 * K1 * 16 + k) * 32 + n % 32;
            tiled[at / 2] |= nibble(rowMajor, k * N + n) << (at % 2 * 4);
        }
    }
    return tiled;
}

// A row-major weight becomes FRACTAL_NZ_C0_32. A transposed one is copied as it is.
bool scenario(const Card &card, bool transposed) {
    const Dims weightStrides = transposed ? Dims{1, K} : Dims{N, 1};
    const Dims scaleStrides = transposed ? Dims{1, G} : Dims{N, 1};
    const Tensor weight(ACL_FLOAT4_E2M1, {K, N}, weightStrides);
    const Tensor scale(ACL_FLOAT16, {G, N}, scaleStrides);
    const Tensor outWeight(ACL_FLOAT4_E2M1, {K, N}, weightStrides,
                           transposed ? ACL_FORMAT_ND : ACL_FORMAT_FRACTAL_NZ_C0_32,
                           transposed ? Dims{K, N} : Dims{N1, K1, 16, 32});
    const Tensor outScale(ACL_FLOAT16, {G, N}, scaleStrides);

    const std::vector<uint8_t> codes = someBytes(K * N / 2, 1);
    std::vector<aclFloat16> scales;
    for (uint8_t byte : someBytes(G * N, 2)) scales.push_back(aclFloatToFloat16((byte + 1) / 64.f));
    weight.write(codes);
    scale.write(scales);

    uint64_t size = 0;
    aclOpExecutor *executor = nullptr;
    CHECK(aclnnWeightQuantPreprocessGetWorkspaceSize(
        weight, scale, nullptr, nullptr, ACL_FLOAT8_E4M3FN, ACL_DT_UNDEFINED, GROUP, outWeight,
        outScale, nullptr, nullptr, &size, &executor));
    card.run(aclnnWeightQuantPreprocess, size, executor);

    const bool right = outWeight.read() == (transposed ? codes : asFractals(codes)) &&
                       outScale.read<aclFloat16>() == scales;
    printf("%s weight: %s\n", transposed ? "transposed" : "row-major",
           right ? "every byte is right" : "WRONG BYTES");
    return right;
}

int main(int argc, char **argv) {
    const Card card(argc > 1 ? argv[1] : nullptr);
    const bool rowMajor = scenario(card, false), transposed = scenario(card, true);
    return rowMajor && transposed ? 0 : 1;
}
