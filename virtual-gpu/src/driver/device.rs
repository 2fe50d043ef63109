//! Devices, contexts and errors.
//!
//! A call names a GPU by its ordinal, which is its place among the GPUs that the process sees. The rest of this crate
//! uses the GPU's number in the machine. These variables, whose names start with `VIRTUAL_GPU_`, decide what the
//! process sees:
//!
//! | Name | Meaning |
//! |---|---|
//! | `VISIBLE_FROM` | a variable, such as `IRIS_RANK`, that has the number of the only GPU to show |
//! | `CGROUP` | 1 also denies the process the other GPUs' memory, as Slurm's cgroups do |
//! | `FINE_GRAINED` | 0 takes fine-grained memory away from AMD's GPUs |

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{CURRENT_GPU, NO_DEVICE, OUT_OF_MEMORY, current_gpu, setting, settings, state};

const FIRST_CONTEXT: usize = 0xc000;

const NVML_NOT_FOUND: u32 = 6;
const NVML_P2P_NOT_SUPPORTED: u32 = 5;

static INITIALISED: AtomicBool = AtomicBool::new(false);
static NVML_INITIALISED: AtomicBool = AtomicBool::new(false);

pub fn primary_context(gpu: c_int) -> usize {
    FIRST_CONTEXT + gpu as usize
}

/// The only GPU that the process sees, if the others are hidden.
fn only_visible() -> Option<c_int> {
    let variable = settings::text("VISIBLE_FROM")?;
    let gpu = std::env::var(&variable).ok().and_then(|number| number.parse().ok());
    require!(gpu.is_some_and(|gpu| (0..setting("GPUS", 1)).contains(&gpu)), "{variable} names no GPU");
    gpu
}

fn count() -> Result<c_int, u32> {
    Some(only_visible().map_or(setting("GPUS", 1), |_| 1)).filter(|&count| count > 0).ok_or(NO_DEVICE)
}

/// The machine's number for the GPU with this ordinal.
pub fn gpu_at(ordinal: c_int) -> c_int {
    require_gpu(ordinal);
    only_visible().unwrap_or(ordinal)
}

/// Whether the process may map memory of this GPU.
pub fn may_open(gpu: c_int) -> bool {
    setting("CGROUP", 0) == 0 || only_visible().is_none_or(|only| only == gpu)
}

fn pci_address(gpu: c_int) -> String {
    format!("0000:{gpu:02x}:00.0")
}

fn gpu_of_context(context: usize) -> c_int {
    let gpu = context.wrapping_sub(FIRST_CONTEXT) as c_int;
    require!((0..count().unwrap_or(0)).any(|ordinal| gpu_at(ordinal) == gpu), "{context:#x} is no context");
    gpu
}

fn require_gpu(gpu: c_int) {
    require!(INITIALISED.load(Relaxed), "the driver is not initialised");
    require!((0..count().unwrap_or(0)).contains(&gpu), "there is no GPU {gpu}");
}

pub fn can_reach(gpu: c_int, owner: c_int) -> bool {
    gpu == owner || setting("PEER", 1) == 1
}

unsafe fn put_text(to: *mut u8, room: c_int, text: &str) {
    require!(text.len() < room as usize, "{room} bytes are too few");
    // SAFETY: the caller has that much room.
    unsafe { to.copy_from(format!("{text}\0").as_ptr(), text.len() + 1) };
}

