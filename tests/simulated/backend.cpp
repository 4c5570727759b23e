// An accelerator without hardware. Its memory is the host's, and its ops are the CPU's kernels.
// Like a GPU it has its own generator and backward thread, and refuses tensors of other devices.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

using at::Tensor;
constexpr auto SIM = c10::DeviceType::PrivateUse1;
const c10::Device DEVICE(SIM, 0);

extern "C" {  // tests read and set these through ctypes
int64_t allocated = 0, peak = 0, capacity = 1LL << 32, syncs = 0, asserts = 0, has_double = 1;
}

struct Allocator : c10::DeviceAllocator {
  static void release(void* block) {
    __atomic_sub_fetch(&allocated, *static_cast<int64_t*>(block), __ATOMIC_RELAXED);
    c10::free_cpu(block);
  }
  c10::DataPtr allocate(size_t size) override {
    TORCH_CHECK_WITH(OutOfMemoryError, allocated + int64_t(size) <= capacity, "sim is full");
    auto block = static_cast<char*>(c10::alloc_cpu(size + 64));
    *reinterpret_cast<int64_t*>(block) = size;
    peak = std::max(peak, __atomic_add_fetch(&allocated, size, __ATOMIC_RELAXED));
    return {block + 64, block, release, DEVICE};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override { peak = allocated; }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = stats.reserved_bytes[0].current = allocated;
    stats.allocated_bytes[0].peak = peak;
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    return {capacity - allocated, capacity};
  }
} allocator;
REGISTER_ALLOCATOR(SIM, &allocator)

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return SIM; }
  c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
  c10::Device getDevice() const override { return DEVICE; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const override { return c10::Stream(c10::Stream::DEFAULT, DEVICE); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
  bool isStreamCapturing(const c10::Stream&) const { return false; }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Generator : at::CPUGeneratorImpl {
  Generator() {
    device_ = DEVICE;
    key_set_ = c10::DispatchKeySet(c10::DispatchKey::PrivateUse1);
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  at::Generator own = at::make_generator<Generator>();
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return own; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<Generator>(); }
} hooks;
const bool is_hooked = (at::RegisterPrivateUse1HooksInterface(&hooks), true);

const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

at::ScalarType checked(std::optional<at::ScalarType> given) {
  auto dtype = c10::dtype_or_default(given);
  TORCH_CHECK_TYPE(has_double || dtype != at::kDouble, "sim has no float64");
  return dtype;
}

Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, KEYS, checked(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout> = {}, std::optional<at::Device> = {}, std::optional<bool> = {}) {
  return at::detail::empty_strided_generic(size, strides, &allocator, KEYS, checked(dtype));
}

// Runs one op on the CPU, over the very memory of its arguments.
struct Call {
  std::vector<std::pair<Tensor, Tensor>> twins;  // each argument, and its twin on the CPU
  std::vector<std::pair<c10::Storage, c10::Storage>> storages;
  bool has_host_tensor = false, has_mask = false;
  at::Generator generator = hooks.own;

  c10::Storage on_host(const c10::Storage& storage) {
    for (auto& [own, twin] : storages)
      if (own.is_alias_of(storage)) return twin;
    c10::DataPtr data(storage.mutable_data(), at::kCPU);
    c10::Storage twin({}, storage.nbytes(), std::move(data), c10::GetAllocator(at::kCPU), true);
    return storages.emplace_back(storage, twin).second;
  }

  Tensor on_host(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    has_mask |= tensor.scalar_type() == at::kBool;
    if (tensor.device().type() != SIM) return has_host_tensor |= tensor.dim() > 0, tensor;
    for (auto& [own, twin] : twins)
      if (own.is_same(tensor)) return twin;
    Tensor twin = at::detail::make_tensor<c10::TensorImpl>(
        on_host(tensor.storage()), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
    twin.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    twin._set_conj(tensor.is_conj()), twin._set_neg(tensor.is_neg());
    return twins.emplace_back(tensor, twin).second;
  }

  c10::Storage on_device(const c10::Storage& storage) {
    for (auto& [own, twin] : storages)
      if (twin.is_alias_of(storage)) return own;
    c10::Storage own({}, storage.nbytes(), &allocator, true);
    if (storage.nbytes()) memcpy(own.mutable_data(), storage.data(), storage.nbytes());
    return storages.emplace_back(own, storage).first;
  }

  void shape_like(const Tensor& own, const Tensor& twin) {
    auto storage = on_device(twin.storage());
    auto impl = own.unsafeGetTensorImpl();
    if (!own.storage().is_alias_of(storage)) impl->set_storage_keep_dtype(storage);
    if (own.sizes() != twin.sizes() || own.strides() != twin.strides() || own.storage_offset() != twin.storage_offset())
      impl->set_sizes_and_strides(twin.sizes(), twin.strides(), twin.storage_offset());
  }

  Tensor on_device(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    if (tensor._is_zerotensor()) return on_device(tensor.new_zeros(tensor.sizes()));  // it has no memory
    for (auto& [own, twin] : twins)
      if (twin.is_same(tensor)) return own;
    Tensor own = empty_strided({0}, {1}, tensor.scalar_type());
    own._set_conj(tensor.is_conj()), own._set_neg(tensor.is_neg());
    return shape_like(own, tensor), own;
  }

  void follow_resizes() {
    for (auto& [own, twin] : storages)
      if (own.data() != twin.data()) {
        own.set_data_ptr_noswap(allocator.allocate(twin.nbytes()));
        own.set_nbytes(twin.nbytes());
        memcpy(own.mutable_data(), twin.data(), twin.nbytes());
      }
    for (auto& [own, twin] : twins) shape_like(own, twin);
  }

  c10::IValue moved(const c10::IValue& value, bool to_host) {
    if (value.isTensor()) return to_host ? on_host(value.toTensor()) : on_device(value.toTensor());
    if (value.isDevice()) return c10::Device(at::kCPU);
    if (value.isStorage()) return on_host(value.toStorage());
    if (value.isGenerator()) {
      generator = value.toGenerator();
      TORCH_CHECK(generator.device().type() == SIM, "Expected a generator of sim");
      return {};
    }
    if (!value.isList()) return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (auto& item : value.toListRef()) list.push_back(moved(item, to_host));
    return list;
  }
};

// While it lives, the CPU's kernels draw from `own`.
struct Drawing {
  at::Generator own, host = at::detail::getDefaultCPUGenerator();
  explicit Drawing(at::Generator generator) : own(generator) { swap(); }
  ~Drawing() { swap(); }
  void swap() {
    auto state = host.get_state();
    host.set_state(own.get_state()), own.set_state(state);
  }
};

void on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ForceDispatchKeyGuard unseen(c10::default_included_set,
                                          c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                              c10::python_ks);
  Call call;
  const auto& name = op.schema().name();
  auto first = stack->size() - op.schema().arguments().size();
  bool is_copy = name == "aten::copy_", is_index = name.find("aten::index") == 0 || name.find("index_put") != name.npos;
  bool to_host = is_copy && (*stack)[first].toTensor().is_cpu();
  auto target = to_host ? (*stack)[first] : c10::IValue();
  for (auto i = first; i < stack->size(); i++) {
    bool had_host_tensor = call.has_host_tensor, had_mask = call.has_mask, are_indices = is_index && (*stack)[i].isList();
    (*stack)[i] = call.moved((*stack)[i], true);
    if (are_indices) call.has_host_tensor = had_host_tensor;  // they may be on the host
    else call.has_mask = had_mask;
  }
  TORCH_CHECK(is_copy || !call.has_host_tensor, "Expected all tensors to be on the same device in ", name);
  syncs += to_host || op.hasTag(at::Tag::data_dependent_output) ||
           (is_index ? call.has_mask : op.hasTag(at::Tag::dynamic_output_shape));
  try {
    std::optional<Drawing> drawing;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(call.generator);
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  } catch (const c10::Error& error) {
    asserts += error.msg().find("out of bounds") != std::string::npos;  // on a GPU, the end of the process
    throw;
  }
  call.follow_resizes();
  for (auto i = first; i < stack->size(); i++) (*stack)[i] = to_host ? target : call.moved((*stack)[i], false);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<on_cpu>()); }
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  // torch's own kernels for these would ask for a backend's.
  for (auto name : {"copy_", "convolution", "_convolution", "convolution_backward", "native_group_norm", "native_layer_norm"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<on_cpu>());
}

TORCH_LIBRARY(sim, m) {
  m.def("get_state", []() { return hooks.own.get_state(); });
  m.def("set_state", [](const Tensor& state) { hooks.own.set_state(state); });
  m.def("seed", [](int64_t seed) { hooks.own.set_current_seed(seed); });
}
