// What `tch` lacks. No exception leaves this file: a function that can fail returns a message to be freed, or null.

#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <ATen/native/CPUBlas.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/stack.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <cstdlib>
#include <cstring>
#include <utility>

using at::Tensor;
using torch::autograd::variable_list;

namespace {

template <typename Work>
char* guarded(Work work) {
  try {
    work();
    return nullptr;
  } catch (const c10::Error& error) {
    return strdup(error.what_without_backtrace());
  } catch (const std::exception& error) {
    return strdup(error.what());
  }
}

variable_list listed(const Tensor* const* tensors, size_t count) {
  variable_list list(count);
  for (size_t i = 0; i < count; ++i) {
    if (tensors[i]) list[i] = *tensors[i];
  }
  return list;
}

// Consumes `state`. With a null gradient it only frees it.
using Backward = char* (*)(void* state, Tensor* gradient, Tensor** input_gradients);

struct RustBackward : torch::autograd::Node {
  RustBackward(Backward backward, void* state) : backward(backward), state(state) {}

  ~RustBackward() override {
    if (state) backward(state, nullptr, nullptr);
  }

  variable_list apply(variable_list&& gradients) override {
    TORCH_CHECK(state, "a fused op can be differentiated only once");
    if (!gradients[0].defined()) return variable_list(num_outputs());
    std::vector<Tensor*> results(num_outputs(), nullptr);
    std::unique_ptr<char, decltype(&free)> error(backward(std::exchange(state, nullptr), &gradients[0], results.data()), free);
    if (error) throw std::runtime_error(error.get());
    auto list = listed(results.data(), results.size());
    for (auto* result : results) delete result;
    return list;
  }

  Backward backward;
  void* state;
};

}  // namespace

extern "C" {

char* luthier_attach_backward(const Tensor* output, const Tensor* const* inputs, size_t count, Backward backward, void* state) {
  return guarded([&] {
    auto node = std::make_shared<RustBackward>(backward, state);
    node->set_next_edges(torch::autograd::collect_next_edges(listed(inputs, count)));
    torch::autograd::set_history(*output, node);
  });
}

bool luthier_grad_enabled() { return at::GradMode::is_enabled(); }

char* luthier_parallel_for(int64_t count, int64_t grain, void (*run)(const void*, int64_t, int64_t), const void* work) {
  return guarded([&] {
    at::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) {
      run(work, begin, end);
      at::native::cpublas::brgemm_release();  // gives back AMX's tiles, where the CPU has them
    });
  });
}

// One tile of a matrix product, by a kernel that oneDNN compiles for this CPU and these sizes.
char* luthier_tile_product(bool bf16, int64_t rows, int64_t columns, int64_t depth, int64_t left_stride, int64_t out_stride,
                           bool add, const void* left, const void* right, float* out) {
  return guarded([&] {
    using at::native::cpublas::brgemm;
    if (bf16) {
      brgemm(rows, columns, depth, left_stride, columns, out_stride, add, static_cast<const at::BFloat16*>(left),
             static_cast<const at::BFloat16*>(right), out, true);
    } else {
      brgemm(rows, columns, depth, left_stride, columns, out_stride, add, static_cast<const float*>(left),
             static_cast<const float*>(right), out, false);
    }
  });
}

char* luthier_flash_attention(const Tensor* query, const Tensor* key, const Tensor* value, const Tensor* query_offsets,
                              const Tensor* key_offsets, int64_t longest_query, int64_t longest_key, bool causal, double scale,
                              int64_t window, Tensor** out) {
  return guarded([&] {
    std::optional<int64_t> left, right;
    if (window > 0) left = window - 1, right = 0;
    *out = new Tensor(std::get<0>(at::_flash_attention_forward(*query, *key, *value, *query_offsets, *key_offsets, longest_query,
                                                               longest_key, 0.0, causal, false, scale, left, right)));
  });
}

char* luthier_norms(const Tensor* const* tensors, size_t count, Tensor** out) {
  return guarded([&] { *out = new Tensor(at::stack(at::_foreach_norm(listed(tensors, count)))); });
}

// `tensors` holds five runs of `count`: parameters, gradients, first moments, second moments and step counts.
char* luthier_adamw(const Tensor* const* tensors, size_t count, double rate, double beta1, double beta2, double decay,
                    double epsilon, const Tensor* gradient_divisor) {
  return guarded([&] {
    auto run = [&](size_t index) { return listed(tensors + index * count, count); };
    at::_fused_adamw_(run(0), run(1), run(2), run(3), {}, run(4), rate, beta1, beta2, decay, epsilon, false, false, *gradient_divisor);
  });
}

char* luthier_peak_gpu_bytes(int64_t index, int64_t* out) {
  return guarded([&] { *out = at::accelerator::getDeviceStats(index).reserved_bytes[0].peak; });
}

void luthier_forget_gradient(const Tensor* tensor) { tensor->mutable_grad().reset(); }
}
