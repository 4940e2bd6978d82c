//! This host's devices, and the lock files that keep two engines off one of them.

use std::{
    env,
    fs::{self, File, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use luthier_api::{Device, new_token, worker::Claim};
use nvml_wrapper::{Nvml, error::NvmlError};
use sysinfo::{CpuRefreshKind, System};

use crate::Settings;

pub struct Slot {
    template: Claim,
    /// Absent for the CPU.
    pub gpu_uuid: Option<String>,
    lock: PathBuf,
}

struct Found {
    name: String,
    model: String,
    memory_bytes: u64,
    has_bf16: bool,
    gpu_uuid: Option<String>,
}

pub fn discover(settings: &Settings, identity: &str) -> Result<Vec<Slot>> {
    let mut found = match gpus() {
        Ok(gpus) => gpus,
        Err(NvmlError::LibloadingError(_)) => Vec::new(),
        Err(error) => {
            tracing::warn!(%error, "cannot list the GPUs, so none is offered");
            Vec::new()
        }
    };
    found.push(cpu()?);
    let names: Vec<_> = found.iter().map(|device| device.name.clone()).collect();
    for wanted in &settings.devices {
        ensure!(names.contains(wanted), "--devices: there is no `{wanted}` here, only {}", names.join(", "));
    }
    found.retain(|device| settings.devices.is_empty() || settings.devices.contains(&device.name));

    let worker = settings.name.clone().or(System::host_name().ok()).unwrap_or("worker".into());
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or(worker.clone());
    let cores = std::thread::available_parallelism()?.get() as i32;
    let slot = |Found { name, model, memory_bytes, has_bf16, gpu_uuid }| {
        let lock = std::path::absolute(
            settings.lock_dir.join(format!("luthier-{}.lock", gpu_uuid.as_deref().unwrap_or("cpu"))),
        )?;
        let file = open_lock(&lock)?.metadata()?;
        // Workers share a device where they share its lock; a GPU is also known across containers.
        let hardware = gpu_uuid.clone().unwrap_or_else(|| format!("{}/{}/{}", boot.trim(), file.dev(), file.ino()));
        tracing::info!(device = name, model, memory_bytes, cores, "offering a device");
        let (worker, labels) = (worker.clone(), settings.labels.clone());
        let device = Device { worker, name, model, memory_bytes: memory_bytes as i64, cores, labels, busy: false };
        Ok(Slot {
            template: Claim { identity: identity.into(), device, hardware, has_bf16, token: String::new() },
            gpu_uuid,
            lock,
        })
    };
    found.into_iter().map(slot).collect()
}

/// Any user's worker can lock it, since that needs only reading.
fn open_lock(path: &PathBuf) -> Result<File> {
    let open = || match File::create_new(path) {
        Ok(file) => file.set_permissions(Permissions::from_mode(0o444)).map(|()| file),
        Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => File::open(path),
        Err(error) => Err(error),
    };
    open().with_context(|| format!("cannot use {}; choose another --lock-dir", path.display()))
}

impl Slot {
    /// With a new token. A `busy` claim only announces the device.
    pub fn claim(&self, busy: bool) -> Claim {
        Claim { token: new_token(), device: Device { busy, ..self.template.device.clone() }, ..self.template.clone() }
    }

    pub fn name(&self) -> &str {
        &self.template.device.name
    }

    /// Made again if a cleaner of temporary files has removed it.
    pub fn lock_file(&self) -> Result<PathBuf> {
        open_lock(&self.lock).map(|_| self.lock.clone())
    }

    /// Whether an engine has the device, whoever started it.
    pub fn is_locked(&self) -> bool {
        open_lock(&self.lock).is_ok_and(|file| file.try_lock_shared().is_err())
    }
}

/// Those that CUDA_VISIBLE_DEVICES names, if it is set, numbered as `nvidia-smi` numbers them.
fn gpus() -> Result<Vec<Found>, NvmlError> {
    let (nvml, visible, mut found) = (Nvml::init()?, env::var("CUDA_VISIBLE_DEVICES").ok(), Vec::new());
    for index in 0..nvml.device_count()? {
        let gpu = nvml.device_by_index(index)?;
        let uuid = gpu.uuid()?;
        let names_it = |name: &str| name == index.to_string() || (name.starts_with("GPU-") && uuid.starts_with(name));
        if visible.as_ref().is_none_or(|visible| visible.split(',').map(str::trim).any(names_it)) {
            // A GPU that shares the host's memory reports none of its own.
            let memory_bytes =
                gpu.memory_info().map(|memory| memory.total).or_else(|error| host_memory().ok().ok_or(error))?;
            let has_bf16 = gpu.cuda_compute_capability()?.major >= 8;
            found.push(Found {
                name: format!("cuda:{index}"),
                model: gpu.name()?,
                memory_bytes,
                has_bf16,
                gpu_uuid: Some(uuid),
            });
        }
    }
    Ok(found)
}

fn cpu() -> Result<Found> {
    let mut system = System::new()?;
    system.refresh_cpu_list(CpuRefreshKind::nothing());
    let model = system.cpus().first().map_or("CPU", |cpu| cpu.brand().trim()).into();
    Ok(Found {
        name: "cpu".into(),
        model,
        memory_bytes: host_memory()?,
        has_bf16: is_x86_feature_detected!("avx512bf16"),
        gpu_uuid: None,
    })
}

/// Within a container's limit.
fn host_memory() -> Result<u64> {
    let mut system = System::new()?;
    system.refresh_memory();
    Ok(system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory))
}
