// Programs that use the C API well and badly. The first argument picks one.
// Statuses and enum numbers are written out, so that the headers are checked too.
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <iterator>
#include <map>
#include <string>
#include <thread>

#include "acl_helpers.h"
#include "aclnn/opdev/float4_e2m1.h"
#include "aclnnop/aclnn_copy.h"
#include "aclnnop/aclnn_npu_format_cast.h"
#include "aclnnop/aclnn_quant_matmul_v5.h"
#include "aclnnop/aclnn_trans_quant_param_v3.h"
#include "aclnnop/aclnn_weight_quant_preprocess.h"

#define EXPECT(holds) ((holds) ? (void)0 : (printf("line %d: %s\n", __LINE__, #holds), exit(1)))
#define SCENARIO(name)                                 \
    void name();                                       \
    const bool name##_listed = (all[#name] = name, 1); \
    void name()

using Floats = std::vector<float>;
std::map<std::string, void (*)()> all;
char **arguments;
uint64_t size;
aclOpExecutor *executor;

// Programs keep these in pointers of exactly these types.
aclError (*const freeMemory)(void *) = aclrtFree;
aclnnStatus (*const destroyTensor)(const aclTensor *) = aclDestroyTensor;

char *allocate(size_t bytes) {
    void *memory = nullptr;
    CHECK(aclrtMalloc(&memory, bytes, ACL_MEM_MALLOC_NORMAL_ONLY));
    return static_cast<char *>(memory);
}

int copy(void *dst, const void *src, size_t bytes) {
    return aclrtMemcpy(dst, bytes, src, bytes, ACL_MEMCPY_DEFAULT);
}

aclTensor *floatsAt(void *data, int64_t count) {
    return aclCreateTensor(&count, 1, aclDataType::ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, &count, 1,
                           data);
}

int launchCopy(aclTensor *dst, const aclTensor *src, aclrtStream stream) {
    CHECK(aclnnInplaceCopyGetWorkspaceSize(dst, src, &size, &executor));
    return aclnnInplaceCopy(nullptr, 0, executor, stream);
}

Dims dims(aclnnStatus (*get)(const aclTensor *, int64_t **, uint64_t *), const aclTensor *tensor) {
    int64_t *array = nullptr;
    uint64_t count = 0;
    CHECK(get(tensor, &array, &count));
    const Dims values(array, array + count);
    delete[] array;
    return values;
}

bool errorSays(const char *words) {
    const char *text = aclGetRecentErrMsg();
    return text && strstr(text, words);
}

struct Pair : Card {
    const Floats values = {1, 2, 3, 4, 5, 6, 7, 8};
    const Tensor src{ACL_FLOAT, {8}}, dst{ACL_FLOAT, {8}};
    explicit Pair(const char *config = nullptr) : Card(config) { src.write(values); }
};

SCENARIO(lifecycle) {
    void *memory;
    EXPECT(!aclGetRecentErrMsg());
    EXPECT(aclInit("/no/such/file") == 100003 && aclInit("") == 0 && aclInit(nullptr) == 100002);
    EXPECT(errorSays("/no/such/file") && !aclGetRecentErrMsg());
    EXPECT(aclrtMalloc(&memory, 8, ACL_MEM_MALLOC_HUGE_FIRST) == 107002);
    EXPECT(aclrtSetDevice(1) == 107001 && aclrtSetDevice(0) == 0);
    int32_t device = -1;
    uint32_t count = 0;
    aclrtRunMode mode = ACL_DEVICE;
    EXPECT(aclrtGetDevice(&device) + aclrtGetDeviceCount(&count) + aclrtGetRunMode(&mode) == 0);
    EXPECT(device == 0 && count == 1 && mode == 1 && aclrtGetDevice(nullptr) == 100000);
    EXPECT(std::string(aclrtGetSocName()) == "Ascend950PR_9599");

    aclrtContext first, second, current;
    aclrtStream stream;
    EXPECT(aclrtGetCurrentContext(&first) == 0 && aclrtCreateStream(&stream) == 0);
    EXPECT(aclrtCreateContext(&second, 0) == 0 && aclrtGetCurrentContext(&current) == 0);
    EXPECT(current == second && aclrtSynchronizeStream(stream) == 107003);
    EXPECT(aclrtDestroyContext(second) == 0 && aclrtSynchronizeDevice() == 107002);
    EXPECT(aclrtSetCurrentContext(first) == 0 && aclrtSynchronizeDevice() == 0);
    EXPECT(aclrtSynchronizeStreamWithTimeout(stream, -1) + aclrtSynchronizeStream(nullptr) == 0);
    EXPECT(aclrtDestroyStream(stream) == 0 && aclrtSynchronizeStream(stream) == 107003);
    EXPECT(aclnnInit(nullptr) == OK && aclnnFinalize() == OK && aclrtResetDevice(0) == 0);
    EXPECT(aclFinalize() == 0 && aclFinalize() == 100037 && aclInit(nullptr) == 0);
}

