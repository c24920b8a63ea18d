// A stand-in for libcudart, so that the CUDA build of PyTorch runs on a machine with no GPU.
//
// Device memory is host memory. Work on a stream runs as late as CUDA allows, fresh memory is
// poisoned, and vector clocks report accesses that no event or synchronisation orders.
// Kernels are traced but never run. Every call fails in a child forked after CUDA started.

#include <cuda_runtime_api.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

using Stream = CUstream_st;
using Clock = std::map<Stream*, long>;  // per stream, how many operations are known to be over

struct CUstream_st {
  int device, id;
  long issued = 0, done = 0;
  double ready_at = 0;  // wall time at which everything issued is over
  Clock clock;
  std::deque<std::function<void()>> pending;
};

struct CUevent_st {
  int device;
  unsigned flags;
  Stream* stream = nullptr;
  long position = 0;
  double ready_at = 0;
  Clock clock;
  int polls = 0;
};

namespace {

constexpr int kDevices = 4;
constexpr int kPinnedHost = -1;
constexpr int kPollsUntilReady = 3;  // an event that nobody waits for completes on this query

struct Block { size_t size; int device; };
struct Access { const char *begin, *end; Stream* stream; long position; bool write; };

struct Device {
  Stream default_stream;
  bool has_context = false;
  int streams_made = 0;
  size_t used = 0;
  std::map<double, double> engines[2];  // per direction, the start and end of each booked copy
};

struct State {
  std::mutex mutex;
  Device devices[kDevices];
  std::vector<Stream*> streams;
  Clock host;
  std::vector<Access> accesses;
  std::map<const char*, Block> blocks;
  std::string trace, races;
  bool tracing = false, registering_fails = false;
  double seconds_per_byte = 0;
  size_t capacity = 8ul << 30;

  State() {
    for (int i = 0; i < kDevices; i++) {
      devices[i].default_stream.device = i;
      devices[i].default_stream.id = 0;
      streams.push_back(&devices[i].default_stream);
    }
  }
};

State& G = *new State;  // never destroyed: PyTorch calls in from static destructors
thread_local int current = 0;
thread_local cudaStream_t launch_stream;
thread_local cudaError_t pending_error = cudaSuccess;
using Lock = std::unique_lock<std::mutex>;

// An error also stays pending on its thread, where the next kernel launch finds it.
cudaError_t fail(cudaError_t error) { return pending_error = error; }

int device_count() { return getenv("ONE_GPU") ? 1 : kDevices; }

std::atomic<bool> started = false;
bool forked = false;
const int fork_hook = pthread_atfork(nullptr, nullptr, [] { forked = started; });
// Shared with forked children, because PyTorch swallows some of these failures.
auto& calls_in_forks = *new (mmap(nullptr, 4096, PROT_READ | PROT_WRITE,
                                  MAP_SHARED | MAP_ANONYMOUS, -1, 0)) std::atomic<int>(0);

#define ENTER                                                          \
  if (forked) {                                                        \
    calls_in_forks++;                                                  \
    fprintf(stderr, "stand-in CUDA: %s in a forked child\n", __func__); \
    return fail(cudaErrorInitializationError);                         \
  }                                                                    \
  started = true

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

std::string name(const Stream* s) {
  return s ? "cuda:" + std::to_string(s->device) + "/" + std::to_string(s->id) : "";
}

void trace(const char* call, const Stream* s = nullptr, size_t bytes = 0, std::string detail = "") {
  if (!G.tracing) return;
  G.trace += std::string(call) + "\t" + std::to_string(gettid()) + "\t" + name(s) + "\t" +
             std::to_string(bytes) + "\t" + detail + "\n";
}

Device& use_device() {
  G.devices[current].has_context = true;
  return G.devices[current];
}

// Handles 0, 1 and 2 all name the current device's default stream.
Stream* resolve(cudaStream_t handle) {
  return reinterpret_cast<size_t>(handle) > 2 ? handle : &use_device().default_stream;
}

void join(Clock& into, const Clock& from) {
  for (auto [stream, position] : from) into[stream] = std::max(into[stream], position);
}

void enqueue(Stream* s, std::function<void()> work) {
  join(s->clock, G.host);
  s->clock[s] = ++s->issued;
  s->pending.push_back(std::move(work));
}

void run_until(Stream* s, long position) {
  while (s->done < position) {
    auto work = std::move(s->pending.front());
    s->pending.pop_front();
    work();
    s->done++;
  }
}

CUevent_st mark(Stream* s, unsigned flags = 0) {
  return {s->device, flags, s, s->issued, s->ready_at, s->clock};
}

void host_wait(Lock& lock, CUevent_st point) {
  if (double left = point.ready_at - now(); left > 0) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::duration<double>(left));
    lock.lock();
  }
  run_until(point.stream, point.position);
  join(G.host, point.clock);
}

