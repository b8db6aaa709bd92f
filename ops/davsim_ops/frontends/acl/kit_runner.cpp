// Runs a list of aclnn calls, and saves each status and raw output. It uses only the public CANN
// API. Build it with build.sh, run it, and judge the folder with `davsim verify`.
//
//   usage: kit [FOLDER [DEVICE_ID]]
#include <sys/stat.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "acl/acl.h"
//@ INCLUDES

namespace {

//@ CONSTANTS

const int kNull = -2;  // In place of a dtype: a null pointer inside a list.

struct Tensor {
    int slot;  // Its place among the op's tensors. A list's items share one, and the rest are null.
    int dtype, format;
    uint64_t rank, storageRank;
    int64_t shape[kMaxRank], strides[kMaxRank], offset, storage[kMaxRank];
    size_t bytes;
    const char *before, *after;  // The file that fills it, and the one that it is saved to.
};

// Its kind says which field counts. A list has its length in `number`.
struct Attribute {
    int64_t number;
    double real;
    const char *text;
    int64_t numbers[kMaxNumbers];
};

// The arguments of one call. It destroys what it holds.
class Arguments {
public:
    explicit Arguments(const Attribute *attributes) : attributes_(attributes) {}

    ~Arguments() {
        for (const auto &slot : tensors_) {
            for (aclTensor *tensor : slot) {
                if (tensor) aclDestroyTensor(tensor);
            }
        }
        for (aclTensorList *list : lists_) aclDestroyTensorList(list);
        for (aclIntArray *array : arrays_) aclDestroyIntArray(array);
    }

    void add(int slot, aclTensor *tensor) { tensors_[slot].push_back(tensor); }

    const Attribute &operator[](int slot) const { return attributes_[slot]; }

    aclTensor *tensor(int slot) const {
        return tensors_[slot].empty() ? nullptr : tensors_[slot][0];
    }

    aclTensorList *list(int slot) {
        if (tensors_[slot].empty()) return nullptr;
        lists_.push_back(aclCreateTensorList(tensors_[slot].data(), tensors_[slot].size()));
        tensors_[slot].clear();  // The list owns them now.
        return lists_.back();
    }

    aclIntArray *array(int slot) {
        if (attributes_[slot].number == 0) return nullptr;
        arrays_.push_back(aclCreateIntArray(attributes_[slot].numbers, attributes_[slot].number));
        return arrays_.back();
    }

private:
    const Attribute *attributes_;
    std::vector<aclTensor *> tensors_[kMaxTensors];
    std::vector<aclTensorList *> lists_;
    std::vector<aclIntArray *> arrays_;
};

struct Op {
    aclnnStatus (*plan)(Arguments &a, uint64_t *size, aclOpExecutor **executor);
    aclnnStatus (*launch)(void *workspace, uint64_t size, aclOpExecutor *executor, aclrtStream);
};

struct Case {
    const char *name, *record;
    const Op *op;
    bool launch;  // False where only the status is wanted: no result is defined.
    Attribute attributes[kMaxAttributes];
    size_t firstTensor, tensorCount;
};

//@ CASES

#ifdef DAVSIM_ACL
const char kSynthetic[] = "true";  // Built against the simulator: no evidence about a card.
#else
const char kSynthetic[] = "false";
#endif

bool save(const char *path, const void *data, size_t size) {
    FILE *file = fopen(path, "wb");
    if (!file) return false;
    const bool written = fwrite(data, 1, size, file) == size;
    return fclose(file) == 0 && written;
}

bool load(const char *path, std::vector<char> &data) {
    FILE *file = fopen(path, "rb");
    if (!file) return false;
    const bool whole = fread(data.data(), 1, data.size(), file) == data.size() && fgetc(file) < 0;
    fclose(file);
    return whole;
}

// One case, and what it holds on the device.
class Run {
public:
    std::string status = "null", runStatus = "null", error;

    Run(const Case &spec, aclrtStream stream)
        : spec_(spec), stream_(stream), arguments_(spec.attributes) {}

    ~Run() {
        for (void *memory : memory_) aclrtFree(memory);
    }

    bool perform() {
        const Tensor *first = kTensors + spec_.firstTensor, *last = first + spec_.tensorCount;
        for (const Tensor *each = first; each != last; ++each) {
            if (!create(*each)) return false;
        }
        uint64_t size = 0;
        aclOpExecutor *executor = nullptr;
        const aclnnStatus planned = spec_.op->plan(arguments_, &size, &executor);
        status = std::to_string(planned);
        if (planned != 0 || !spec_.launch) return true;

        if (size > 0 && !allocate(size)) return false;
        int ran = spec_.op->launch(size > 0 ? memory_.back() : nullptr, size, executor, stream_);
        if (ran == 0) ran = aclrtSynchronizeStream(stream_);
        runStatus = std::to_string(ran);
        for (const Tensor *each = first; each != last && ran == 0; ++each) {
            if (each->after && !fetch(*each, memory_[each - first])) return false;
        }
        return true;
    }

private:
    bool require(bool holds, const std::string &problem) {
        if (!holds) error = problem;
        return holds;
    }

