//! A stand-in for libcuda and libamdhip64.
//!
//! It ends the process when a call breaks a rule of the vendors' documentation, or a kernel faults. The host cannot
//! dereference device addresses, and queued work runs late. PTX is executed. AMD's code is not, but `mock_kernel`
//! imitates a few test kernels. `settings` lists the environment variables that the driver reads.

#![allow(non_snake_case)]

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::{LazyLock, Mutex, MutexGuard};

use settings::setting;

const OUT_OF_MEMORY: u32 = 2;
const NO_DEVICE: u32 = 100;
const NOT_READY: u32 = 600;
const UNKNOWN: u32 = 999;

/// A call's success, or its error code.
type DriverResult = Result<(), u32>;

/// Ends the process if the caller has broken a rule.
macro_rules! require {
    ($condition:expr, $($rule:tt)*) => {
        if !$condition {
            crate::driver::refuse(format_args!($($rule)*));
        }
    };
}

/// Defines one function under each vendor's name.
macro_rules! export {
    ($($($name:ident)|+ ($($parameters:tt)*) $body:block)*) => {$(
        export!(@each [$($name)+] ($($parameters)*) $body);
    )*};
    (@each [$($name:ident)+] $parameters:tt $body:block) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name $parameters -> u32 {
            #[allow(unused_unsafe, clippy::unused_unit)]
            let body = || -> crate::driver::DriverResult {
                // SAFETY: the caller passes what the vendor's header asks for.
                unsafe { $body };
                Ok(())
            };
            crate::driver::enter(stringify!($name)).and_then(|()| body()).err().unwrap_or(0)
        }
    )+};
}

mod device;
mod launch;
mod memory;
mod mock_kernel;
mod module;
mod queue;
mod settings;
mod tensor_map;
mod trace;
mod worker;

#[derive(Default)]
struct DriverState {
    handles: usize,
    memory: memory::Memory,
    modules: module::Modules,
    queues: queue::Queues,
}

impl DriverState {
    fn new_handle(&mut self) -> usize {
        self.handles += 0x10;
        self.handles
    }
}

fn state() -> MutexGuard<'static, DriverState> {
    static STATE: LazyLock<Mutex<DriverState>> = LazyLock::new(|| {
        unsafe extern "C" {
            safe fn atexit(function: extern "C" fn()) -> c_int;
        }
        if setting("LEAKS", 0) == 1 {
            atexit(check_leaks);
        }
        Mutex::default()
    });
    STATE.lock().unwrap()
}

extern "C" fn check_leaks() {
    CALL.set("exit");
    let state = state();
    state.memory.check_leaks();
    state.queues.check_leaks();
}

thread_local! {
    static CALL: Cell<&'static str> = const { Cell::new("") };
    static CURRENT_GPU: Cell<Option<c_int>> = const { Cell::new(None) };
}

fn enter(call: &'static str) -> DriverResult {
    CALL.set(call);
    if setting("TRACE", 0) == 1 {
        println!("call {call}");
    }
    if settings::text("FAIL").is_some_and(|failing| failing == call) { Err(UNKNOWN) } else { Ok(()) }
}

fn is_hip() -> bool {
    CALL.get().starts_with("hip")
}

/// The GPU of the thread's context. Having no context is an error even for HIP, whose default of GPU 0 would be right
/// only by luck.
fn current_gpu() -> c_int {
    CURRENT_GPU.get().unwrap_or_else(|| refuse(format_args!("no context is current")))
}

fn refuse(rule: std::fmt::Arguments<'_>) -> ! {
    stop(format_args!("refuses {}: {rule}", CALL.get()))
}

/// Ends the process. An error code would not do, because the caller could ignore it.
fn stop(cause: std::fmt::Arguments<'_>) -> ! {
    eprintln!("the virtual GPU (seed {}) {cause}", settings::seed());
    std::process::abort()
}