SCENARIO(copies) {
    const Card card;
    void *memory, *pinned;
    EXPECT(aclrtMalloc(nullptr, 8, ACL_MEM_MALLOC_HUGE_FIRST) == 100000);
    EXPECT(aclrtMalloc(&memory, 0, ACL_MEM_MALLOC_HUGE_FIRST) == 100000);
    EXPECT(aclrtMalloc(&memory, 1ull << 40, ACL_MEM_MALLOC_HUGE_FIRST) == 207001);
    EXPECT(aclrtMalloc(&memory, SIZE_MAX, ACL_MEM_MALLOC_HUGE_FIRST) == 207001);
    const std::vector<uint8_t> bytes = someBytes((9 << 20) + 5, 1);
    std::vector<uint8_t> back(bytes.size());
    char *a = allocate(bytes.size()), *b = allocate(bytes.size() + 64), host[8] = {};
    EXPECT(reinterpret_cast<uintptr_t>(a) % 64 == 0 && copy(nullptr, nullptr, 0) == 0);
    EXPECT(copy(a, nullptr, 8) == 100000 && copy(a, a, 8) == 0);
    EXPECT(aclrtMemcpy(a, 8, host, 8, ACL_MEMCPY_INNER_DEVICE_TO_DEVICE) == 100000);
    EXPECT(aclrtMemcpy(a, 7, host, 8, ACL_MEMCPY_HOST_TO_DEVICE) == 107000);
    // The pointers decide the direction, and destMax is only a claim.
    EXPECT(aclrtMemcpy(a, SIZE_MAX, bytes.data(), bytes.size(), ACL_MEMCPY_DEVICE_TO_HOST) == 0);
    EXPECT(copy(b + 64, a, bytes.size()) == 0 && copy(back.data(), b + 64, back.size()) == 0);
    EXPECT(back == bytes);

    EXPECT(aclrtMallocHost(&pinned, 8) == 0 && reinterpret_cast<uintptr_t>(pinned) % 64 == 0);
    EXPECT(aclrtMemset(pinned, 8, 'x', 8) == 0 && aclrtMemset(a, 4, 0, 5) != 0);
    EXPECT(aclrtMemcpyAsync(a, 8, pinned, 8, ACL_MEMCPY_HOST_TO_DEVICE, card.stream) == 0);
    EXPECT(aclrtMemsetAsync(a + 2, 6, 0x100 + 'y', 3, card.stream) == 0);
    EXPECT(aclrtMemcpyAsync(pinned, 8, a, 8, ACL_MEMCPY_DEVICE_TO_HOST, card.stream) == 0);
    EXPECT(aclrtSynchronizeStream(card.stream) == 0 && copy(host, pinned, 8) == 0);
    EXPECT(memcmp(host, "xxyyyxxx", 8) == 0);
    EXPECT(freeMemory(nullptr) == 100000 && aclrtFree(a + 64) == 107000);
    EXPECT(aclrtFree(pinned) == 107000 && aclrtFreeHost(a) == 107000 && aclrtFreeHost(pinned) == 0);
    EXPECT(aclrtFree(a) == 0 && aclrtFree(a) == 107000);
}

