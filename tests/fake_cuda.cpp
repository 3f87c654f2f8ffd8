// Three pretend H100s for an unmodified CUDA 13 build of torch. Preloaded, and named libcuda.so.1.
// Device memory is host memory, copies are real, and kernels do nothing. See docs/developing.md.
#include <cuda.h>
#include <driver_types.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

// The label keeps a definition clear of the headers' declarations. Unused arguments are left out.
#define API(name, ...) extern "C" long fake_##name(__VA_ARGS__) asm(#name); long fake_##name(__VA_ARGS__)
#define OK(name) API(name) { return 0; }
#define GIVES(name, type, value) API(name, type* out) { *out = value; return 0; }
#define LOCK std::lock_guard<std::recursive_mutex> held(all().lock)
#define TRY(call) if (long code = (call)) return code

namespace {
using Work = std::function<void()>;
struct Stream;
struct Graph { std::vector<Work> work; };
struct Capture { Graph* graph; Stream* origin; int mode; void* thread; unsigned long long id; bool broken; std::set<Stream*> streams; };
struct Stream { int device; Capture* capture; };
struct Event { int device; unsigned long long capture; };
struct Kernel { int device; std::string name; Kernel* module; bool unloaded; };
struct Block { size_t size; int device; };  // device -1 is pinned host memory
struct All {
  std::recursive_mutex lock;
  std::map<char*, Block> blocks;
  std::map<const void*, const char*> names;
  std::map<unsigned long long, Capture*> captures;
  std::string log[8], modes;
  Stream legacy[8] = {{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}};
  bool active[8] = {}, logging = false;
  unsigned long long ids = 0;
};
All& all() { static All* state = new All; return *state; }
char contexts[8];
const size_t MEMORY = 80ull << 30;
thread_local int current = 0, last_error = 0, capture_mode = cudaStreamCaptureModeGlobal;
thread_local bool bound = false;  // whether this thread has a current context
thread_local struct { dim3 grid, block; size_t shared; void* stream; } pushed;

int count() {
  const char* wanted = getenv("FAKE_CUDA_DEVICES"), *visible = getenv("CUDA_VISIBLE_DEVICES");
  int present = std::min(wanted ? atoi(wanted) : 3, 8);
  if (!visible) return present;
  if (!*visible || *visible == '-') return 0;
  return std::min<int>(present, 1 + std::count(visible, visible + strlen(visible), ','));
}
long fail(int code) { return last_error = code; }
void bind() { bound = all().active[current] = true; }
Stream* stream(void* handle) { return (size_t)handle < 3 ? &all().legacy[current] : (Stream*)handle; }
long spoil(Capture* capture) { capture->broken = true; return fail(cudaErrorStreamCaptureUnsupported); }

// CUDA refuses "potentially unsafe" calls during this thread's captures, and others' global ones.
long unsafe() {
  LOCK; bind();
  if (capture_mode == cudaStreamCaptureModeRelaxed) return 0;
  for (auto [id, c] : all().captures) {
    bool global = c->mode == cudaStreamCaptureModeGlobal && capture_mode == cudaStreamCaptureModeGlobal;
    if (global || (c->thread == &current && c->mode != cudaStreamCaptureModeRelaxed)) return spoil(c);
  }
  return 0;
}
long enqueue(void* handle, Work work) {
  LOCK; bind();
  Capture* capture = stream(handle)->capture;
  if (!capture) return work(), 0;
  if (capture->broken) return fail(cudaErrorStreamCaptureInvalidated);
  return capture->graph->work.push_back(work), 0;
}
long launch(void* handle, std::string name) {
  int device = current;
  if (stream(handle)->device != device) return fail(cudaErrorInvalidResourceHandle);
  return enqueue(handle, [=] { if (all().logging) all().log[device] += name + "\n"; });
}
long launch_builtin(const void* function, void* handle) { LOCK; auto name = all().names[function]; return launch(handle, name ? name : "?"); }
long launch_loaded(Kernel* kernel, void* handle) {
  if (!bound) return CUDA_ERROR_INVALID_CONTEXT;
  if (kernel->module->unloaded || kernel->device != current) return CUDA_ERROR_INVALID_HANDLE;
  return launch(handle, kernel->name);
}
long allocate(void** out, size_t size, int device) {
  TRY(unsafe());
  void* memory = mmap(0, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (size > MEMORY || memory == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  LOCK; all().blocks[(char*)memory] = {size + 1, device};
  return *out = memory, 0;
}
long release(char* memory) {
  LOCK; bind();
  if (!memory) return 0;
  TRY(unsafe());
  return munmap(memory, all().blocks[memory].size), all().blocks.erase(memory), 0;
}
Block* block_of(const void* pointer) {
  LOCK; auto after = all().blocks.upper_bound((char*)pointer);
  if (after == all().blocks.begin()) return nullptr;
  --after;
  return (char*)pointer < after->first + after->second.size ? &after->second : nullptr;
}
void fill(char* to, int value, size_t size) {  // benchmarks clear huge buffers: drop their pages
  size_t pages = !value && (size_t)to % 4096 == 0 && size > 1 << 20 ? size / 4096 * 4096 : 0;
  if (pages) madvise(to, pages, MADV_DONTNEED);
  memset(to + pages, value, size - pages);
}
int attribute(int which) {  // the runtime and the driver number these alike
  static const std::map<int, int> values = {
    {1, 1024}, {2, 1024}, {3, 1024}, {4, 64}, {5, 2147483647}, {6, 65535}, {7, 65535}, {8, 49152}, {9, 65536},
    {10, 32}, {12, 65536}, {13, 1980000}, {16, 132}, {36, 2619000}, {37, 5120}, {38, 50 << 20}, {39, 2048},
    {41, 1}, {75, 9}, {76, 0}, {81, 233472}, {82, 65536}, {95, 1}, {97, 232448}, {106, 32}, {120, 1}};
  return values.count(which) ? values.at(which) : 0;
}
long unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }
void* entry(std::string name) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  void* found = dlsym(self, (name + "_v2").c_str());
  return found || (found = dlsym(self, name.c_str())) ? found : (void*)unsupported;
}
void* token() { return calloc(1, 256); }
}  // namespace

