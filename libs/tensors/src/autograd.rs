//! Backward passes written in Rust, and the boundary that no panic crosses.

use std::{
    any::Any,
    ffi::{CString, c_void},
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
};

use anyhow::{Result, anyhow};
use tch::{Kind, Tensor};
use torch_sys::C_tensor;

use crate::shim;

type Backward = Box<dyn FnOnce(&Tensor) -> Vec<Option<Tensor>>>;

/// Runs tensor code, and returns its panic, such as running out of memory, as an error.
pub fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic_text(&*panic);
        // `tch` unwraps an error whose debug form holds the message and a C++ stack trace.
        let message = text.split_once("Torch(\"").map_or(text, |(_, rest)| rest.split("\\n").next().unwrap_or(rest));
        let is_memory = ["out of memory", "can't allocate memory", "bad_alloc"].iter().any(|sign| text.contains(sign));
        Err(if is_memory {
            anyhow!("out of memory; lower training.micro_batch_size or data.max_length, or set training.recompute ({message})")
        } else {
            anyhow!("a tensor operation failed: {message}")
        })
    })
}

/// `function(inputs)`, keeping nothing but `inputs`: the backward pass runs `function` again.
pub fn recompute<const N: usize>(
    inputs: [Option<&Tensor>; N],
    function: impl Fn([Option<&Tensor>; N]) -> Tensor + 'static,
) -> Tensor {
    let output = tch::no_grad(|| function(inputs));
    if !shim::luthier_grad_enabled() {
        return output;
    }
    let again = inputs.map(|input| input.map(|input| input.detach().set_requires_grad(input.requires_grad())));
    attach(output, &inputs, move |gradient| {
        tch::with_grad(|| {
            let product = function(again.each_ref().map(Option::as_ref)) * gradient;
            if product.requires_grad() {
                product.sum(Kind::Float).backward();
            }
        });
        again.iter().map(|input| input.as_ref().map(Tensor::grad).filter(Tensor::defined)).collect()
    })
}

pub(crate) fn needs_gradient(tensor: &Tensor) -> bool {
    shim::luthier_grad_enabled() && tensor.requires_grad()
}

/// Makes `output`, which was computed outside autograd, a function of `inputs`. From the output's gradient,
/// `backward` gives one for each input that needs it. It must hold `output` only in detached form.
pub(crate) fn differentiable(
    output: Tensor,
    inputs: &[Option<&Tensor>],
    backward: impl FnOnce(&Tensor) -> Vec<Option<Tensor>> + 'static,
) -> Tensor {
    if inputs.iter().flatten().any(|input| needs_gradient(input)) { attach(output, inputs, backward) } else { output }
}

fn attach(
    output: Tensor,
    inputs: &[Option<&Tensor>],
    backward: impl FnOnce(&Tensor) -> Vec<Option<Tensor>> + 'static,
) -> Tensor {
    let count = inputs.len();
    let backward: Backward = Box::new(move |gradient| {
        let gradients = backward(&gradient.contiguous());
        assert_eq!(gradients.len(), count);
        gradients
    });
    let handles: Vec<_> = inputs.iter().map(|input| input.map_or(ptr::null(), Tensor::as_ptr)).collect();
    let state = Box::into_raw(Box::new(backward)).cast();
    // SAFETY: the handles are live, and the node owns `state`. CUDA runs it on another thread, but only while this
    // one waits in `backward()`, so the closure need not be `Send`.
    unsafe {
        shim::check(shim::luthier_attach_backward(output.as_ptr(), handles.as_ptr(), count, run_backward, state))
    };
    output
}

unsafe extern "C" fn run_backward(
    state: *mut c_void,
    gradient: *mut C_tensor,
    results: *mut *mut C_tensor,
) -> shim::Message {
    // SAFETY: the node passes its state once, with a live gradient and a slot for each input, or with neither.
    let outcome = catch_unwind(AssertUnwindSafe(|| unsafe {
        let backward = Box::from_raw(state.cast::<Backward>());
        if !gradient.is_null() {
            for (index, result) in backward(&Tensor::clone_from_ptr(gradient)).into_iter().enumerate() {
                *results.add(index) =
                    result.map_or(ptr::null_mut(), |tensor| std::mem::ManuallyDrop::new(tensor).as_mut_ptr());
            }
        }
    }));
    let Err(panic) = outcome else { return ptr::null_mut() };
    let text = CString::new(panic_text(&*panic)).unwrap_or_default();
    // SAFETY: `text` is a C string; the shim frees the copy.
    unsafe { libc::strdup(text.as_ptr()) }
}

fn panic_text(panic: &(dyn Any + Send)) -> &str {
    panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(panic.downcast_ref::<&str>().copied())
        .unwrap_or("unknown cause")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_in_a_backward_pass_becomes_an_error() {
        let input = Tensor::from(1f32).set_requires_grad(true);
        let output = differentiable(Tensor::from(2f32), &[Some(&input)], |_| panic!("broken on purpose"));
        let backward = || {
            output.backward();
            Ok(())
        };
        assert!(catch(backward).unwrap_err().to_string().contains("broken on purpose"));
    }

    #[test]
    fn a_failed_allocation_is_explained() {
        let error = catch(|| Ok(Tensor::empty([1 << 50], tch::kind::FLOAT_CPU))).unwrap_err().to_string();
        assert!(error.starts_with("out of memory") && !error.contains("frame #"), "{error}");
    }
}