void wait_for_device(Lock& lock, int device) {
  for (Stream* s : std::vector(G.streams))
    if (s->device == device) host_wait(lock, mark(s));
}

const Block* find(const void* address) {
  auto p = static_cast<const char*>(address);
  auto it = G.blocks.upper_bound(p);
  if (it == G.blocks.begin()) return nullptr;
  --it;
  return p < it->first + it->second.size ? &it->second : nullptr;
}

std::string kind(const void* address) {
  auto block = find(address);
  return !block ? "pageable" : block->device == kPinnedHost ? "pinned" : "device";
}

// Notes an access by the operation last enqueued on `s`. Returns whether an earlier write to
// those bytes may still be pending.
bool touch(Stream* s, const void* address, size_t size, bool write) {
  auto begin = static_cast<const char*>(address);
  if (!find(begin)) return false;
  std::erase_if(G.accesses, [](auto& a) { return G.host[a.stream] >= a.position; });
  bool being_written = false;
  for (auto& a : G.accesses) {
    if (a.begin >= begin + size || begin >= a.end) continue;
    being_written |= a.write;
    if ((write || a.write) && s->clock[a.stream] < a.position)
      G.races += std::string(write ? "write" : "read") + " on " + name(s) + " races with " +
                 (a.write ? "write" : "read") + " on " + name(a.stream) + "\n";
  }
  G.accesses.push_back({begin, begin + size, s, s->issued, write});
  return being_written;
}

void* allocate(size_t size, int device) {
  auto p = static_cast<char*>(aligned_alloc(4096, (size / 4096 + 1) * 4096));
  memset(p, 0xA5, size);
  G.blocks[p] = {size, device};
  return p;
}

cudaError_t release(void* p) {
  ENTER;
  Lock lock(G.mutex);
  if (!p) return use_device(), cudaSuccess;
  for (int device = 0; device < kDevices; device++) wait_for_device(lock, device);
  auto block = G.blocks.extract(static_cast<char*>(p)).mapped();
  if (block.device != kPinnedHost) G.devices[block.device].used -= block.size;
  free(p);
  return cudaSuccess;
}

// Copies in one direction take turns. Books the first gap that fits and returns its end.
double book(std::map<double, double>& engine, double earliest, double seconds) {
  std::erase_if(engine, [past = now()](auto& copy) { return copy.second < past; });
  for (auto [start, end] : engine) {
    if (earliest + seconds <= start) break;
    earliest = std::max(earliest, end);
  }
  return engine[earliest] = earliest + seconds;
}

size_t digest(const void* p, size_t size) {
  return std::hash<std::string_view>{}({static_cast<const char*>(p), size});
}

const char* take(std::string& text) {
  Lock lock(G.mutex);
  thread_local std::string taken;
  taken = std::exchange(text, "");
  return taken.c_str();
}

}  // namespace

