//! libtorch's fused AdamW, and the norm of many tensors at once.

use tch::{Kind, Tensor};

use crate::shim;

pub struct AdamW {
    pub rate: f64,
    pub betas: [f64; 2],
    pub epsilon: f64,
    pub decay: f64,
    /// From 1.
    pub step: usize,
    /// Each gradient is divided by this first, which is how it is clipped.
    pub gradient_divisor: f64,
}

impl AdamW {
    /// Updates each `[parameter, first moment, second moment]` from the parameter's gradient.
    pub fn apply(&self, states: &[[&Tensor; 3]]) {
        let Some([first, ..]) = states.first() else { return };
        let _guard = tch::no_grad_guard();
        let scalar = |value: f64| Tensor::from(value as f32).to_device(first.device());
        let (step, divisor) = (scalar(self.step as f64), scalar(self.gradient_divisor));
        let gradients: Vec<_> = states.iter().map(|[parameter, ..]| parameter.grad()).collect();
        let column = |index: usize| states.iter().map(move |state| state[index]);
        let runs = column(0).chain(&gradients).chain(column(1)).chain(column(2)).chain(states.iter().map(|_| &step));
        let handles: Vec<_> = runs.map(Tensor::as_ptr).collect();
        let [beta1, beta2] = self.betas;
        // SAFETY: five runs of live tensors, as the shim expects.
        unsafe {
            shim::check(shim::luthier_adamw(
                handles.as_ptr(),
                states.len(),
                self.rate,
                beta1,
                beta2,
                self.decay,
                self.epsilon,
                divisor.as_ptr(),
            ));
        }
    }
}

pub fn forget_gradient(parameter: &Tensor) {
    // SAFETY: the handle is live.
    unsafe { shim::luthier_forget_gradient(parameter.as_ptr()) }
}

/// The norm of all these tensors' values together.
pub fn total_norm(tensors: &[Tensor]) -> f64 {
    let _guard = tch::no_grad_guard();
    let handles: Vec<_> = tensors.iter().map(Tensor::as_ptr).collect();
    // SAFETY: the handles are live, and the shim stores a new tensor.
    let norms = unsafe { shim::tensor_from(|out| shim::luthier_norms(handles.as_ptr(), handles.len(), out)) };
    norms.to_kind(Kind::Double).norm().double_value(&[])
}
