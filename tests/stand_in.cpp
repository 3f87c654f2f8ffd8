// A PrivateUse1 backend with three devices, whose memory and kernels are the CPU's.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>
#include <cstring>
using namespace c10;
using at::Tensor;
namespace {
constexpr auto SIM = DeviceType::PrivateUse1;
thread_local DeviceIndex current = 0;
Stream stream_of(Device d) { return Stream(Stream::DEFAULT, d.has_index() ? d : Device(SIM, current)); }

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return SIM; }
  DeviceIndex deviceCount() const noexcept override { return 3; }  // one engine thread for each
  Device getDevice() const override { return Device(SIM, current); }
  void setDevice(Device d) const override { uncheckedSetDevice(d); }
  void uncheckedSetDevice(Device d) const noexcept override { if (d.has_index()) current = d.index(); }
  Device exchangeDevice(Device d) const override { auto old = getDevice(); setDevice(d); return old; }
  Stream getStream(Device d) const noexcept override { return stream_of(d); }
  Stream getDefaultStream(Device d) const override { return stream_of(d); }
  Stream exchangeStream(Stream s) const noexcept override { return s; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
#if MINOR >= 7
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
#endif
};
struct Memory final : Allocator {
  DataPtr allocate(size_t n) override { void* p = alloc_cpu(n); return {p, p, &free_cpu, Device(SIM, current)}; }
  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
} memory;

template <class T> using Opt = std::optional<T>;
const DispatchKeySet KEYS(DispatchKey::PrivateUse1);
Tensor empty(IntArrayRef size, Opt<ScalarType> type, Opt<Layout>, Opt<Device> d, Opt<bool>, Opt<MemoryFormat> f) {
  OptionalDeviceGuard on(d);
  return at::detail::empty_generic(size, &memory, KEYS, dtype_or_default(type), f);
}
Tensor empty_strided(IntArrayRef size, IntArrayRef stride, Opt<ScalarType> type, Opt<Layout>, Opt<Device> d, Opt<bool>) {
  OptionalDeviceGuard on(d);
  return at::detail::empty_strided_generic(size, stride, &memory, KEYS, dtype_or_default(type));
}
Tensor host(const Tensor& t) {
  return t.is_cpu() ? t : at::from_blob(t.data_ptr(), t.sizes(), t.strides(), t.options().device(kCPU));
}
Tensor copy_from(const Tensor& from, const Tensor& to, bool) { host(to).copy_(host(from)); return to; }
const Tensor& resize(const Tensor& t, IntArrayRef size, Opt<MemoryFormat>) {
  if (t.sizes() != size) {
    auto fresh = empty(size, t.scalar_type(), {}, t.device(), {}, {});
    t.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
    t.unsafeGetTensorImpl()->set_sizes_and_strides(size, fresh.strides(), 0);
  }
  return t;
}
Tensor copy_and_resize(const Tensor& from, const Tensor& to) { return copy_from(from, resize(to, from.sizes(), {}), false); }
void on_host(const OperatorHandle& op, torch::jit::Stack* stack) { at::native::cpu_fallback(op, stack); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("resize_", resize);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
}
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&on_host>()); }
}
extern "C" void sim_start() { SetAllocator(SIM, &memory); at::RegisterPrivateUse1HooksInterface(new Hooks); }
extern "C" int sim_current() { return current; }