extern "C" {

// Devices

cudaError_t cudaGetLastError() { return std::exchange(pending_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return pending_error; }
const char* cudaGetErrorName(cudaError_t) { return "standinError"; }
cudaError_t cudaDriverGetVersion(int* v) { return *v = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* v) { return *v = CUDART_VERSION, cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorInitializationError) return "initialization error";
  return "error in the stand-in CUDA runtime";
}

cudaError_t cudaGetDeviceCount(int* count) {
  ENTER;
  return *count = device_count(), cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  ENTER;
  return *device = current, cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  ENTER;
  return *can = 0, cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  ENTER;
  Lock lock(G.mutex);
  if (device < 0 || device >= device_count()) return fail(cudaErrorInvalidDevice);
  current = device;
  use_device();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) {
  ENTER;
  *p = {};
  strcpy(p->name, "stand-in");
  p->major = 9;
  p->totalGlobalMem = G.capacity;
  p->warpSize = 32;
  p->multiProcessorCount = 8;
  p->maxThreadsPerBlock = 1024;
  p->maxThreadsPerMultiProcessor = 2048;
  for (int i = 0; i < 3; i++) p->maxGridSize[i] = p->maxThreadsDim[i] = 1024;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  ENTER;
  Lock lock(G.mutex);
  trace(__func__, nullptr, 0, "spins");
  wait_for_device(lock, current);
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = G.devices[device].has_context;
  return 0;
}

int cuCtxGetCurrent(void** context) { return *context = &G, 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** entry, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
  ENTER;
  *entry = nullptr;
  if (found) *found = cudaDriverEntryPointSymbolNotFound;
  return cudaErrorNotSupported;
}

// Memory

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  ENTER;
  Lock lock(G.mutex);
  *total = G.capacity;
  *available = G.capacity - std::min(G.capacity, use_device().used);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** p, size_t size) {
  ENTER;
  Lock lock(G.mutex);
  trace(__func__, nullptr, size);
  Device& device = use_device();
  if (device.used + size > G.capacity) return fail(cudaErrorMemoryAllocation);
  device.used += size;
  *p = allocate(size, current);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** p, size_t size, unsigned) {
  ENTER;
  Lock lock(G.mutex);
  trace(__func__, nullptr, size);
  use_device();
  *p = allocate(size, kPinnedHost);
  return cudaSuccess;
}

cudaError_t cudaFree(void* p) { return release(p); }
cudaError_t cudaFreeHost(void* p) { return release(p); }

cudaError_t cudaHostRegister(void* p, size_t size, unsigned) {
  ENTER;
  Lock lock(G.mutex);
  trace(__func__, nullptr, size);
  use_device();
  if (G.registering_fails) return fail(cudaErrorMemoryAllocation);
  auto begin = static_cast<char*>(p);
  auto next = G.blocks.lower_bound(begin);
  if (find(begin) || (next != G.blocks.end() && next->first < begin + size))
    return fail(cudaErrorHostMemoryAlreadyRegistered);
  G.blocks[begin] = {size, kPinnedHost};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* p) {
  ENTER;
  Lock lock(G.mutex);
  trace(__func__);
  auto block = G.blocks.extract(static_cast<char*>(p));
  if (!block) return fail(cudaErrorHostMemoryNotRegistered);
  for (auto& a : G.accesses)
    if (a.begin < block.key() + block.mapped().size && block.key() < a.end &&
        G.host[a.stream] < a.position)
      G.races += "cudaHostUnregister races with copy on " + name(a.stream) + "\n";
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* p) {
  ENTER;
  Lock lock(G.mutex);
  *attributes = {};
  if (auto block = find(p)) {
    attributes->type = block->device == kPinnedHost ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = std::max(block->device, 0);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t handle) {
  ENTER;
  Lock lock(G.mutex);
  Stream* s = resolve(handle);
  const std::string source = kind(from), target = kind(to);
  trace(__func__, s, size, source + ">" + target);

  enqueue(s, [] {});
  const bool being_written = touch(s, from, size, false);
  touch(s, to, size, true);
  if (source == "pageable") {  // the driver stages pageable memory before it returns
    s->pending.back() = [to, staged = std::string(static_cast<const char*>(from), size)] {
      memcpy(to, staged.data(), staged.size());
    };
  } else {
    const bool watch = source == "pinned" && !being_written;
    s->pending.back() = [=, before = watch ? digest(from, size) : 0] {
      if (watch && digest(from, size) != before)
        G.races += "host write to pinned memory races with copy on " + name(s) + "\n";
      memmove(to, from, size);
    };
  }

  if (G.seconds_per_byte && source != target) {
    auto& engine = G.devices[s->device].engines[target == "device"];
    s->ready_at = book(engine, std::max(now(), s->ready_at), size * G.seconds_per_byte);
  }
  if (target == "pageable") host_wait(lock, mark(s));
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t handle) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, handle);
}

cudaError_t cudaMemsetAsync(void* p, int value, size_t size, cudaStream_t handle) {
  ENTER;
  Lock lock(G.mutex);
  Stream* s = resolve(handle);
  trace(__func__, s, size);
  enqueue(s, [=] { memset(p, value, size); });
  touch(s, p, size, true);
  return cudaSuccess;
}