    bool succeeds(aclError code, const char *function) {
        return require(code == ACL_SUCCESS, function + (" gives " + std::to_string(code)));
    }

    bool allocate(size_t size) {
        void *memory = nullptr;
        const aclError code = aclrtMalloc(&memory, size, ACL_MEM_MALLOC_HUGE_FIRST);
        if (code == ACL_SUCCESS) memory_.push_back(memory);
        return succeeds(code, "aclrtMalloc");
    }

    bool create(const Tensor &t) {
        if (!allocate(t.bytes > 0 ? t.bytes : 64)) return false;
        if (t.dtype == kNull) {
            arguments_.add(t.slot, nullptr);
            return true;
        }
        if (t.before) {
            std::vector<char> host(t.bytes);
            const bool loaded = load(t.before, host);
            if (!require(loaded, std::string("cannot read ") + t.before)) return false;
            const aclError code = aclrtMemcpy(memory_.back(), t.bytes, host.data(), t.bytes,
                                              ACL_MEMCPY_HOST_TO_DEVICE);
            if (!succeeds(code, "aclrtMemcpy")) return false;
        }
        aclTensor *tensor = aclCreateTensor(t.shape, t.rank, static_cast<aclDataType>(t.dtype),
                                            t.strides, t.offset, static_cast<aclFormat>(t.format),
                                            t.storage, t.storageRank, memory_.back());
        arguments_.add(t.slot, tensor);
        return require(tensor != nullptr, "aclCreateTensor gives null");
    }

    bool fetch(const Tensor &t, const void *memory) {
        std::vector<char> host(t.bytes);
        const aclError code =
            aclrtMemcpy(host.data(), t.bytes, memory, t.bytes, ACL_MEMCPY_DEVICE_TO_HOST);
        return succeeds(code, "aclrtMemcpy") &&
               require(save(t.after, host.data(), t.bytes), std::string("cannot write ") + t.after);
    }

    const Case &spec_;
    aclrtStream stream_;
    Arguments arguments_;
    std::vector<void *> memory_;
};

// Returns whether the case's record was saved, and says that the case was finished.
bool runAndRecord(const Case &spec, aclrtStream stream) {
    Run run(spec, stream);
    const bool finished = run.perform();
    const char *soc = aclrtGetSocName();
    const std::string record = "{\"status\": " + run.status + ", \"run_status\": " + run.runStatus +
                               ", \"error\": " + (finished ? "null" : '"' + run.error + '"') +
                               ", \"soc\": \"" + (soc ? soc : "") +
                               "\", \"synthetic\": " + kSynthetic + "}\n";
    const bool saved = save(spec.record, record.data(), record.size());
    printf("%s: %s\n", spec.name,
           !saved ? "cannot save its record" : finished ? ("status " + run.status).c_str()
                                                        : run.error.c_str());
    fflush(stdout);
    return finished && saved;
}

bool enter(const std::string &folder) {
    return access((folder + "/" + kCaseFile).c_str(), F_OK) == 0 && chdir(folder.c_str()) == 0;
}

std::string folderOf(const std::string &path) { return path.substr(0, path.rfind('/')); }

}  // namespace

int main(int argc, char **argv) {
    if (!(argc > 1 ? enter(argv[1])
                   : enter(folderOf(argv[0])) || enter(".") || enter(folderOf(__FILE__)))) {
        fprintf(stderr, "cannot find %s: name the kit's folder as the argument\n", kCaseFile);
        return 2;
    }
    mkdir(kResults, 0777);
    for (const Case &spec : kCases) remove(spec.record);  // An earlier run must not count.

    const int32_t device = argc > 2 ? atoi(argv[2]) : 0;
    aclrtStream stream = nullptr;
    aclError code = aclInit(nullptr);
    if (code == ACL_SUCCESS) code = aclrtSetDevice(device);
    if (code == ACL_SUCCESS) code = aclrtCreateStream(&stream);
    if (code != ACL_SUCCESS) {
        fprintf(stderr, "cannot open device %d: status %d\n", device, code);
        return 2;
    }
    bool complete = true;
    for (const Case &spec : kCases) complete = runAndRecord(spec, stream) && complete;
    aclrtDestroyStream(stream);
    aclrtResetDevice(device);
    aclFinalize();
    return complete ? 0 : 2;
}
