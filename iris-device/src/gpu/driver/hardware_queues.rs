//! Gives each stream a hardware queue of its own.
//!
//! A driver assigns a few hardware queues to a process's streams round-robin, and each queue runs in order. A kernel
//! can therefore be stuck behind another stream's kernel, which waits for it. The only control is an environment
//! variable that the driver reads as it starts, so Iris sets that variable before `main`.

use std::{env, fs};

/// The most that NVIDIA's driver allows.
pub const MAX_QUEUES: usize = 32;

/// The variable that sets a driver's number of queues.
pub struct QueueVariable {
    pub name: &'static str,
    /// The number of queues when the variable is unset.
    default: usize,
}

pub(super) const CUDA: QueueVariable = QueueVariable { name: "CUDA_DEVICE_MAX_CONNECTIONS", default: 8 };
pub(super) const HIP: QueueVariable = QueueVariable { name: "GPU_MAX_HW_QUEUES", default: 4 };

impl QueueVariable {
    /// How many queues a context of this process has.
    pub fn queues(&self) -> usize {
        let value = env::var(self.name).ok().and_then(|value| value.trim().parse().ok());
        value.filter(|&queues| queues > 0).unwrap_or(self.default)
    }
}

// SAFETY: the loader calls each pointer in this section as a C function, and this one reads no arguments.
#[unsafe(link_section = ".init_array")]
#[used]
static BEFORE_MAIN: extern "C" fn() = raise_queue_limits;

/// Runs before `main`, because afterwards the application may start the driver, or threads that read the environment.
extern "C" fn raise_queue_limits() {
    // If Iris is in a library that is opened at run time, threads may be running already.
    if !fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1) {
        return;
    }
    for QueueVariable { name, .. } in [CUDA].into_iter().chain(cfg!(feature = "hip").then_some(HIP)) {
        if env::var_os(name).is_none() {
            // SAFETY: the process has no other thread.
            unsafe { env::set_var(name, MAX_QUEUES.to_string()) };
        }
    }
}