SCENARIO(descriptors) {
    const Card card;
    EXPECT(!aclCreateTensor(nullptr, 2, ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, nullptr, 0, nullptr));
    const int64_t shape[] = {20, 40}, flat[] = {800};
    aclTensor *tensor = aclCreateTensor(shape, 2, ACL_FLOAT4_E2M1, nullptr, 6, ACL_FORMAT_ND, flat,
                                        1, &size);
    int64_t offset;
    aclFormat format;
    aclDataType dtype;
    void *data;
    EXPECT(dims(aclGetViewShape, tensor) == Dims({20, 40}));
    EXPECT(dims(aclGetViewStrides, tensor) == Dims({40, 1}));
    EXPECT(dims(aclGetStorageShape, tensor) == Dims({800}));
    EXPECT(aclGetViewOffset(tensor, &offset) + aclGetFormat(tensor, &format) == 0);
    EXPECT(aclGetDataType(tensor, &dtype) + aclGetRawTensorAddr(tensor, &data) == 0);
    EXPECT(offset == 6 && format == 2 && dtype == 40 && data == &size);
    EXPECT(aclSetRawTensorAddr(tensor, &data) + aclGetRawTensorAddr(tensor, &data) == 0);
    EXPECT(data == &data && aclGetFormat(nullptr, &format) == 161001);
    EXPECT(aclGetFormat(tensor, nullptr) == 161001);

    int64_t *storage;
    uint64_t rank;
    int actual = 77;
    const auto sizing = aclnnNpuFormatCastCalculateSizeAndFormat;
    EXPECT(sizing(tensor, 29, ACL_FLOAT, &storage, &rank, &actual) == 0 && actual == 77);
    delete[] storage;
    EXPECT(sizing(tensor, 29, ACL_FLOAT8_E4M3FN, &storage, &rank, &actual) == 0);
    EXPECT(actual == 51 && Dims(storage, storage + rank) == Dims({2, 2, 16, 32}));
    delete[] storage;
    EXPECT(sizing(tensor, 51, -1, &storage, &rank, &actual) == 361001);
    EXPECT(sizing(nullptr, 29, -1, &storage, &rank, &actual) == 161002);

    // Phase one overwrites the caller's descriptors.
    const Tensor src(ACL_INT8, {20, 40}, {}, ACL_FORMAT_ND, {800});
    const Tensor dst(ACL_INT8, {20, 40}, {}, ACL_FORMAT_FRACTAL_NZ, {2, 2, 16, 32});
    CHECK(aclnnNpuFormatCastGetWorkspaceSize(src, dst, &size, &executor));
    EXPECT(dims(aclGetStorageShape, src) == Dims({20, 40}));
    const Tensor scale(ACL_FLOAT, {3}), words(ACL_INT64, {3});
    CHECK(aclnnTransQuantParamV3GetWorkspaceSize(scale, nullptr, 1, words, &size, &executor));
    EXPECT(aclGetDataType(words, &dtype) == 0 && dtype == 10);

    EXPECT(destroyTensor(nullptr) == 0 && destroyTensor(tensor) == 0);
    EXPECT(destroyTensor(tensor) != 0 && errorSays("stale-tensor"));
    const std::map<int, size_t> sizes = {{-1, 0}, {0, 4},  {9, 8},  {13, 0}, {17, 16},
                                         {27, 2}, {29, 1}, {30, 1}, {38, 8}, {40, 8}};
    for (auto each : sizes) EXPECT(aclDataTypeSize(aclDataType(each.first)) == each.second);
}

