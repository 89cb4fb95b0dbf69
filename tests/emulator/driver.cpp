// A stand-in for libcuda.so.1. docs/gpu.md lists its settings.
#include <elf.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <fstream>
#include <memory>
#include <mutex>

#include "instructions.hpp"
#include "streams.hpp"

namespace {

constexpr int FAULT_STATUS = 70;
constexpr char PTX_MARK[] = "PTX follows\n";

std::string setting(const std::string& name, const char* otherwise = "") {
  const char* value = getenv(("EMULATOR_" + name).c_str());
  return value ? value : otherwise;
}

struct Card {
  int capability;  // 90 for 9.0.
  bool busy;
  size_t used = 0;
  Stream* default_stream = nullptr;
};

struct Event {
  Clock clock;
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
};

struct Launch {
  std::shared_ptr<Kernel> kernel;
  Grid grid;
  std::vector<u8> parameters;
};

struct Graph {
  std::vector<Launch> launches;
  std::vector<std::vector<size_t>> dependencies;
};

using Module = std::map<std::string, std::shared_ptr<Kernel>>;
using Sequence = std::shared_ptr<std::vector<Launch>>;

const bool dry = setting("DRY") == "1";
const int driver_version = std::stoi(setting("DRIVER", "13000"));
const size_t memory_size = std::stoull(setting("MIB", "81920")) << 20;
std::deque<Card> cards = [] {
  std::deque<Card> made;
  for (auto& card : split(setting("CARDS", "9.0"), ","))
    made.push_back({int(std::lround(10 * std::stod(card))), card.ends_with(":busy")});
  return made;
}();
std::mutex lock;
std::map<std::string, long, std::less<>> calls;
CUresult sticky = CUDA_SUCCESS;  // As on a GPU, a kernel's fault fails all later calls.
thread_local std::vector<int> contexts;

void require(bool condition, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw otherwise;
}

template <class Body>
CUresult call(std::string_view name, Body body) {
  std::lock_guard guard(lock);
  auto counter = calls.find(name);
  (counter == calls.end() ? calls[std::string(name)] : counter->second)++;
  try {
    require(!sticky, sticky);
    body();
    return CUDA_SUCCESS;
  } catch (CUresult code) {
    return code;
  } catch (Fault& fault) {
    fprintf(stderr, "emulator: %s\n", fault.message.c_str());
    return sticky = fault.code;
  }
}

// Work that nobody waited for still runs, and a fault fails the process even if the program hid it.
struct AtExit {
  pid_t owner = getpid();
  ~AtExit() {
    if (owner == getpid() && call("exit", [] { Stream::synchronize_card(HOST, false); })) fflush(nullptr), _exit(FAULT_STATUS);
  }
} at_exit;

void log(const std::string& fields) {
  if (auto path = setting("LOG"); !path.empty())
    std::ofstream(path, std::ios::app) << "{\"process\": " + std::to_string(getpid()) + ", " + fields + "}\n";
}

CUcontext context_of(int card) { return reinterpret_cast<CUcontext>(&cards[card]); }

int card_of(CUcontext context) {
  for (size_t card = 0; card < cards.size(); card++)
    if (context_of(card) == context) return card;
  throw CUDA_ERROR_INVALID_CONTEXT;
}

int current() {
  require(!contexts.empty(), CUDA_ERROR_INVALID_CONTEXT);
  return contexts.back();
}

Card& card_at(CUdevice device) {
  require(device >= 0 && size_t(device) < cards.size(), CUDA_ERROR_INVALID_DEVICE);
  return cards[device];
}

bool is_default(CUstream handle) { return !handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD; }

Stream& stream_of(CUstream handle) {
  Stream& stream = is_default(handle) ? *cards[current()].default_stream : *reinterpret_cast<Stream*>(handle);
  require(stream.card == current(), CUDA_ERROR_INVALID_HANDLE);
  return stream;
}

void enqueue(CUstream handle, Work work) {
  Stream& stream = stream_of(handle);
  if (is_default(handle)) Stream::synchronize_card(stream.card, true);
  stream.add(std::move(work));
  if (is_default(handle)) Stream::synchronize(stream.clock);
}

u64 allocate(size_t size, int card) {
  require(size);
  current();
  require(card == HOST || size <= memory_size - cards[card].used, CUDA_ERROR_OUT_OF_MEMORY);
  // The gap behind each allocation keeps a small overrun out of the next one.
  void* memory = aligned_alloc(256, (size + 511) / 256 * 256);
  require(memory, CUDA_ERROR_OUT_OF_MEMORY);
  if (!dry) memset(memory, 0xFF, size);  // As floats, these are NaN.
  if (card != HOST) cards[card].used += size;
  return (allocations[u64(memory)] = {u64(memory), size, card}).start;
}

void release(u64 address) {
  current();
  require(allocations.count(address));
  int card = allocations[address].card;
  Stream::synchronize_card(card, false);
  if (card != HOST) cards[card].used -= allocations[address].size;
  allocations.erase(address);
  free(reinterpret_cast<void*>(address));
}

// Pageable memory is read before the call returns, or written before it returns. Pinned memory is used later.
void copy(u64 target, u64 source, size_t size, CUstream stream, bool from_host, bool to_host) {
  bool known_source = find_allocation(source, size), known_target = find_allocation(target, size);
  require((known_source || from_host) && (known_target || to_host));
  auto staged = std::make_shared<std::vector<u8>>((u8*)source, (u8*)source + (known_source ? 0 : size));
  if (dry && to_host) memset((void*)target, 0, size);
  if (dry) return void(stream_of(stream));
  enqueue(stream, [=](const Task& task) {
    if (known_source) use_allocation(task, source, size, false);
    if (known_target) use_allocation(task, target, size, true);
    memmove((void*)target, known_source ? (void*)source : staged->data(), size);
  });
  if (!known_target) Stream::synchronize(stream_of(stream).clock);
}

// sitecustomize.py puts the PTX that each cubin was assembled from behind it.
Module* load(const void* image) {
  auto header = static_cast<const Elf64_Ehdr*>(image);
  require(!memcmp(header->e_ident, ELFMAG, SELFMAG), CUDA_ERROR_INVALID_IMAGE);
  require(driver_version >= CUDA_VERSION / 1000 * 1000, CUDA_ERROR_INVALID_IMAGE);
  const char* end = static_cast<const char*>(image) + std::max(header->e_shoff + header->e_shnum * header->e_shentsize,
                                                               header->e_phoff + header->e_phnum * header->e_phentsize);
  if (strncmp(end, PTX_MARK, strlen(PTX_MARK)))
    throw Fault{CUDA_ERROR_INVALID_IMAGE, "this cubin was built outside the emulator; empty the kernel cache"};
  std::string ptx = end + strlen(PTX_MARK);
  int target = std::stoi(ptx.substr(ptx.find(".target sm_") + 11, 4)), capability = cards[current()].capability;
  require(target / 10 == capability / 10 && target <= capability, CUDA_ERROR_NO_BINARY_FOR_GPU);
  auto module = std::make_unique<Module>();
  for (Entry& entry : parse_module(ptx))
    (*module)[entry.name] = std::make_shared<Kernel>(Decoder::decode(entry, current(), setting("WRONG")));
  return module.release();
}

template <class Handle>
void find_kernel(Handle* handle, void* module, const char* name) {
  auto& kernels = *static_cast<Module*>(module);
  require(kernels.count(name), CUDA_ERROR_NOT_FOUND);
  *handle = reinterpret_cast<Handle>(&kernels[name]);
}

Launch prepare(void* function, Grid grid, void** arguments, void** extra) {
  require(function, CUDA_ERROR_INVALID_HANDLE);
  Launch launch{*static_cast<std::shared_ptr<Kernel>*>(function), grid};
  const Entry& entry = launch.kernel->entry;
  require(launch.kernel->card == current(), CUDA_ERROR_INVALID_HANDLE);
  require(!extra && grid.block_count() && grid.blocks[0] < 1u << 31 && std::max(grid.blocks[1], grid.blocks[2]) < 1 << 16);
  require(grid.thread_count() && grid.thread_count() <= entry.most_threads);
  require(entry.shared_bytes + grid.dynamic_shared <= 48 << 10);
  launch.parameters.resize(entry.parameter_bytes);
  for (Variable parameter : entry.parameters) memcpy(&launch.parameters[parameter.offset], *arguments++, parameter.size);
  return launch;
}

template <class Config>
Grid grid_of(const Config& c) {
  return {{c.gridDimX, c.gridDimY, c.gridDimZ}, {c.blockDimX, c.blockDimY, c.blockDimZ}, c.sharedMemBytes};
}

void execute(const Launch& launch, const Task& task) {
  Counts counts;
  const std::string& name = launch.kernel->entry.name;
  bool counting = !setting("LOG").empty();
  try {
    run_grid(*launch.kernel, launch.grid, {task, launch.parameters, counting ? &counts : nullptr},
             std::stoull(setting("BLOCKS", "0")));
  } catch (Fault& fault) {
    fault.message += " in " + name;
    throw;
  }
  std::ostringstream line;
  line << "\"kernel\": \"" << name << "\", \"card\": " << task.card << ", \"blocks\": " << launch.grid.block_count()
       << ", \"loaded\": " << counts.loads.moved << ", \"loads_need\": " << counts.loads.needed
       << ", \"stored\": " << counts.stores.moved << ", \"stores_need\": " << counts.stores.needed
       << ", \"shared_requests\": " << counts.shared_requests << ", \"bank_conflicts\": " << counts.conflicts;
  log(line.str());
}

void start(Sequence launches, CUstream stream) {
  require(launches->empty() || launches->front().kernel->card == stream_of(stream).card, CUDA_ERROR_INVALID_HANDLE);
  if (!dry)
    enqueue(stream, [launches](const Task& task) {
      for (const Launch& launch : *launches) execute(launch, task);
    });
}

// The order that is furthest from that in which the nodes were added: the last node that may run comes first.
Sequence adverse_order(const Graph& graph) {
  auto order = std::make_shared<std::vector<Launch>>();
  std::vector<bool> done(graph.launches.size());
  while (order->size() < done.size()) {
    size_t node = done.size() - 1;
    while (done[node] || !std::ranges::all_of(graph.dependencies[node], [&](size_t other) { return done[other]; })) node--;
    done[node] = true;
    order->push_back(graph.launches[node]);
  }
  return order;
}

std::map<std::string, void*> functions;

}  // namespace