// Streams

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  ENTER;
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* s, unsigned, int) {
  ENTER;
  Lock lock(G.mutex);
  G.streams.push_back(*s = new Stream{current, ++use_device().streams_made});
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  ENTER;
  Lock lock(G.mutex);
  trace(__func__, resolve(handle), 0, "spins");
  host_wait(lock, mark(resolve(handle)));
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  ENTER;
  Lock lock(G.mutex);
  Stream* s = resolve(handle);
  trace(__func__, s);
  if (now() < s->ready_at) return cudaErrorNotReady;
  host_wait(lock, mark(s));
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  ENTER;
  Lock lock(G.mutex);
  Stream* s = resolve(handle);
  trace(__func__, s, 0, name(event->stream));
  if (!event->stream) return cudaSuccess;
  enqueue(s, [other = event->stream, position = event->position] { run_until(other, position); });
  join(s->clock, event->clock);
  s->ready_at = std::max(s->ready_at, event->ready_at);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  ENTER;
  Lock lock(G.mutex);
  resolve(handle);
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(handle, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  ENTER;
  thread_local auto held = cudaStreamCaptureModeGlobal;
  std::swap(*mode, held);
  return cudaSuccess;
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  ENTER;
  Lock lock(G.mutex);
  trace(__func__);
  use_device();
  *event = new CUevent_st{current, flags};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  ENTER;
  return delete event, cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  ENTER;
  Lock lock(G.mutex);
  Stream* s = resolve(handle);
  trace(__func__, s);
  if (s->device != event->device) return fail(cudaErrorInvalidResourceHandle);
  *event = mark(s, event->flags);
  event->ready_at = std::max(event->ready_at, now());
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned) {
  return cudaEventRecord(event, handle);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  ENTER;
  Lock lock(G.mutex);
  trace(__func__, event->stream, 0, event->flags & cudaEventBlockingSync ? "sleeps" : "spins");
  if (event->stream) host_wait(lock, *event);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  ENTER;
  Lock lock(G.mutex);
  trace(__func__, event->stream);
  if (!event->stream) return cudaSuccess;
  const bool has_run = event->stream->done >= event->position;
  if (now() < event->ready_at || (!has_run && ++event->polls < kPollsUntilReady))
    return cudaErrorNotReady;
  host_wait(lock, *event);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  ENTER;
  Lock lock(G.mutex);
  if (!start->stream || !end->stream) return fail(cudaErrorInvalidResourceHandle);
  if (now() < std::max(start->ready_at, end->ready_at)) return cudaErrorNotReady;
  *ms = (end->ready_at - start->ready_at) * 1e3;
  return cudaSuccess;
}

// Kernels

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t s) {
  return launch_stream = s, 0;
}
int __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* s) {
  return *s = launch_stream, 0;
}
int __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t handle) {
  ENTER;
  Lock lock(G.mutex);
  trace("kernel", resolve(handle));
  return 0;
}
int __cudaGetKernel(void** kernel, void* function) { return *kernel = function, 0; }
void** __cudaRegisterFatBinary(void*) { static void* handle; return &handle; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
void __cudaUnregisterFatBinary() {}

// Probes, wrapped by __init__.py

const char* standin_races() { return take(G.races); }
const char* standin_trace() { return take(G.trace); }
int standin_calls_in_forks() { return calls_in_forks.exchange(0); }
int standin_has_context(int device) { return G.devices[device].has_context; }

void standin_set_tracing(int on) {
  Lock lock(G.mutex);
  G.tracing = on;
}

void standin_configure(double bytes_per_second, size_t capacity, int registering_fails) {
  Lock lock(G.mutex);
  G.registering_fails = registering_fails;
  G.seconds_per_byte = bytes_per_second ? 1 / bytes_per_second : 0;
  G.capacity = capacity;
}

void standin_kernel(cudaStream_t handle, int device, double seconds, void* p, size_t size,
                    int write) {
  Lock lock(G.mutex);
  Stream* s = handle ? handle : &G.devices[device].default_stream;
  enqueue(s, [] {});
  touch(s, p, size, write);
  s->ready_at = std::max(now(), s->ready_at) + seconds;
}

}  // extern "C"
