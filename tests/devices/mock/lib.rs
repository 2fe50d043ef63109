//! A stand-in for libcuda and libamdhip64, which the tests build with rustc.
//!
//! It ends the process at a call that breaks a rule of the vendors' documentation, and at exit if something was not
//! freed. Device addresses are not the host's, and queued work runs as late as it may. It executes no GPU code:
//! kernels named `mock_*` are acted out in `queue.rs`.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `MOCK_GPUS` | how many; 1 by default |
//! | `MOCK_VERSION`, `MOCK_CAPABILITY` | of the driver and the card |
//! | `MOCK_PEER`, `MOCK_ATOMICS`, `MOCK_VMM`, `MOCK_PTX` | 0 takes the capability away |
//! | `MOCK_FAIL` | a function that always fails |
//! | `MOCK_TRACE` | 1 prints the name of each call |

#![allow(non_snake_case)]

#[expect(dead_code)]
#[path = "../../../iris-compiler/src/abi.rs"]
mod abi;

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::{LazyLock, Mutex, MutexGuard};

const NO_DEVICE: u32 = 100;
const NOT_READY: u32 = 600;
const UNKNOWN: u32 = 999;

type Outcome = Result<(), u32>;

macro_rules! require {
    ($condition:expr, $($rule:tt)*) => {
        if !$condition {
            crate::broken(format_args!($($rule)*));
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
            #[allow(unused_unsafe)]
            let body = || -> crate::Outcome { unsafe { $body }; Ok(()) };
            crate::enter(stringify!($name)).and_then(|()| body()).err().unwrap_or(0)
        }
    )+};
}

mod device;
mod memory;
mod queue;

#[derive(Default)]
struct State {
    handles: usize,
    memory: memory::Memory,
    queues: queue::Queues,
}

// SAFETY: its pointers are to mappings, which belong to no thread.
unsafe impl Send for State {}

impl State {
    fn new_handle(&mut self) -> usize {
        self.handles += 0x10;
        self.handles
    }
}

fn state() -> MutexGuard<'static, State> {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(|| {
        unsafe extern "C" {
            safe fn atexit(function: extern "C" fn()) -> c_int;
        }
        atexit(check_leaks);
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
    static BOUND: Cell<Option<c_int>> = const { Cell::new(None) };
}

fn enter(call: &'static str) -> Outcome {
    CALL.set(call);
    if setting("MOCK_TRACE", 0) == 1 {
        println!("call {call}");
    }
    if std::env::var("MOCK_FAIL").is_ok_and(|failing| failing == call) { Err(UNKNOWN) } else { Ok(()) }
}

fn is_hip() -> bool {
    CALL.get().starts_with("hip")
}

/// The GPU of the thread's context. HIP would take GPU 0, which is right only by luck.
fn bound() -> c_int {
    BOUND.get().unwrap_or_else(|| broken(format_args!("no context is current")))
}

fn setting(name: &str, default: c_int) -> c_int {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn broken(rule: std::fmt::Arguments<'_>) -> ! {
    eprintln!("the mock driver refuses {}: {rule}", CALL.get());
    std::process::abort()
}