// Defines a function of the driver, which cuda.h has declared, and lists it for cuGetProcAddress.
#define API(name, parameters, ...)                                           \
  CUresult name parameters { return call(#name, [&] { __VA_ARGS__; }); } \
  static const bool listed_##name = (functions[#name] = reinterpret_cast<void*>(name));

API(cuInit, (unsigned), require(!cards.empty(), CUDA_ERROR_NO_DEVICE))
API(cuDriverGetVersion, (int* version), *version = driver_version)
API(cuDeviceGetCount, (int* count), *count = cards.size())
API(cuDeviceGet, (CUdevice* device, int number), card_at(number), *device = number)
API(cuDeviceGetName, (char* name, int size, CUdevice device), snprintf(name, size, "emulated sm_%d", card_at(device).capability))
API(cuDeviceGetUuid, (CUuuid* uuid, CUdevice device), memset(uuid, device + 1, sizeof *uuid))
API(cuDeviceGetAttribute, (int* value, CUdevice_attribute attribute, CUdevice device), {
  int capability = card_at(device).capability;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = capability / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = capability % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = std::stoi(setting("MULTIPROCESSORS", "132")); break;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = 1024; break;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = LANES; break;
    default: *value = 0;
  }
})

API(cuDevicePrimaryCtxRetain, (CUcontext* context, CUdevice device), {
  require(!card_at(device).busy, CUDA_ERROR_DEVICE_UNAVAILABLE);
  if (!cards[device].default_stream) {
    cards[device].default_stream = &Stream::create(device, true);
    log("\"context\": " + std::to_string(device));
  }
  *context = context_of(device);
})
API(cuDevicePrimaryCtxRelease, (CUdevice device), card_at(device))
API(cuCtxGetCurrent, (CUcontext* context), *context = contexts.empty() ? nullptr : context_of(current()))
API(cuCtxGetDevice, (CUdevice* device), *device = current())
API(cuCtxPushCurrent, (CUcontext context), contexts.push_back(card_of(context)))
API(cuCtxPopCurrent, (CUcontext* context), {
  CUcontext top = context_of(current());
  if (context) *context = top;
  contexts.pop_back();
})
API(cuCtxSetCurrent, (CUcontext context), {
  if (!contexts.empty()) contexts.pop_back();
  if (context) contexts.push_back(card_of(context));
})
API(cuCtxGetStreamPriorityRange, (int* least, int* greatest), *least = *greatest = 0)
API(cuCtxSynchronize, (), Stream::synchronize_card(current(), false))

API(cuMemGetInfo, (size_t* free, size_t* total), *total = memory_size, *free = memory_size - cards[current()].used)
API(cuMemAlloc, (CUdeviceptr* address, size_t size), *address = allocate(size, current()))
API(cuMemHostAlloc, (void** address, size_t size, unsigned), *address = reinterpret_cast<void*>(allocate(size, HOST)))
API(cuMemFree, (CUdeviceptr address), release(address))
API(cuMemFreeHost, (void* address), release(u64(address)))
API(cuMemcpyHtoD, (CUdeviceptr to, const void* from, size_t size), copy(to, u64(from), size, nullptr, true, false))
API(cuMemcpyDtoH, (void* to, CUdeviceptr from, size_t size), copy(u64(to), from, size, nullptr, false, true))
API(cuMemcpyDtoD, (CUdeviceptr to, CUdeviceptr from, size_t size), copy(to, from, size, nullptr, false, false))
API(cuMemcpyHtoDAsync, (CUdeviceptr to, const void* from, size_t size, CUstream s), copy(to, u64(from), size, s, true, false))
API(cuMemcpyDtoHAsync, (void* to, CUdeviceptr from, size_t size, CUstream s), copy(u64(to), from, size, s, false, true))
API(cuMemcpyDtoDAsync, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream s), copy(to, from, size, s, false, false))
API(cuMemsetD32Async, (CUdeviceptr to, unsigned value, size_t count, CUstream stream), {
  require(to % 4 == 0 && find_allocation(to, 4 * count));
  if (!dry)
    enqueue(stream, [=](const Task& task) {
      use_allocation(task, to, 4 * count, true);
      std::fill_n(reinterpret_cast<u32*>(to), count, value);
    });
})