SCENARIO(executors) {
    const Pair p;
    EXPECT(aclnnInplaceCopyGetWorkspaceSize(p.dst, p.src, nullptr, &executor) == 161001);
    EXPECT(aclnnInplaceCopyGetWorkspaceSize(p.dst, nullptr, &size, &executor) == 161001);
    EXPECT(aclnnInplaceCopy(nullptr, 0, nullptr, p.stream) == 161001);
    EXPECT(aclSetAclOpExecutorRepeatable(nullptr) == 561103);
    EXPECT(aclDestroyAclOpExecutor(nullptr) == 561103);
    CHECK(aclnnInplaceCopyGetWorkspaceSize(p.dst, p.src, &size, &executor));
    EXPECT(aclnnInplaceCopy(nullptr, 8, executor, p.stream) == 161001);
    EXPECT(aclnnInplaceCopy(nullptr, 0, executor, p.stream) != 0 && errorSays("stale-executor"));

    CHECK(aclnnInplaceCopyGetWorkspaceSize(p.dst, p.src, &size, &executor));
    CHECK(aclSetAclOpExecutorRepeatable(executor));
    p.src.write(Floats(8, 9));  // Phase one moves no data.
    p.run(aclnnInplaceCopy, size, executor);
    EXPECT(p.dst.read<float>() == Floats(8, 9));
    const Tensor otherSrc(ACL_FLOAT, {8}), otherDst(ACL_FLOAT, {8});
    otherSrc.write(p.values);
    CHECK(aclSetInputTensorAddr(executor, 0, p.src, otherSrc.data));
    CHECK(aclSetOutputTensorAddr(executor, 0, otherDst, otherDst.data));
    p.run(aclnnInplaceCopy, size, executor);
    EXPECT(otherDst.read<float>() == p.values && p.dst.read<float>() == Floats(8, 9));
    CHECK(aclSetTensorAddr(executor, 1, otherDst, p.dst.data));
    p.run(aclnnInplaceCopy, size, executor);
    EXPECT(p.dst.read<float>() == p.values);
    EXPECT(aclSetTensorAddr(executor, 9, p.src, p.src.data) == 161002);
    EXPECT(aclDestroyAclOpExecutor(executor) == 0 && aclDestroyAclOpExecutor(executor) != 0);
}

SCENARIO(reuse) {
    const Card card;
    const Tensor weight(ACL_FLOAT4_E2M1, {64, 16}, {1, 64});
    const Tensor scale(ACL_FLOAT8_E8M0, {1, 16, 2}, {2, 2, 1});
    const Tensor out(ACL_FLOAT4_E2M1, {64, 16}, {}, ACL_FORMAT_FRACTAL_NZ_C0_32, {2, 1, 16, 32});
    const auto plan = [&](uint64_t *workspaceSize, aclOpExecutor **planned) {
        return aclnnWeightQuantPreprocessGetWorkspaceSize(
            weight, scale, nullptr, nullptr, ACL_FLOAT8_E4M3FN, ACL_FLOAT8_E8M0, 32, out, scale,
            nullptr, nullptr, workspaceSize, planned);
    };
    EXPECT(plan(nullptr, nullptr) == 561103 && errorSays("workspaceSize is null"));
    EXPECT(plan(&size, nullptr) == 561103 && errorSays("executor is null"));
    CHECK(plan(&size, &executor));
    EXPECT(plan(&size, &executor) == 161002 && errorSays("transposed the aclTensor weight"));
}

SCENARIO(pool) {
    const Card card;
    char *pool = allocate(8ull << 30), *far = pool + (7ull << 30);
    const Floats values = {1, 2, 3, 4};
    Floats back(4);
    CHECK(copy(pool + 64, values.data(), 16));
    CHECK(launchCopy(floatsAt(pool + 128, 4), floatsAt(pool + 64, 4), card.stream));
    CHECK(launchCopy(floatsAt(far, 4), floatsAt(pool + 128, 4), card.stream));
    CHECK(aclrtSynchronizeStream(card.stream));
    EXPECT(copy(back.data(), far, 16) == 0 && back == values);
}

SCENARIO(threads) {
    const Card card;
    std::vector<std::thread> workers;
    for (uint32_t seed = 0; seed < 4; ++seed) {
        workers.emplace_back([seed] {
            EXPECT(aclrtSynchronizeDevice() == 107002 && errorSays("no-context"));
            CHECK(aclrtSetDevice(0));
            for (int round = 0; round < 20; ++round) {
                const Tensor tensor(ACL_UINT8, {5000});
                tensor.write(someBytes(5000, seed));
                EXPECT(tensor.read() == someBytes(5000, seed));
            }
            CHECK(aclrtResetDevice(0));
        });
    }
    for (std::thread &worker : workers) worker.join();
    EXPECT(!aclGetRecentErrMsg() && aclrtSynchronizeDevice() == 0);
}

SCENARIO(forks) {
    const Card card;
    int status = -1;
    if (const pid_t child = fork()) {
        waitpid(child, &status, 0);
    } else {
        exit(aclrtSynchronizeDevice() == 500000 && errorSays("forked") ? 0 : 1);
    }
    EXPECT(status == 0 && aclrtSynchronizeDevice() == 0);
}

SCENARIO(churn) {
    const Card card;
    for (int round = 0; round < 200; ++round) CHECK(aclrtFree(allocate(64 << 20)));
}

