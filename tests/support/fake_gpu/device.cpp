// Lets torch make CUDA tensors and run autograd on them with no driver. Load it before torch itself.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>

namespace {

struct Hooks : at::CUDAHooksInterface {
    void init() const override {}
    bool hasCUDA() const override { return true; }
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
    c10::DeviceIndex deviceCount() const override { return 1; }
    c10::DeviceIndex getCurrentDevice() const override { return 0; }
};

// torch registers its own hooks later, with the default priority.
const bool registered = [] {
    at::CUDAHooksRegistry()->Register(
        "CUDAHooks", [](at::CUDAHooksArgs) { return std::make_unique<Hooks>(); }, c10::REGISTRY_PREFERRED);
    return true;
}();

}  // namespace

// The last guard to be registered wins, so call this once torch is loaded.
extern "C" void replace_device_guard() {
    static c10::impl::FakeGuardImpl<c10::DeviceType::CUDA> guard;
    c10::impl::DeviceGuardImplRegistrar(c10::DeviceType::CUDA, &guard);
}