API(cuStreamCreate, (CUstream* stream, unsigned flags),
    *stream = reinterpret_cast<CUstream>(&Stream::create(current(), !(flags & CU_STREAM_NON_BLOCKING))))
API(cuStreamDestroy, (CUstream stream), require(!is_default(stream), CUDA_ERROR_INVALID_HANDLE))
API(cuStreamGetCtx, (CUstream stream, CUcontext* context), *context = context_of(stream_of(stream).card))
API(cuStreamSynchronize, (CUstream stream),
    is_default(stream) ? Stream::synchronize_card(current(), true) : Stream::synchronize(stream_of(stream).clock))
API(cuStreamWaitEvent, (CUstream stream, CUevent event, unsigned), stream_of(stream).clock.join(((Event*)event)->clock))
API(cuEventCreate, (CUevent* event, unsigned), current(), *event = reinterpret_cast<CUevent>(new Event))
API(cuEventDestroy, (CUevent event), delete (Event*)event)
API(cuEventSynchronize, (CUevent event), Stream::synchronize(((Event*)event)->clock))
API(cuEventRecord, (CUevent event, CUstream stream), {
  auto time = std::make_shared<std::chrono::steady_clock::time_point>();
  if (!dry) enqueue(stream, [time](const Task&) { *time = std::chrono::steady_clock::now(); });
  *(Event*)event = {stream_of(stream).clock, time};
})
API(cuEventElapsedTime, (float* milliseconds, CUevent first, CUevent last), {
  require(((Event*)first)->time && ((Event*)last)->time, CUDA_ERROR_INVALID_HANDLE);
  require(Stream::host.follows(((Event*)first)->clock) && Stream::host.follows(((Event*)last)->clock), CUDA_ERROR_NOT_READY);
  *milliseconds = std::chrono::duration<float, std::milli>(*((Event*)last)->time - *((Event*)first)->time).count();
})

