//! What the hardware can do.

use std::{
    ffi::{CStr, c_int},
    path::Path,
    sync::{LazyLock, OnceLock},
};

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use tch::{Cuda, Device, Kind};

use crate::{cpu, shim};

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

/// The most that libtorch has taken of a GPU's memory.
pub fn peak_gpu_bytes(index: usize) -> u64 {
    let mut bytes = 0;
    // SAFETY: the shim writes one number.
    unsafe { shim::check(shim::luthier_peak_gpu_bytes(index as i64, &raw mut bytes)) };
    bytes as u64
}

/// The name that CUDA and NVML share for a GPU; their numbers may differ.
pub fn gpu_bus_id(index: usize) -> Option<String> {
    let mut name = [0u8; 32];
    // SAFETY: this is the CUDA runtime's documented signature.
    let status = unsafe {
        let ask = CUDA_RUNTIME
            .get()?
            .get::<unsafe extern "C" fn(*mut u8, c_int, c_int) -> c_int>(b"cudaDeviceGetPCIBusId")
            .ok()?;
        ask(name.as_mut_ptr(), name.len() as c_int, index as c_int)
    };
    Some(CStr::from_bytes_until_nul(&name).ok().filter(|_| status == 0)?.to_string_lossy().into())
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
