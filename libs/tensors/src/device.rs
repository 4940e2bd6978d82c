//! What the hardware can do.

use std::{
    ffi::c_int,
    path::Path,
    sync::{LazyLock, OnceLock},
};

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use tch::{Cuda, Device, Kind};

use crate::cpu;

const COMPUTE_CAPABILITY_MAJOR: c_int = 75;

/// libtorch_cuda, through which the CUDA runtime that it links is found.
static CUDA_RUNTIME: OnceLock<Library> = OnceLock::new();

/// The number of GPUs. Call it before any other tensor code: libtorch looks for CUDA only once.
pub fn load_cuda() -> Result<usize> {
    if !["/dev/nvidiactl", "/dev/dxg"].iter().any(|driver| Path::new(driver).exists()) {
        return Ok(0);
    }
    // The linker drops this library as unused, which would hide every GPU.
    // SAFETY: it belongs to the libtorch that is already running.
    let library = unsafe { Library::open(Some("libtorch_cuda.so"), RTLD_LAZY | RTLD_GLOBAL) };
    let library = library.context("cannot load libtorch's CUDA libraries; scripts/build installs them")?;
    CUDA_RUNTIME.get_or_init(|| library);
    let count = Cuda::device_count() as usize;
    ensure!(count > 0, "CUDA sees no GPU; check CUDA_VISIBLE_DEVICES, and that the driver supports CUDA 13");
    Ok(count)
}

/// Also makes the GPU the current one.
pub fn free_gpu_bytes(index: usize) -> Result<u64> {
    let runtime = CUDA_RUNTIME.get().context("CUDA is not loaded")?;
    let (mut free, mut total) = (0usize, 0usize);
    // SAFETY: these are the CUDA runtime's documented signatures.
    let statuses = unsafe {
        let set_device = runtime.get::<unsafe extern "C" fn(c_int) -> c_int>(b"cudaSetDevice")?;
        let memory = runtime.get::<unsafe extern "C" fn(*mut usize, *mut usize) -> c_int>(b"cudaMemGetInfo")?;
        let clear_error = runtime.get::<unsafe extern "C" fn() -> c_int>(b"cudaGetLastError")?;
        [set_device(index as c_int), memory(&raw mut free, &raw mut total), clear_error()]
    };
    ensure!(statuses[..2] == [0, 0], "cannot use cuda:{index}: CUDA errors {statuses:?}");
    Ok(free as u64)
}

/// Whether it has bf16 arithmetic.
pub fn has_bf16(device: Device) -> bool {
    let Device::Cuda(index) = device else { return cpu::has_kernels(Kind::BFloat16) };
    let mut major = 0;
    // SAFETY: this is the CUDA runtime's documented signature.
    let status = CUDA_RUNTIME.get().and_then(|runtime| unsafe {
        let attribute =
            runtime.get::<unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int>(b"cudaDeviceGetAttribute").ok()?;
        Some(attribute(&raw mut major, COMPUTE_CAPABILITY_MAJOR, index as c_int))
    });
    status == Some(0) && major >= 8
}

/// Whether ops take their fused form. `LUTHIER_KERNELS=plain` runs a GPU's code on the CPU.
pub fn is_fused(device: Device, kind: Kind) -> bool {
    static PLAIN: LazyLock<bool> =
        LazyLock::new(|| std::env::var("LUTHIER_KERNELS").is_ok_and(|value| value == "plain"));
    device == Device::Cpu && !*PLAIN && cpu::has_kernels(kind)
}
