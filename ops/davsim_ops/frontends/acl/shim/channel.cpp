// Starts the simulator on the first call, and carries requests to it.
// Nothing here has a destructor, so calls from a program's static destructors still work.
#include "channel.h"

#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "interpreter.h"

namespace davsim {
namespace {

constexpr int kChildSocket = 3, kChildWindow = 4, kFirstFreeDescriptor = 10;
constexpr size_t kErrorBytes = 8192;

pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
int socket_to_child = -1;
char *shared_window = nullptr;
char why_broken[1024];  // Not empty once no call can be served.
bool in_exchange = false;
uint64_t threads_seen = 0;

thread_local uint64_t thread_number = 0;
thread_local char error_text[kErrorBytes], error_handed_out[kErrorBytes];

void break_off(const std::string &why) {
    snprintf(why_broken, sizeof why_broken, "%s", why.c_str());
    if (socket_to_child >= 0) close(socket_to_child);
    socket_to_child = -1;
}

void after_fork_in_child() {
    mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    break_off("a forked child cannot use the device that its parent opened");
}

// Keeps a descriptor clear of the standard streams and of the numbers that the child expects.
int moved_up(int descriptor) {
    if (descriptor < 0) return descriptor;
    const int moved = fcntl(descriptor, F_DUPFD_CLOEXEC, kFirstFreeDescriptor);
    close(descriptor);
    return moved;
}

int spawn(const char *python, int socket, int window) {
    std::vector<const char *> arguments = {python, "-I", "-c", kBootstrap}, environment;
    for (const char *folder : kImportPath) arguments.push_back(folder);
    arguments.push_back(nullptr);
    for (char **entry = environ; entry && *entry; ++entry) {
        if (strncmp(*entry, "LD_PRELOAD=", 11) != 0) environment.push_back(*entry);
    }
    environment.push_back(nullptr);

    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawn_file_actions_adddup2(&files, socket, kChildSocket);
    posix_spawn_file_actions_adddup2(&files, window, kChildWindow);
    // In a session of its own the child outlives Ctrl-C, and can finish the trace.
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
    pid_t child;
    const int error = posix_spawnp(&child, python, &files, &attributes,
                                   const_cast<char **>(arguments.data()),
                                   const_cast<char **>(environment.data()));
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return error;
}

void start() {
    // The window counts as a file, and passing the limit would kill the program without a word.
    rlimit file_size;
    if (getrlimit(RLIMIT_FSIZE, &file_size) == 0 && file_size.rlim_cur < kWindowBytes) {
        return break_off("the simulator needs a file size limit of at least " +
                         std::to_string(kWindowBytes) + " bytes: raise `ulimit -f`");
    }
    const char *chosen = getenv("DAVSIM_PYTHON");
    const char *python = chosen && *chosen ? chosen : kPython;
    int ends[2] = {-1, -1};
    socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);
    socket_to_child = moved_up(ends[0]);
    const int theirs = moved_up(ends[1]), window = moved_up(memfd_create("davsim", MFD_CLOEXEC));
    void *mapped = MAP_FAILED;
    if (socket_to_child >= 0 && theirs >= 0 && ftruncate(window, kWindowBytes) == 0) {
        mapped = mmap(nullptr, kWindowBytes, PROT_READ | PROT_WRITE, MAP_SHARED, window, 0);
    }
    const int error = mapped == MAP_FAILED ? errno : spawn(python, theirs, window);
    close(theirs);
    close(window);
    if (error) {
        return break_off(std::string("cannot start the simulator with ") + python + ": " +
                         strerror(error) + "; run `davsim acl-home` and build again, or set "
                         "DAVSIM_PYTHON");
    }
    shared_window = static_cast<char *>(mapped);
    pthread_atfork(nullptr, nullptr, after_fork_in_child);
}

bool transfer(void *data, size_t size, bool sending) {
    for (char *next = static_cast<char *>(data); size > 0;) {
        const ssize_t done = sending ? send(socket_to_child, next, size, MSG_NOSIGNAL)
                                     : recv(socket_to_child, next, size, 0);
        if (done < 0 && errno == EINTR) continue;
        if (done <= 0) return false;
        next += done;
        size -= done;
    }
    return true;
}

void remember(const std::string &error) {
    size_t used = strlen(error_text);
    if (used + error.size() >= kErrorBytes) used = 0;  // The newest matters most.
    snprintf(error_text + used, kErrorBytes - used, "%s", error.c_str());
}

Reply broken(const char *function) {
    const std::string error = function + (": " + std::string(why_broken)) + "\n";
    remember(error);
    fprintf(stderr, "davsim: error: %s", error.c_str());
    return {ACL_ERROR_INTERNAL_ERROR, {}};
}

// Runs after the program's own static destructors. Once it returns, the trace is in place.
__attribute__((destructor)) void at_exit() {
    Turn turn;
    if (socket_to_child >= 0 && !in_exchange) ask("exit");
    break_off("the program is exiting");
}

}  // namespace