API(cuModuleLoadData, (CUmodule* module, const void* image), *module = reinterpret_cast<CUmodule>(load(image)))
API(cuModuleGetFunction, (CUfunction* function, CUmodule module, const char* name), find_kernel(function, module, name))
API(cuLibraryLoadData, (CUlibrary* library, const void* image, CUjit_option*, void**, unsigned, CUlibraryOption*, void**, unsigned),
    *library = reinterpret_cast<CUlibrary>(load(image)))
API(cuLibraryGetKernel, (CUkernel* kernel, CUlibrary library, const char* name), find_kernel(kernel, library, name))
API(cuLibraryUnload, (CUlibrary library), delete (Module*)library)
API(cuKernelGetAttribute, (int* value, CUfunction_attribute attribute, CUkernel, CUdevice),
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0)
API(cuLaunchKernelEx, (const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra),
    start(std::make_shared<std::vector<Launch>>(1, prepare(function, grid_of(*config), arguments, extra)), config->hStream))
API(cuLaunchKernel,
    (CUfunction function, unsigned x, unsigned y, unsigned z, unsigned i, unsigned j, unsigned k, unsigned shared,
     CUstream stream, void** arguments, void** extra),
    start(std::make_shared<std::vector<Launch>>(1, prepare(function, {{x, y, z}, {i, j, k}, shared}, arguments, extra)), stream))

