// The last step of `torch::empty` and its kin, without the autograd engine's headers.
#pragma once

namespace torch::slim {

inline at::Tensor make_variable(at::Tensor data, bool requires_grad) {
  if (!data.defined()) {
    return data;
  }
  if (data.use_count() > 1 || !data.unsafeGetTensorImpl()->unique_version()) {
    data = at::Tensor(data.unsafeGetTensorImpl()->shallow_copy_and_detach(0, true));
  }
  data.unsafeGetTensorImpl()->set_allow_tensor_metadata_change(true);
  data.unsafeGetTensorImpl()->set_autograd_meta(nullptr);
  if (requires_grad) {
    data.set_requires_grad(true);
  }
  return data;
}

}  // namespace torch::slim