SCENARIO(refused) {
    const Card card;
    const Tensor weight(ACL_FLOAT4_E2M1, {8, 48}), x(ACL_FLOAT8_E4M3FN, {1, 48});
    const Tensor scale(ACL_FLOAT16, {8, 2}), y(ACL_UINT64, {1, 8}), out(ACL_FLOAT16, {1, 8});
    const auto plan = [&](const aclTensor *x1) {
        return aclnnQuantMatmulV5GetWorkspaceSize(x1, weight, nullptr, scale, y, nullptr, nullptr,
                                                  nullptr, nullptr, false, true, 32, out, &size,
                                                  &executor);
    };
    EXPECT(plan(x) == 161002);
    puts(aclGetRecentErrMsg());
    EXPECT(plan(Tensor(ACL_INT8, {1, 48})) == 561000 && errorSays("not modelled"));
}

SCENARIO(copy_overrun) {
    const Card card;
    char host[65] = {};
    EXPECT(copy(allocate(64), host, 65) == 107000 && errorSays("64 bytes"));
}

SCENARIO(copy_underrun) {
    const Card card;
    char host[16];
    EXPECT(copy(host, allocate(64) - 8, 16) == 107000);
}

SCENARIO(storage_overrun) {
    const Pair p;
    const int64_t view = 8, storage = 4;
    const aclTensor *src =
        aclCreateTensor(&view, 1, ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, &storage, 1, p.src.data);
    CHECK(launchCopy(p.dst, src, p.stream));
    EXPECT(aclrtSynchronizeStream(p.stream) == 507035);
}

SCENARIO(padding_overrun) {
    const Card card;
    char host[64] = {};
    CHECK(copy(allocate(40), host, 64));
}

SCENARIO(kernel_overrun) {
    const Pair p;
    CHECK(launchCopy(floatsAt(allocate(32), 16), Tensor(ACL_FLOAT, {16}), p.stream));
    EXPECT(aclrtSynchronizeStream(p.stream) == 507035 && errorSays("overrun"));
}

SCENARIO(copy_after_free) {
    const Card card;
    char *memory = allocate(64), host[8];
    CHECK(aclrtFree(memory));
    allocate(64);
    EXPECT(copy(host, memory, 8) == 107000);
}

SCENARIO(launch_after_free) {
    const Pair p;
    char *memory = allocate(32);
    CHECK(aclrtFree(memory));
    CHECK(launchCopy(floatsAt(memory, 8), p.src, p.stream));
    EXPECT(aclrtSynchronizeDevice() == 507035);
}

SCENARIO(host_tensor) {
    const Pair p;
    float host[8] = {};
    CHECK(launchCopy(p.dst, floatsAt(host, 8), p.stream));
    EXPECT(aclrtSynchronizeStream(p.stream) == 507035);
}

SCENARIO(second_launch) {
    const Pair p;
    CHECK(launchCopy(p.dst, p.src, p.stream));
    EXPECT(aclnnInplaceCopy(nullptr, 0, executor, p.stream) != 0);
    CHECK(aclrtSynchronizeStream(p.stream));
}

SCENARIO(tensor_destroyed) {
    const Pair p;
    CHECK(aclnnInplaceCopyGetWorkspaceSize(p.dst, Tensor(ACL_FLOAT, {8}), &size, &executor));
    EXPECT(aclnnInplaceCopy(nullptr, 0, executor, p.stream) != 0);
}

SCENARIO(never_written) {
    const Pair p;
    CHECK(aclrtMemset(p.dst.data, 32, 0, 30));
    for (int round = 0; round < 3; ++round) p.dst.read();
}

SCENARIO(copy_before_synchronize) {
    const Pair p;
    CHECK(launchCopy(p.dst, p.src, p.stream));
    p.src.read();  // Two reads do not race.
    p.dst.read();
    CHECK(aclrtSynchronizeStream(p.stream));
}

SCENARIO(free_before_synchronize) {
    const Pair p;
    CHECK(launchCopy(Tensor(ACL_FLOAT, {8}), p.src, p.stream));
    CHECK(aclrtSynchronizeStream(p.stream));
}