API(cuGraphCreate, (CUgraph* graph, unsigned), *graph = reinterpret_cast<CUgraph>(new Graph))
API(cuGraphDestroy, (CUgraph graph), delete (Graph*)graph)
API(cuGraphAddKernelNode,
    (CUgraphNode* node, CUgraph handle, const CUgraphNode* before, size_t count, const CUDA_KERNEL_NODE_PARAMS* config), {
  Graph& graph = *(Graph*)handle;
  std::vector<size_t> dependencies;  // A node's handle is its number from 1.
  for (size_t k = 0; k < count; k++) dependencies.push_back(size_t(before[k]) - 1), require(dependencies[k] < graph.launches.size());
  graph.launches.push_back(prepare(config->func, grid_of(*config), config->kernelParams, config->extra));
  graph.dependencies.push_back(dependencies);
  *node = reinterpret_cast<CUgraphNode>(graph.launches.size());
})
API(cuGraphInstantiateWithFlags, (CUgraphExec* ready, CUgraph graph, unsigned long long),
    current(), *ready = reinterpret_cast<CUgraphExec>(new Sequence(adverse_order(*(Graph*)graph))))
API(cuGraphExecDestroy, (CUgraphExec ready), delete (Sequence*)ready)
API(cuGraphLaunch, (CUgraphExec ready, CUstream stream), start(*(Sequence*)ready, stream))

// NVRTC asks for the driver's private interfaces, to cache its work there, and does without them.
API(cuGetExportTable, (const void** table, const CUuuid*), *table = nullptr, require(false, CUDA_ERROR_NOT_SUPPORTED))

static CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }
static CUresult describe(CUresult, const char** text) { return *text = "an error in the emulator", CUDA_SUCCESS; }

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t, CUdriverProcAddressQueryResult* found) {
  std::string wanted = name;
  // From CUDA 13 these two names stand for functions with one more argument.
  bool changed = version >= 13000 && (wanted == "cuCtxGetDevice" || wanted == "cuCtxSynchronize");
  *function = wanted.starts_with("cuGetError") ? (void*)describe : functions.count(wanted) && !changed ? functions[wanted] : (void*)unsupported;
  if (found) *found = CU_GET_PROC_ADDRESS_SUCCESS;
  return CUDA_SUCCESS;
}

// For tests: how often a function of the driver has been called.
extern "C" long emulator_calls(const char* name) {
  std::lock_guard guard(lock);
  return calls[name];
}