// For the cases: the names of the kernels that ran on a device since the last call.
extern "C" const char* fake_cuda_launches(int device) {
  thread_local std::string taken;
  LOCK; all().logging = true; taken.clear(); taken.swap(all().log[device]);
  return taken.c_str();
}

// The mode of each capture that has begun, as a digit.
extern "C" const char* fake_cuda_capture_modes() { LOCK; return all().modes.c_str(); }

// Devices and errors
API(cudaGetDeviceCount, int* out) { return (*out = count()) ? 0 : fail(cudaErrorNoDevice); }
GIVES(cudaGetDevice, int, current) GIVES(cudaDriverGetVersion, int, CUDA_VERSION) GIVES(cudaRuntimeGetVersion, int, CUDA_VERSION)
API(cudaSetDevice, int device) { if (device < 0 || device >= count()) return fail(cudaErrorInvalidDevice); current = device; return bind(), 0; }
API(cudaGetLastError) { int code = last_error; return last_error = 0, code; }
API(cudaPeekAtLastError) { return last_error; }
API(cudaDeviceGetAttribute, int* out, int which) { return *out = attribute(which), 0; }
API(cudaGetDeviceProperties, cudaDeviceProp* p, int device) {
  *p = {}; strcpy(p->name, "NVIDIA H100 (pretend)"); p->uuid.bytes[0] = p->pciBusID = device + 1;
  p->major = 9; p->totalGlobalMem = MEMORY; p->warpSize = 32; p->multiProcessorCount = 132; p->l2CacheSize = attribute(38);
  p->maxThreadsPerBlock = 1024; p->maxThreadsPerMultiProcessor = 2048; p->maxBlocksPerMultiProcessor = 32;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536; p->memoryBusWidth = 5120; p->unifiedAddressing = p->cooperativeLaunch = 1;
  p->sharedMemPerBlock = attribute(8); p->sharedMemPerBlockOptin = attribute(97); p->sharedMemPerMultiprocessor = attribute(81);
  for (int i = 0; i < 3; i++) p->maxThreadsDim[i] = attribute(2 + i), p->maxGridSize[i] = attribute(5 + i);
  return 0;
}
API(cudaDeviceSynchronize) { LOCK; bind(); for (auto [id, c] : all().captures) if (c->origin->device == current) return spoil(c); return 0; }
API(cudaDeviceGetStreamPriorityRange, int* least, int* most) { return *least = 0, *most = -5, 0; }
GIVES(cudaDeviceCanAccessPeer, int, 0) OK(cudaDeviceEnablePeerAccess)
API(cudaGetDriverEntryPointByVersion, const char* name, void** out, unsigned, long, int* status) { if (status) *status = 0; return *out = entry(name), 0; }
API(cudaGetDriverEntryPoint, const char* name, void** out, long, int* status) { if (status) *status = 0; return *out = entry(name), 0; }