fn enable_peer(peer: c_int) -> super::DriverResult {
    require!(peer != current_gpu() && can_reach(current_gpu(), peer), "GPU {peer} is not a peer");
    if state().memory.enabled_peers.insert((current_gpu(), peer)) { Ok(()) } else { Err(704) }
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorName(code: u32) -> *const c_char {
    match code {
        OUT_OF_MEMORY => c"OUT_OF_MEMORY",
        NO_DEVICE => c"NO_DEVICE",
        super::module::INVALID_PTX => c"INVALID_PTX",
        _ => c"UNKNOWN",
    }
    .as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorString(code: u32) -> *const c_char {
    match code {
        OUT_OF_MEMORY => c"out of memory",
        NO_DEVICE => c"there is no GPU",
        super::module::INVALID_PTX => c"the virtual GPU cannot run this PTX",
        _ => c"the virtual GPU refuses the call",
    }
    .as_ptr()
}

export! {
    cuGetErrorName(code: u32, text: *mut *const c_char) { *text = hipGetErrorName(code) }
    cuGetErrorString(code: u32, text: *mut *const c_char) { *text = hipGetErrorString(code) }
    hipGetLastError() {}

    cuInit(flags: u32) {
        require!(flags == 0, "the flags must be 0");
        count()?;
        INITIALISED.store(true, Relaxed);
    }
    cuDriverGetVersion(version: *mut c_int) { *version = settings::cuda_version() }
    hipRuntimeGetVersion(version: *mut c_int) { *version = setting("VERSION", 70_125_424) }
    cuDeviceGetCount(out: *mut c_int) { require_gpu(0); *out = count()? }
    hipGetDeviceCount(out: *mut c_int) { *out = count()?; INITIALISED.store(true, Relaxed) }
    cuDeviceGet(out: *mut c_int, gpu: c_int) { require_gpu(gpu); *out = gpu }
    cuDeviceGetName(name: *mut u8, room: c_int, gpu: c_int) { require_gpu(gpu); put_text(name, room, "Virtual GPU") }
    cuDeviceGetUuid | cuDeviceGetUuid_v2(uuid: *mut [u8; 16], gpu: c_int) { *uuid = [7 + gpu_at(gpu) as u8; 16] }
    // Some of AMD's cards have no UUID of their own.
    hipDeviceGetUuid(uuid: *mut [u8; 16], gpu: c_int) { require_gpu(gpu); *uuid = [7; 16] }
    cuDeviceGetPCIBusId | hipDeviceGetPCIBusId(id: *mut u8, room: c_int, gpu: c_int) {
        put_text(id, room, &pci_address(gpu_at(gpu)));
    }
    hipGetDevicePropertiesR0600(properties: *mut u8, gpu: c_int) {
        require_gpu(gpu);
        properties.write_bytes(0xff, 1472);
        put_text(properties, 256, "Virtual GPU");
        put_text(properties.add(1160), 256, &format!("gfx{}:sramecc+:xnack-", setting("CAPABILITY", 942)));
    }
    cuDeviceGetAttribute(value: *mut c_int, attribute: u32, gpu: c_int) {
        require_gpu(gpu);
        *value = match attribute {
            16 => settings::multiprocessors() as c_int,
            75 => setting("CAPABILITY", 90) / 10,
            76 => setting("CAPABILITY", 90) % 10,
            95 => 1,
            102 | 103 => setting("VMM", 1),
            _ => 0,
        };
    }
    hipDeviceGetAttribute(value: *mut c_int, attribute: u32, gpu: c_int) {
        require_gpu(gpu);
        *value = match attribute {
            10 => 1,
            63 => settings::multiprocessors() as c_int,
            89 => setting("VMM", 1),
            10016 => setting("FINE_GRAINED", 1),
            10017 => 100_000,
            _ => 0,
        };
    }

    cuDevicePrimaryCtxRetain(context: *mut usize, gpu: c_int) { *context = primary_context(gpu_at(gpu)) }
    cuDevicePrimaryCtxRelease_v2(gpu: c_int) { require_gpu(gpu) }
    cuCtxGetCurrent(context: *mut usize) { *context = CURRENT_GPU.get().map_or(0, primary_context) }
    cuCtxSetCurrent(context: usize) { CURRENT_GPU.set(Some(gpu_of_context(context))) }
    cuCtxGetDevice(ordinal: *mut c_int) { *ordinal = only_visible().map_or(current_gpu(), |_| 0) }
    hipSetDevice(gpu: c_int) { CURRENT_GPU.set(Some(gpu_at(gpu))) }

    cuDeviceCanAccessPeer | hipDeviceCanAccessPeer(can: *mut c_int, gpu: c_int, peer: c_int) {
        [gpu, peer].into_iter().for_each(require_gpu);
        *can = (gpu != peer && can_reach(gpu, peer)).into();
    }
    cuDeviceGetP2PAttribute | hipDeviceGetP2PAttribute(value: *mut c_int, attribute: u32, gpu: c_int, peer: c_int) {
        [gpu, peer].into_iter().for_each(require_gpu);
        require!(gpu != peer, "a GPU has no link to itself");
        require!(attribute == if super::is_hip() { 2 } else { 3 }, "only native atomics are known");
        *value = setting("ATOMICS", 1);
    }
    cuCtxEnablePeerAccess(context: usize, flags: u32) {
        require!(flags == 0, "the flags must be 0");
        enable_peer(gpu_of_context(context))?;
    }
    hipDeviceEnablePeerAccess(peer: c_int, flags: u32) {
        require!(flags == 0, "the flags must be 0");
        enable_peer(gpu_at(peer))?;
    }

    // NVML sees hidden GPUs too. Its handle is one more than the GPU's number.
    nvmlInit_v2() { NVML_INITIALISED.store(true, Relaxed) }
    nvmlDeviceGetHandleByPciBusId_v2(address: *const c_char, device: *mut usize) {
        require!(NVML_INITIALISED.load(Relaxed), "NVML is not initialised");
        let is_there = |&gpu: &c_int| may_open(gpu) && pci_address(gpu).as_bytes() == CStr::from_ptr(address).to_bytes();
        *device = (0..setting("GPUS", 1)).find(is_there).ok_or(NVML_NOT_FOUND)? as usize + 1;
    }
    nvmlDeviceGetP2PStatus(from: usize, to: usize, capability: u32, status: *mut u32) {
        require!(from != 0 && to != 0 && from != to, "it takes two GPUs");
        require!(capability == 3, "only atomics are known");
        *status = if setting("ATOMICS", 1) == 1 { 0 } else { NVML_P2P_NOT_SUPPORTED };
    }
}
