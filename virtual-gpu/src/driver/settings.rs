//! The variables that the driver reads. Each name starts with `VIRTUAL_GPU_`.
//!
//! | Name | Meaning |
//! |---|---|
//! | `GPUS` | the number of GPUs; 1 by default |
//! | `CAPABILITY` | the card's compute capability; 90 by default, for sm_90 |
//! | `MULTIPROCESSORS` | how many each card has; 16 by default |
//! | `SEED` | decides the order of threads and blocks; 0 by default |
//! | `COUNTS` | a file to which each launch adds a line of JSON |
//! | `VERSION` | the driver's version, which also limits the `.version` of PTX; CUDA's is 12080 by default, for 12.8 |
//! | `MEMORY` | the largest allocation on GPU 0, in MiB; each later GPU then has half as much |
//! | `PEER`, `ATOMICS`, `VMM` | 0 takes the capability away |
//! | `FAIL` | a function that always fails |
//! | `TRACE` | 1 prints the name of each call |
//! | `LEAKS` | 1 checks at exit that everything was freed |
//! | `REWRITE` | `pattern => replacement`: edits the PTX as it is loaded, to plant a mistake |
//! | `REWRITE_IN` | a text, such as a kernel's name: only PTX that has it is edited |

use std::ffi::c_int;
use std::num::NonZeroU32;
use std::str::FromStr;

use crate::Arch;

pub fn text(name: &str) -> Option<String> {
    std::env::var(format!("VIRTUAL_GPU_{name}")).ok().filter(|value| !value.is_empty())
}

fn number<T: FromStr>(name: &str) -> Option<T> {
    text(name).map(|value| {
        value.trim().parse().unwrap_or_else(|_| {
            eprintln!("VIRTUAL_GPU_{name}={value:?}: expected a whole number");
            std::process::abort()
        })
    })
}

pub fn setting(name: &str, default: c_int) -> c_int {
    number(name).unwrap_or(default)
}

pub fn cuda_version() -> c_int {
    setting("VERSION", 12_080)
}

pub fn seed() -> u64 {
    number("SEED").unwrap_or(0)
}

pub fn arch() -> Arch {
    let capability = setting("CAPABILITY", 90);
    let arch = Arch::of(capability as u32)
        .unwrap_or_else(|| super::stop(format_args!("has no limits for sm_{capability}")));
    number("MULTIPROCESSORS").map_or(arch, |count| arch.with_multiprocessors(count))
}

/// It does not depend on the architecture, so AMD's cards have it too.
pub fn multiprocessors() -> u32 {
    number("MULTIPROCESSORS").map_or(Arch::SM_90.multiprocessors, NonZeroU32::get)
}

pub fn max_allocation(gpu: c_int) -> usize {
    number::<usize>("MEMORY").map_or(80 << 30, |mebibytes| mebibytes << 20 >> gpu)
}
