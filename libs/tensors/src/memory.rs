//! Tensors as bytes, and the process's memory.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

/// Stops glibc returning tensor memory to the kernel, which would cost a page fault for each reuse.
pub fn keep_freed_pages() {
    // SAFETY: these only set the allocator's parameters.
    unsafe {
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, -1);
    }
}

pub fn peak_rss_mib() -> u64 {
    // Unlike `getrusage`, this does not inherit the peak of the process that started this one.
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse::<u64>().ok());
    kib.unwrap_or(0) / 1024
}

/// A CPU tensor whose bytes `fill` writes.
pub fn tensor_filled_by(shape: &[usize], kind: Kind, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Tensor> {
    let tensor = Tensor::zeros(shape.iter().map(|&size| size as i64).collect::<Vec<_>>(), (kind, Device::Cpu));
    // SAFETY: the tensor is new, contiguous and of this length.
    fill(unsafe {
        std::slice::from_raw_parts_mut(tensor.data_ptr().cast(), tensor.numel() * kind.elt_size_in_bytes())
    })?;
    Ok(tensor)
}

/// Lends a tensor's values as fp32 bytes, without a copy where it can.
pub fn with_bytes<T>(tensor: &Tensor, read: impl FnOnce(&[u8]) -> T) -> T {
    let tensor = tensor.detach().to_device(Device::Cpu).to_kind(Kind::Float).contiguous();
    read(bytemuck::cast_slice(crate::cpu::values::<f32>(&tensor)))
}