Turn::Turn() { pthread_mutex_lock(&mutex); }
Turn::~Turn() { pthread_mutex_unlock(&mutex); }
char *Turn::window() const { return shared_window; }

int Reply::into_array(int64_t **array, uint64_t *count) const {
    if (status != ACL_SUCCESS) return status;
    *count = values.size();
    *array = new int64_t[values.size()];
    for (size_t at = 0; at < values.size(); ++at) (*array)[at] = values[at];
    return status;
}

std::string encode(Name name) { return '"' + std::string(name.identifier) + '"'; }

std::string encode(uint64_t size) { return std::to_string(size); }

// As its bits: JSON has no NaN, and printf follows the program's locale.
std::string encode(double real) {
    uint64_t bits = 0;
    memcpy(&bits, &real, sizeof bits);
    return encode(bits);
}

std::string encode(Dims dims) {
    if (!dims.values) return "null";
    std::string list = "[";
    for (uint64_t at = 0; at < dims.count; ++at) list += (at ? "," : "") + encode(dims.values[at]);
    return list + "]";
}

// A path is any bytes, so it goes as a list of them.
std::string encode(Text text) {
    std::string list;
    for (const char *at = text.bytes; at && *at; ++at) {
        list += (list.empty() ? "" : ",") + encode(static_cast<unsigned char>(*at));
    }
    return "[" + list + "]";
}

// A request is one line of JSON. A reply is a head, and then the three parts that it measures.
Reply exchange(const char *function, const std::string &arguments) {
    Turn turn;
    if (!why_broken[0] && socket_to_child < 0) start();
    if (why_broken[0]) return broken(function);
    if (!thread_number) thread_number = ++threads_seen;

    std::string line = "[" + encode(Name{function}) + "," + encode(thread_number) + arguments;
    line += "]\n";
    struct {
        int64_t status, values, error_bytes, diagnostic_bytes;
    } head = {};
    in_exchange = true;
    bool alive = transfer(&line[0], line.size(), true) && transfer(&head, sizeof head, false);
    Reply reply = {static_cast<int>(head.status), std::vector<int64_t>(head.values)};
    std::string error(head.error_bytes, 0), diagnostics(head.diagnostic_bytes, 0);
    alive = alive && transfer(reply.values.data(), head.values * sizeof(int64_t), false) &&
            transfer(&error[0], error.size(), false) &&
            transfer(&diagnostics[0], diagnostics.size(), false);
    in_exchange = false;
    if (!alive) {
        break_off("the simulator's process has ended; anything it said is above");
        return broken(function);
    }
    if (!error.empty()) remember(error);
    if (!diagnostics.empty()) fputs(diagnostics.c_str(), stderr);
    return reply;
}

}  // namespace davsim

const char *aclGetRecentErrMsg() {
    using namespace davsim;
    if (!error_text[0]) return nullptr;
    strcpy(error_handed_out, error_text);
    error_text[0] = 0;
    return error_handed_out;
}
