//! Counts a run's energy: by RAPL and NVML where they can be read, and otherwise by CodeCarbon's estimates.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use luthier_protocol::{
    Emissions,
    EnergyMethod::{Estimated, Measured},
};
use nvml_wrapper::Nvml;
use rustix::time::{ClockId, clock_gettime};
use tch::Device;

const POWERCAP: &str = "/sys/class/powercap";
/// Far less than a RAPL counter takes to wrap round.
const INTERVAL: Duration = Duration::from_secs(15);
const WATTS_A_THREAD: f64 = 4.0;
/// For a GPU that says neither its energy nor its power.
const GPU_WATTS: f64 = 250.0;

pub struct Meter(Arc<Mutex<Counters>>);

struct Counters {
    total: Emissions,
    grid_intensity: f64,
    last: Instant,
    cpu_seconds: f64,
    packages: Vec<Package>,
    gpu: Option<Gpu>,
}

impl Meter {
    pub fn start(device: Device, grid_intensity: f64) -> Self {
        let gpu = if let Device::Cuda(index) = device { Some(Gpu::new(index)) } else { None };
        let (total, last, packages) = (Emissions::default(), Instant::now(), packages(POWERCAP.as_ref()));
        let counters = Arc::new(Mutex::new(Counters { total, grid_intensity, last, cpu_seconds: 0.0, packages, gpu }));
        let alive = Arc::downgrade(&counters);
        thread::spawn(move || {
            while let Some(counters) = alive.upgrade() {
                Self(counters).read();
                thread::sleep(INTERVAL);
            }
        });
        Self(counters)
    }

    /// Counts what earlier processes of the run used.
    pub fn go_on_from(&self, earlier: &Emissions) {
        let total = &mut self.0.lock().unwrap_or_else(PoisonError::into_inner).total;
        earlier
            .parts
            .iter()
            .for_each(|(name, part)| total.add(name, part.kwh * 3.6e6, part.method, earlier.grid_intensity));
    }

    pub fn read(&self) -> Emissions {
        let counters = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let seconds = std::mem::replace(&mut counters.last, Instant::now()).elapsed().as_secs_f64();
        let cpu_seconds = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default().as_secs_f64();
        let busy = cpu_seconds - std::mem::replace(&mut counters.cpu_seconds, cpu_seconds);
        let measured = counters
            .packages
            .iter_mut()
            .map(Package::joules)
            .sum::<Option<f64>>()
            .filter(|_| !counters.packages.is_empty());
        let parts = [
            Some(("cpu", measured.map_or((busy * WATTS_A_THREAD, Estimated), |joules| (joules, Measured)))),
            Some(("memory", (seconds * memory_watts(luthier_tensors::peak_rss_mib() as f64 / 1024.0), Estimated))),
            counters.gpu.as_mut().map(|gpu| {
                ("gpu", gpu.joules(seconds).map_or((seconds * GPU_WATTS, Estimated), |joules| (joules, Measured)))
            }),
        ];
        for (part, (joules, method)) in parts.into_iter().flatten() {
            counters.total.add(part, joules, method, counters.grid_intensity);
        }
        counters.total.clone()
    }
}

/// Of the modules that hold so many GiB.
fn memory_watts(gib: f64) -> f64 {
    [(16.0, 10.0), (64.0, 20.0), (128.0, 38.0)]
        .into_iter()
        .find(|(most, _)| gib <= *most)
        .map_or(gib * 38.0 / 128.0, |(_, watts)| watts)
}

/// One CPU socket's counter, in microjoules.
struct Package {
    path: PathBuf,
    range: u64,
    last: u64,
}

fn number_in(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// Other domains are parts of a package, or repeat one.
fn packages(root: &Path) -> Vec<Package> {
    let package = |domain: fs::DirEntry| {
        let (folder, path) = (domain.path(), domain.path().join("energy_uj"));
        let is_package = domain.file_name().to_str()?.starts_with("intel-rapl:")
            && fs::read_to_string(folder.join("name")).ok()?.starts_with("package");
        let (range, last) = (number_in(&folder.join("max_energy_range_uj"))?, number_in(&path)?);
        // A virtual machine may show a counter that stays at zero.
        (is_package && last > 0).then_some(Package { path, range, last })
    };
    fs::read_dir(root).into_iter().flatten().flatten().filter_map(package).collect()
}

impl Package {
    /// Since it was last read.
    fn joules(&mut self) -> Option<f64> {
        let now = number_in(&self.path)?;
        let before = std::mem::replace(&mut self.last, now);
        Some(now.checked_sub(before).unwrap_or((now + self.range).saturating_sub(before)) as f64 / 1e6)
    }
}

struct Gpu {
    /// With the GPU's address.
    nvml: Option<(Nvml, String)>,
    millijoules: Option<u64>,
}

impl Gpu {
    fn new(index: usize) -> Self {
        let mut gpu =
            Self { nvml: Nvml::init().ok().zip(luthier_tensors::device::gpu_bus_id(index)), millijoules: None };
        gpu.joules(0.0);
        gpu
    }

    /// In the `seconds` since it was last read. GPUs before Volta count no energy, but say their power.
    fn joules(&mut self, seconds: f64) -> Option<f64> {
        let (nvml, address) = self.nvml.as_ref()?;
        let device = nvml.device_by_pci_bus_id(address.as_str()).ok()?;
        let now = device.total_energy_consumption().ok();
        let counted =
            now.zip(std::mem::replace(&mut self.millijoules, now)).and_then(|(now, before)| now.checked_sub(before));
        Some(counted.map(|count| count as f64).or_else(|| Some(f64::from(device.power_usage().ok()?) * seconds))? / 1e3)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_package_counts_once_and_across_a_wrap() {
        let root = tempfile::tempdir().unwrap();
        let write =
            |domain: &str, file: &str, text: &str| fs::write(root.path().join(domain).join(file), text).unwrap();
        for (domain, name) in [
            ("intel-rapl:0", "package-0"),
            ("intel-rapl:0:0", "core"),
            ("intel-rapl:1", "psys"),
            ("intel-rapl-mmio:0", "package-0"),
        ] {
            fs::create_dir(root.path().join(domain)).unwrap();
            [("name", name), ("energy_uj", "7000000\n"), ("max_energy_range_uj", "10000000\n")]
                .iter()
                .for_each(|(file, text)| write(domain, file, text));
        }
        let [package] = &mut packages(root.path())[..] else { panic!("one package") };
        for (count, joules) in [("9000000", 2.0), ("500000", 1.5)] {
            write("intel-rapl:0", "energy_uj", count);
            assert_eq!(package.joules(), Some(joules));
        }
    }
}
