//! The functions of `shim.cpp`.

use std::ffi::{CStr, c_char, c_void};

use tch::Tensor;
use torch_sys::C_tensor;

pub type Handle = *const C_tensor;
pub type Message = *mut c_char;
pub type Backward = unsafe extern "C" fn(*mut c_void, *mut C_tensor, *mut *mut C_tensor) -> Message;
pub type Chunk = unsafe extern "C" fn(*const c_void, i64, i64);

unsafe extern "C" {
    pub fn luthier_attach_backward(
        output: Handle,
        inputs: *const Handle,
        count: usize,
        backward: Backward,
        state: *mut c_void,
    ) -> Message;
    pub safe fn luthier_grad_enabled() -> bool;
    pub fn luthier_parallel_for(count: i64, grain: i64, run: Chunk, work: *const c_void) -> Message;
    pub fn luthier_tile_product(
        bf16: bool,
        rows: i64,
        columns: i64,
        depth: i64,
        left_stride: i64,
        out_stride: i64,
        add: bool,
        left: *const c_void,
        right: *const c_void,
        out: *mut f32,
    ) -> Message;
    pub fn luthier_flash_attention(
        query: Handle,
        key: Handle,
        value: Handle,
        query_offsets: Handle,
        key_offsets: Handle,
        longest_query: i64,
        longest_key: i64,
        causal: bool,
        scale: f64,
        window: i64,
        out: *mut *mut C_tensor,
    ) -> Message;
    pub fn luthier_norms(tensors: *const Handle, count: usize, out: *mut *mut C_tensor) -> Message;
    pub fn luthier_adamw(
        tensors: *const Handle,
        count: usize,
        rate: f64,
        beta1: f64,
        beta2: f64,
        decay: f64,
        epsilon: f64,
        gradient_divisor: Handle,
    ) -> Message;
    pub fn luthier_peak_gpu_bytes(index: i64, out: *mut i64) -> Message;
    pub fn luthier_forget_gradient(tensor: Handle);
}

/// Panics with the shim's error, as `tch` does with libtorch's.
///
/// # Safety
/// `message` is what a shim function returned.
pub unsafe fn check(message: Message) {
    if !message.is_null() {
        // SAFETY: the shim made it with `strdup`, and nothing else holds it.
        let text = unsafe {
            let text = CStr::from_ptr(message).to_string_lossy().into_owned();
            libc::free(message.cast());
            text
        };
        panic!("{text}");
    }
}

/// # Safety
/// `call` is a shim function that, unless it fails, stores a new tensor through its argument.
pub unsafe fn tensor_from(call: impl FnOnce(*mut *mut C_tensor) -> Message) -> Tensor {
    let mut out = std::ptr::null_mut();
    // SAFETY: as the caller promises.
    unsafe {
        check(call(&raw mut out));
        Tensor::from_ptr(out)
    }
}
