//! Chooses the device, the precision and the threads, and says how much memory there is.

use std::{cmp::Reverse, collections::BTreeMap, thread::available_parallelism};

use anyhow::{Context, Result, bail};
use luthier_models::Placement;
use luthier_protocol::Event;
use luthier_recipe::{DeviceChoice, Precision, Resources};
use luthier_tensors::device::{free_gpu_bytes, has_bf16, load_cuda, peak_gpu_bytes};
use sysinfo::{CpuRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};
use tch::{Device, Kind};

use crate::caller::emit;

pub struct Hardware {
    pub placement: Placement,
    pub precision: Precision,
    pub threads: usize,
}

pub struct Memory {
    pub free: u64,
    /// What a plan may count on. On a CPU it does not vary with other programs, so that runs repeat exactly.
    pub dependable: u64,
}

impl Hardware {
    /// Must come before any other tensor code. T5's activations overflow fp16, so `auto` gives that to no encoder.
    pub fn choose(resources: &Resources, precision: Precision, has_encoder: bool) -> Result<Self> {
        let device = choose_device(resources.device)?;
        if device == Device::Cpu {
            luthier_tensors::keep_freed_pages();
        }
        // libtorch counts physical cores, but knows nothing of a container's quota.
        let threads =
            resources.threads.unwrap_or((tch::get_num_threads() as usize).min(available_parallelism()?.get()));
        tch::set_num_threads(threads as i32);
        let precision = precision.on(device.is_cuda() && !has_encoder, has_bf16(device));
        let (kind, is_native) = match precision {
            Precision::Bf16 => (Kind::BFloat16, has_bf16(device)),
            Precision::Fp16 => (Kind::Half, device.is_cuda()),
            Precision::Fp32 | Precision::Auto => (Kind::Float, true),
        };
        if !is_native {
            emit(&Event::Warning {
                message: format!("this device has no {precision} arithmetic; `auto` would be much faster"),
            });
        }
        Ok(Self { placement: Placement { device, kind }, precision, threads })
    }

    pub fn device_name(&self) -> String {
        match self.placement.device {
            Device::Cuda(index) => format!("cuda:{index}"),
            _ => "cpu".into(),
        }
    }

    pub fn peak_gpu_mib(&self) -> Option<u64> {
        if let Device::Cuda(index) = self.placement.device { Some(peak_gpu_bytes(index) >> 20) } else { None }
    }

    /// By device.
    pub fn peak_memory_mib(&self) -> BTreeMap<String, u64> {
        self.peak_gpu_mib()
            .map(|mib| (self.device_name(), mib))
            .into_iter()
            .chain([("cpu".into(), luthier_tensors::peak_rss_mib())])
            .collect()
    }

    pub fn cpu_name() -> Result<String> {
        let mut system = System::new()?;
        system.refresh_cpu_list(CpuRefreshKind::nothing());
        Ok(system.cpus().first().map_or_else(String::new, |cpu| cpu.brand().into()))
    }

    pub fn memory(&self) -> Result<Memory> {
        if let Device::Cuda(index) = self.placement.device {
            return free_gpu_bytes(index).map(|free| Memory { free, dependable: free });
        }
        let mut system = System::new()?;
        system.refresh_memory();
        let this = sysinfo::Pid::from_u32(std::process::id());
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[this]), false, ProcessRefreshKind::nothing());
        let limits = system.process(this).and_then(sysinfo::Process::cgroup_limits);
        // A container's page cache counts as used, though it is given up on demand.
        let (total, unused) = limits.map_or((u64::MAX, u64::MAX), |limits| {
            (limits.total_memory, limits.total_memory.saturating_sub(limits.rss))
        });
        Ok(Memory { free: system.available_memory().min(unused), dependable: system.total_memory().min(total) })
    }

    /// `advice` says how to need less.
    pub fn ensure_memory(&self, needed: u64, advice: &str) -> Result<()> {
        let (free, gib) = (self.memory()?.free, |bytes: u64| bytes as f64 / f64::from(1 << 30));
        if needed > free {
            bail!(
                "not enough memory on {}: about {:.1} GiB needed, {:.1} GiB free; {advice}",
                self.device_name(),
                gib(needed),
                gib(free)
            );
        }
        Ok(())
    }
}

fn choose_device(choice: DeviceChoice) -> Result<Device> {
    let gpus = match choice {
        DeviceChoice::Cpu => 0,
        DeviceChoice::Cuda(_) => load_cuda()?,
        DeviceChoice::Auto => load_cuda().unwrap_or_else(|error| {
            emit(&Event::Warning { message: format!("using the CPU: {error:#}") });
            0
        }),
    };
    let index = match choice {
        DeviceChoice::Cuda(Some(index)) => (index < gpus).then_some(index),
        _ if gpus == 1 => Some(0),
        _ => (0..gpus).min_by_key(|&index| Reverse(free_gpu_bytes(index).unwrap_or(0))),
    };
    match choice {
        DeviceChoice::Cuda(_) => index.map(Device::Cuda).with_context(|| {
            format!("the device `{}` was asked for, but this machine has {gpus} GPUs", String::from(choice))
        }),
        _ => Ok(index.map_or(Device::Cpu, Device::Cuda)),
    }
}
