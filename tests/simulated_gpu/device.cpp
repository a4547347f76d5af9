// Gives a CPU-only build of torch one device of type "cuda". It must be loaded before torch is imported.
//
// Each operation runs the CPU's kernel on aliases of the device's memory. What the kernel makes is then moved into
// the device's memory, where there may be no room for it.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include "memory.h"

using namespace at;

// device.py reads and writes these.
extern "C" {
int64_t sim_warn_of_syncs;
int64_t sim_assertions;  // how often a kernel got input on which CUDA's would assert
char sim_last_assertion[400];
}

// What torch asks about a device.

struct DeviceGuardImpl : c10::impl::NoOpDeviceGuardImpl<DeviceType::CUDA> {
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, GPU); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(GPU); }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(const DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuardImpl);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  std::string showConfig() const override { return "  - a simulated GPU\n"; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex current_device() const override { return 0; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  int getNumGPUs() const override { return 1; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* address) const override {
    std::lock_guard held(lock);
    return pinned_buffers.count(address);
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// The device's random generator.

static Generator generator = at::detail::createCPUGenerator(0);

extern "C" void sim_seed(uint64_t seed) { generator.set_current_seed(seed); }

extern "C" void sim_read_generator(void* to) {
  c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks);
  Tensor state = generator.get_state();
  memcpy(to, state.data_ptr(), state.numel());
}

extern "C" void sim_write_generator(const void* from) {
  c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks);
  Tensor state = generator.get_state();
  memcpy(state.data_ptr(), from, state.numel());
  generator.set_state(state);
}

// While one lives, the CPU's kernels draw from the device's generator.
struct DeviceDraws {
  DeviceDraws() { swap(); }
  ~DeviceDraws() { swap(); }
  static void swap() {
    Generator host = at::detail::getDefaultCPUGenerator();
    Tensor state = host.get_state();
    host.set_state(generator.get_state());
    generator.set_state(state);
  }
};

// Operations.

static Tensor view_on(Storage storage, const Tensor& like, DispatchKey key) {
  auto view = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

// The tensors and storages of one call, each with its twin on the host.
class Twins {
 public:
  Storage on_host(const Storage& storage) {
    for (auto& [device, host] : storages)
      if (device.is_alias_of(storage)) return host;
    DataPtr borrowed(const_cast<void*>(storage.data()), kCPU);
    Storage host(Storage::use_byte_size_t(), storage.nbytes(), std::move(borrowed), c10::GetCPUAllocator(), true);
    return storages.emplace_back(storage, host).second;
  }

  Tensor on_host(const Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_cuda()) return tensor;
    for (auto& [device, host] : tensors)
      if (device.is_same(tensor)) return host;
    return tensors.emplace_back(tensor, view_on(on_host(tensor.storage()), tensor, DispatchKey::CPU)).second;
  }

  Storage on_device(const Storage& storage) {
    for (auto& [device, host] : storages)
      if (host.is_alias_of(storage)) return device;
    Storage device(Storage::use_byte_size_t(), storage.nbytes(), &device_allocator, true);
    memcpy(device.mutable_data(), storage.data(), storage.nbytes());
    return storages.emplace_back(device, storage).first;
  }

  // A result. One that is new moves to the device, if it `belongs_there`.
  Tensor on_device(const Tensor& tensor, bool belongs_there) {
    for (auto& [device, host] : tensors)
      if (host.is_same(tensor)) return device;
    if (!tensor.defined() || !belongs_there) return tensor;
    Storage storage = on_device(tensor.storage());
    std::optional<c10::InferenceMode> as_its_base;  // a view of a normal tensor is normal in inference mode too
    for (auto& [device, host] : tensors)
      if (!as_its_base && device.storage().is_alias_of(storage)) as_its_base.emplace(device.is_inference());
    return view_on(storage, tensor, DispatchKey::CUDA);
  }

  // A kernel may have resized its arguments, or given them other storages.
  void follow_changes() {
    for (auto& [device, host] : storages) {
      if (device.data() == host.data() && device.nbytes() == host.nbytes()) continue;
      DataPtr resized = device_allocator.allocate(host.nbytes());
      memcpy(resized.get(), host.data(), host.nbytes());
      device.set_data_ptr_noswap(std::move(resized));
      device.set_nbytes(host.nbytes());
    }
    for (auto& [device, host] : tensors) {
      TensorImpl* impl = device.unsafeGetTensorImpl();
      if (Storage now = on_device(host.storage()); !now.is_alias_of(device.storage()))
        impl->set_storage_keep_dtype(now);
      bool same_shape = device.sizes() == host.sizes() && device.strides() == host.strides();
      if (!same_shape || device.storage_offset() != host.storage_offset())
        impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
  }

 private:
  std::vector<std::pair<Tensor, Tensor>> tensors;
  std::vector<std::pair<Storage, Storage>> storages;
};

static void require_device(const std::string& name, const Tensor& tensor) {
  static const std::set<std::string> mixing = {"aten::copy_", "aten::index", "aten::_index_put_impl_", "aten::_ctc_loss"};
  TORCH_CHECK(!tensor.defined() || tensor.is_cuda() || !tensor.dim() || mixing.count(name),
              "Expected all tensors to be on the same device, but found cuda:0 and cpu! (", name, ")");
}

static bool waits_for_device(const std::string& name, const IValue* arguments) {
  if (name == "aten::copy_")
    return arguments[0].toTensor().is_cuda() != arguments[1].toTensor().is_cuda() && !arguments[2].toBool();
  return name == "aten::_local_scalar_dense" || name == "aten::nonzero" || name == "aten::masked_select";
}

// These errors of the CPU's kernels are assertions in CUDA's, after which the process cannot use the device.
static void count_if_assertion(const std::string& name, const std::string& error) {
  for (auto sign : {"out of bounds", "index out of range", "out of range: tried", "should be between 0 and 1",
                    "probability tensor", "Pivots given", "Number of elements of source", "valid range of indices"}) {
    if (error.find(sign) == error.npos) continue;
    sim_assertions++;
    snprintf(sim_last_assertion, sizeof sim_last_assertion, "%s: %s", name.c_str(), error.c_str());
    return;
  }
}

static void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  size_t first = stack->size() - op.schema().arguments().size();
  if (sim_warn_of_syncs && waits_for_device(name, &(*stack)[first])) TORCH_WARN("called a synchronizing CUDA operation");

  Twins twins;
  auto on_host = [&](const Tensor& tensor) {
    require_device(name, tensor);
    return twins.on_host(tensor);
  };
  for (size_t i = first; i < stack->size(); i++) {
    IValue& value = (*stack)[i];
    if (value.isTensor()) {
      value = on_host(value.toTensor());
    } else if (value.isDevice()) {
      value = Device(kCPU);
    } else if (value.isStorage()) {
      value = twins.on_host(value.toStorage());
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      auto list = value.toList().copy();
      for (size_t k = 0; k < list.size(); k++)
        if (list.get(k).isTensor()) list.set(k, on_host(list.get(k).toTensor()));
      value = list;
    }
  }

  try {
    c10::impl::ExcludeDispatchKeyGuard unseen(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                              c10::autocast_dispatch_keyset | c10::python_ks);
    std::optional<DeviceDraws> draws;
    if (op.hasTag(Tag::nondeterministic_seeded)) draws.emplace();
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  } catch (const c10::Error& error) {
    count_if_assertion(name, error.what_without_backtrace());
    throw;
  }

  twins.follow_changes();
  bool belongs_there = name != "aten::copy_";
  for (size_t i = first; i < stack->size(); i++) {
    IValue& value = (*stack)[i];
    if (value.isTensor()) {
      value = twins.on_device(value.toTensor(), belongs_there);
    } else if (value.isTensorList()) {
      auto list = value.toTensorVector();
      for (Tensor& tensor : list) tensor = twins.on_device(tensor, belongs_there);
      value = list;
    }
  }
}

static Tensor make_empty(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>,
                         std::optional<Device>, std::optional<bool>, std::optional<MemoryFormat> format) {
  return at::detail::empty_generic(size, &device_allocator, DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

static Tensor make_empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype,
                                 std::optional<Layout>, std::optional<Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &device_allocator, DispatchKeySet(DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

// CUDA's kernel allocates a mask, where the CPU's allocates nothing.
static bool all_equal(const Tensor& first, const Tensor& second) {
  return first.sizes() == second.sizes() && (!first.numel() || first.eq(second).all().item().toBool());
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  c10::SetAllocator(kCUDA, &device_allocator);
  library.impl("empty.memory_format", make_empty);
  library.impl("empty_strided", make_empty_strided);
  library.impl("equal", all_equal);
  library.impl("record_stream", [](Tensor&, Stream) {});
  // These have kernels for all devices, which would be chosen before the fallback and then look for CUDA's own.
  for (auto name : {"copy_", "convolution", "convolution_backward", "native_layer_norm", "native_group_norm"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}