SCENARIO(two_streams) {
    const Pair p;
    const Tensor third(ACL_FLOAT, {8});
    CHECK(launchCopy(p.dst, p.src, p.stream));
    CHECK(launchCopy(third, p.dst, nullptr));
    CHECK(aclrtSynchronizeDevice());
}

SCENARIO(crash) {
    const Pair p;
    CHECK(launchCopy(p.dst, p.src, p.stream));
    printf("%d\n", *static_cast<volatile char *>(p.dst.data));
}

SCENARIO(two_sessions) {
    static struct Late {
        ~Late() { two_streams(); }
    } late;
    const Pair p;
    CHECK(launchCopy(p.dst, p.src, p.stream));
    CHECK(aclrtSynchronizeDevice());
}

SCENARIO(simulator_dies) {
    const Card card;
    std::ifstream children("/proc/self/task/" + std::to_string(getpid()) + "/children");
    pid_t child = 0;
    if (!(children >> child)) exit(77);
    kill(child, SIGKILL);
    EXPECT(aclrtSynchronizeDevice() == 500000 && aclrtSynchronizeDevice() == 500000);
}

SCENARIO(init) {
    for (char **path = arguments; *path; ++path) {
        const aclError status = aclInit(*path);
        printf("%d\n", status);
        if (status == 0) aclFinalize();
    }
}

SCENARIO(dump_at_run_time) {
    const Pair p;
    EXPECT(aclmdlSetDump(arguments[0]) != 0);
    CHECK(aclnnInplaceCopyGetWorkspaceSize(p.dst, p.src, &size, &executor));
    EXPECT(aclmdlInitDump() == 0 && aclmdlSetDump(arguments[0]) == 0);
    p.run(aclnnInplaceCopy, size, executor);
    CHECK(launchCopy(p.dst, p.src, p.stream));  // Only this one is dumped.
    EXPECT(aclrtSynchronizeDevice() == 0 && aclmdlFinalizeDump() == 0);
    CHECK(launchCopy(p.dst, p.src, p.stream));
    CHECK(aclrtSynchronizeDevice());
}

std::vector<char> contents(const char *path) {
    std::ifstream file(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
}

template <class Item>
void save(const char *path, const std::vector<Item> &items) {
    std::ofstream(path, std::ios::binary)
        .write(reinterpret_cast<const char *>(items.data()), items.size() * sizeof(Item));
}

SCENARIO(conversions) {
    const std::vector<char> given = contents("floats.bin");
    std::vector<aclFloat16> halves;
    std::vector<uint8_t> codes;
    Floats widened;
    for (size_t at = 0; at < given.size(); at += sizeof(float)) {
        float value;
        memcpy(&value, &given[at], sizeof value);
        halves.push_back(aclFloatToFloat16(value));
        codes.push_back(op::Float4E2M1(value).value);
    }
    for (int code = 0; code < 65536; ++code) widened.push_back(aclFloat16ToFloat(code));
    save("halves.bin", halves);
    save("codes.bin", codes);
    save("widened.bin", widened);
}

SCENARIO(tcg) {
    const Card card;
    const int64_t K = 96, N = 72, G = 3;
    const bool transposed = arguments[0] == std::string("transposed");
    const Dims w = transposed ? Dims{1, K} : Dims{N, 1}, s = transposed ? Dims{1, G} : Dims{N, 1};
    const Tensor weight(ACL_FLOAT4_E2M1, {K, N}, w), scale(ACL_BF16, {G, N}, s);
    const Tensor outWeight(ACL_FLOAT4_E2M1, {K, N}, w, aclFormat(transposed ? 2 : 51),
                           transposed ? Dims{K, N} : Dims{3, 6, 16, 32});
    const Tensor outScale(ACL_BF16, {G, N}, s);
    weight.write(contents("weight.bin"));
    scale.write(contents("scale.bin"));
    CHECK(aclnnWeightQuantPreprocessGetWorkspaceSize(
        weight, scale, nullptr, nullptr, ACL_FLOAT8_E4M3FN, ACL_DT_UNDEFINED, 32, outWeight,
        outScale, nullptr, nullptr, &size, &executor));
    card.run(aclnnWeightQuantPreprocess, size, executor);
    save("outWeight.bin", outWeight.read());
    save("outWeightScale.bin", outScale.read());
}

int main(int, char **argv) {
    arguments = argv + 2;
    all.at(argv[1])();
}