// Memory
API(cudaMalloc, void** out, size_t size) { return allocate(out, size, current); }
API(cudaHostAlloc, void** out, size_t size) { return allocate(out, size, -1); }
API(cudaMallocHost, void** out, size_t size) { return allocate(out, size, -1); }
API(cudaFree, char* memory) { return release(memory); }
API(cudaFreeHost, char* memory) { return release(memory); }
OK(cudaHostRegister) OK(cudaHostUnregister)
API(cudaMemGetInfo, size_t* free, size_t* total) { return bind(), *free = *total = MEMORY, 0; }
API(cudaMemcpy, void* to, void* from, size_t size) { TRY(unsafe()); return memmove(to, from, size), 0; }
API(cudaMemcpyAsync, void* to, void* from, size_t size, int, void* s) { return enqueue(s, [=] { memmove(to, from, size); }); }
API(cudaMemcpyPeerAsync, void* to, int, void* from, int, size_t size, void* s) { return enqueue(s, [=] { memmove(to, from, size); }); }
API(cudaMemcpy2DAsync, char* to, size_t to_pitch, char* from, size_t pitch, size_t width, size_t rows, int, void* s) {
  return enqueue(s, [=] { for (size_t row = 0; row < rows; row++) memmove(to + row * to_pitch, from + row * pitch, width); });
}
API(cudaMemset, char* to, int value, size_t size) { return fill(to, value, size), 0; }
API(cudaMemsetAsync, char* to, int value, size_t size, void* s) { return enqueue(s, [=] { fill(to, value, size); }); }
API(cudaPointerGetAttributes, cudaPointerAttributes* out, void* pointer) {
  Block* block = block_of(pointer); *out = {};
  if (block) out->type = block->device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice, out->device = std::max(block->device, 0), out->devicePointer = pointer;
  return 0;
}

// Streams, events and captures
API(cudaStreamCreateWithPriority, Stream** out) { return bind(), *out = new Stream{current}, 0; }
API(cudaStreamCreateWithFlags, Stream** out) { return fake_cudaStreamCreateWithPriority(out); }
API(cudaStreamCreate, Stream** out) { return fake_cudaStreamCreateWithPriority(out); }
API(cudaStreamGetPriority, void*, int* out) { return *out = 0, 0; }
API(cudaStreamSynchronize, void* s) { LOCK; return stream(s)->capture ? spoil(stream(s)->capture) : unsafe(); }
API(cudaStreamQuery, void* s) { return fake_cudaStreamSynchronize(s); }
API(cudaEventCreateWithFlags, Event** out) { return bind(), *out = new Event{current}, 0; }
API(cudaEventCreate, Event** out) { return fake_cudaEventCreateWithFlags(out); }
API(cudaEventRecord, Event* event, void* s) {
  LOCK; if (event->device != stream(s)->device) return fail(cudaErrorInvalidResourceHandle);
  return event->capture = stream(s)->capture ? stream(s)->capture->id : 0, 0;
}
API(cudaEventRecordWithFlags, Event* event, void* s) { return fake_cudaEventRecord(event, s); }
API(cudaStreamWaitEvent, void* handle, Event* event) {
  LOCK; Stream* s = stream(handle);
  if (!all().captures.count(event->capture)) return 0;
  Capture* capture = all().captures[event->capture];
  if ((size_t)handle < 3) return capture->broken = true, fail(cudaErrorStreamCaptureImplicit);
  if (s->capture && s->capture != capture) return fail(cudaErrorStreamCaptureMerge);
  return s->capture = capture, capture->streams.insert(s), 0;
}
API(cudaEventQuery) { return unsafe(); }
API(cudaEventSynchronize) { return unsafe(); }
GIVES(cudaEventElapsedTime, float, 50) OK(cudaEventDestroy) OK(cudaStreamDestroy)  // a long time keeps benchmarks short
API(cudaLaunchHostFunc, void* s, void (*function)(void*), void* data) { return enqueue(s, [=] { function(data); }); }
API(cudaThreadExchangeStreamCaptureMode, int* mode) { return std::swap(*mode, capture_mode), 0; }
API(cudaStreamBeginCapture, void* handle, int mode) {
  LOCK; Stream* s = stream(handle);
  if ((size_t)handle < 3) return fail(cudaErrorStreamCaptureUnsupported);
  if (s->capture) return fail(cudaErrorIllegalState);
  all().modes += '0' + mode;
  s->capture = new Capture{new Graph, s, mode, &current, ++all().ids, false, {s}};
  return all().captures[s->capture->id] = s->capture, 0;
}
API(cudaStreamEndCapture, void* handle, Graph** out) {
  LOCK; Capture* c = stream(handle)->capture;
  if (!c) return fail(cudaErrorIllegalState);
  if (c->mode != cudaStreamCaptureModeRelaxed && c->thread != &current) return fail(cudaErrorStreamCaptureWrongThread);
  for (Stream* s : c->streams) s->capture = nullptr;
  all().captures.erase(c->id);
  return (*out = c->broken ? nullptr : c->graph) ? 0 : fail(cudaErrorStreamCaptureInvalidated);
}
API(cudaStreamIsCapturing, void* s, int* status) { LOCK; Capture* c = stream(s)->capture; return *status = c ? 1 + c->broken : 0, 0; }
API(cudaStreamGetCaptureInfo, void* s, int* status, unsigned long long* id, Graph** graph, void** nodes, void** edges, size_t* size) {
  LOCK; Capture* c = stream(s)->capture;
  if (c && id) *id = c->id;
  if (c && graph) *graph = c->graph;
  if (size) *size = 0;
  return fake_cudaStreamIsCapturing(s, status);
}
API(cudaGraphGetNodes, Graph* graph, void*, size_t* size) { return *size = graph->work.size(), 0; }
API(cudaGraphInstantiateWithFlags, Graph** out, Graph* graph) { return *out = graph, 0; }
API(cudaGraphInstantiate, Graph** out, Graph* graph) { return *out = graph, 0; }
API(cudaGraphLaunch, Graph* graph, void* s) { return enqueue(s, [=] { for (auto& work : graph->work) work(); }); }
OK(cudaGraphDestroy) OK(cudaGraphExecDestroy) OK(cudaGraphUpload) OK(cudaGraphRetainUserObject) OK(cudaUserObjectRelease)
GIVES(cudaUserObjectCreate, void*, token())

// Torch's own kernels
API(__cudaRegisterFatBinary) { static void* handle; return (long)&handle; }
API(__cudaRegisterFunction, void*, void* function, char*, const char* name) { LOCK; return all().names[function] = name, 0; }
OK(__cudaRegisterFatBinaryEnd) OK(__cudaUnregisterFatBinary) OK(__cudaRegisterVar) OK(__cudaInitModule)
API(__cudaPushCallConfiguration, dim3 grid, dim3 block, size_t shared, void* s) { return pushed = {grid, block, shared, s}, 0; }
API(__cudaPopCallConfiguration, dim3* grid, dim3* block, size_t* shared, void** s) {
  return *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *s = pushed.stream, 0;
}
API(__cudaGetKernel, void** out, void* function) { return *out = function, 0; }
API(__cudaLaunchKernel, void* function, dim3, dim3, void**, size_t, void* s) { return launch_builtin(function, s); }
API(cudaLaunchKernel, void* function, dim3, dim3, void**, size_t, void* s) { return launch_builtin(function, s); }
API(cudaLaunchKernelExC, cudaLaunchConfig_t* config, void* function) { return launch_builtin(function, config->stream); }
API(cudaFuncGetAttributes, cudaFuncAttributes* out) { return *out = {}, out->maxThreadsPerBlock = 1024, out->numRegs = 32, out->ptxVersion = out->binaryVersion = 90, 0; }
OK(cudaFuncSetAttribute) GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2) GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)

// The driver, for Triton, Inductor's launcher and NVRTC's kernels
API(cuInit) { return count() ? 0 : CUDA_ERROR_NO_DEVICE; }
GIVES(cuDeviceGetCount, int, count()) GIVES(cuDriverGetVersion, int, CUDA_VERSION)
API(cuDeviceGet, int* out, int device) { return *out = device, 0; }
API(cuDeviceGetAttribute, int* out, int which) { return *out = attribute(which), 0; }
API(cuGetErrorString, int code, char** out) { return asprintf(out, "pretend driver error %d", code) < 0; }
API(cuGetErrorName, int code, char** out) { return fake_cuGetErrorString(code, out); }
GIVES(cuCtxGetCurrent, void*, bound ? contexts + current : nullptr)
API(cuCtxSetCurrent, char* context) { if ((bound = context)) current = context - contexts; return 0; }
API(cuCtxGetDevice, int* out) { return *out = current, bound ? 0 : CUDA_ERROR_INVALID_CONTEXT; }
API(cuDevicePrimaryCtxRetain, void** out, int device) { return all().active[device] = true, *out = contexts + device, 0; }
API(cuDevicePrimaryCtxGetState, int device, unsigned* flags, int* active) { return *flags = 0, *active = all().active[device], 0; }
API(cuModuleLoadData, Kernel** out) { return bound ? (*out = new Kernel{current}, 0) : CUDA_ERROR_INVALID_CONTEXT; }
API(cuModuleLoad, Kernel** out) { return fake_cuModuleLoadData(out); }
API(cuModuleLoadDataEx, Kernel** out) { return fake_cuModuleLoadData(out); }
API(cuModuleUnload, Kernel* module) { return module->unloaded = true, 0; }
API(cuModuleGetFunction, Kernel** out, Kernel* module, const char* name) { return *out = new Kernel{module->device, name, module}, 0; }
API(cuFuncGetAttribute, int* out, int which) { return *out = which == 0 ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0, 0; }
API(cuLaunchKernel, Kernel* kernel, int, int, int, int, int, int, int, void* s) { return launch_loaded(kernel, s); }
API(cuLaunchKernelEx, CUlaunchConfig* config, Kernel* kernel) { return launch_loaded(kernel, config->hStream); }
API(cuPointerGetAttribute, void** out, int which, void* pointer) {
  Block* block = block_of(pointer);
  if (!block) return CUDA_ERROR_INVALID_VALUE;
  if (which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *out = pointer;
  else if (which == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *(int*)out = block->device;
  else if (which == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *(int*)out = block->device < 0 ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
  else return CUDA_ERROR_NOT_SUPPORTED;
  return 0;
}
API(cuPointerGetAttributes, unsigned size, int* which, void*** out, void* pointer) { while (size--) fake_cuPointerGetAttribute(out[size], which[size], pointer); return 0; }
API(cuStreamIsCapturing, void* s, int* status) { return fake_cudaStreamIsCapturing(s, status); }
GIVES(cuCtxGetLimit, size_t, 1 << 20) GIVES(cuOccupancyMaxActiveClusters, int, 1) GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
OK(cuCtxSetLimit) OK(cuFuncSetAttribute) OK(cuFuncSetCacheConfig) OK(cuTensorMapEncodeTiled) OK(cuTensorMapEncodeIm2col)

// cuBLAS: a handle is only its stream
#define BLAS(name) API(name, void** handle) { return launch(*handle, #name) ? 13 : 0; }
#define MAKES(name) GIVES(name, void*, token())
MAKES(cublasCreate_v2) MAKES(cublasLtCreate) MAKES(cublasLtMatmulDescCreate) MAKES(cublasLtMatrixLayoutCreate) MAKES(cublasLtMatmulPreferenceCreate)
API(cublasSetStream_v2, void** handle, void* s) { return *handle = s, 0; }
API(cublasGetStream_v2, void** handle, void** out) { return *out = *handle, 0; }
API(cublasGetMathMode, void*, int* out) { return *out = 0, 0; }
API(cublasGetPointerMode_v2, void*, int* out) { return *out = 0, 0; }
API(cublasLtMatmulDescDestroy, void* made) { return free(made), 0; }
API(cublasLtMatrixLayoutDestroy, void* made) { return free(made), 0; }
API(cublasLtMatmulPreferenceDestroy, void* made) { return free(made), 0; }
OK(cublasDestroy_v2) OK(cublasLtDestroy) OK(cublasSetWorkspace_v2) OK(cublasSetMathMode) OK(cublasSetPointerMode_v2)
OK(cublasLtMatmulDescSetAttribute) OK(cublasLtMatrixLayoutSetAttribute) OK(cublasLtMatmulPreferenceSetAttribute)
BLAS(cublasSgemm_v2) BLAS(cublasDgemm_v2) BLAS(cublasGemmEx) BLAS(cublasSgemmEx) BLAS(cublasGemmStridedBatchedEx)
BLAS(cublasSgemmStridedBatched) BLAS(cublasDgemmStridedBatched) BLAS(cublasSgemv_v2) BLAS(cublasDgemv_v2)
BLAS(cublasSdot_v2) BLAS(cublasDdot_v2) BLAS(cublasDotEx) BLAS(cublasStrsm_v2) BLAS(cublasStrsmBatched)
using P = void*;
API(cublasLtMatmulAlgoGetHeuristic, P, P, P, P, P, P, P, int, char* results, int* found) { return memset(results, 0, 96), *found = 1, 0; }
API(cublasLtMatmul, P, P, P, P, P, P, P, P, P, P, P, P, P, P, size_t, void* s) { return launch(s, "cublasLtMatmul") ? 13 : 0; }

// Enough of cuSOLVER for a float32 QR, which is what nn.init.orthogonal_ does
MAKES(cusolverDnCreate) MAKES(cusolverDnCreateParams) OK(cusolverDnDestroy) OK(cusolverDnDestroyParams) OK(cusolverDnSetStream)
API(cusolverDnXgeqrf_bufferSize, P, P, long, long, int, P, long, int, P, int, size_t* device, size_t* host) { return *device = *host = 8, 0; }
API(cusolverDnSorgqr_bufferSize, P, int, int, int, P, int, P, int* size) { return *size = 8, 0; }
OK(cusolverDnXgeqrf) OK(cusolverDnSorgqr)
