//! A virtual NVIDIA GPU for tests: an interpreter of PTX, behind the driver's interface.
//!
//! It knows only the PTX text and NVIDIA's PTX ISA, and shares no code with Iris. Wherever the ISA allows several
//! behaviours, it picks the one most likely to break a wrong kernel. docs/virtual-gpu.md lists those choices.
//!
//! Built as a shared library, it stands in for libcuda. As a Rust library it runs PTX directly:
//!
//! ```
//! use virtual_gpu::{Arch, Launch, Machine, Module};
//!
//! let module = Module::parse(
//!     ".version 8.0
//!      .target sm_80
//!      .address_size 64
//!      .entry count(.param .u64 counter) {
//!          .reg .b64 %address;
//!          ld.param.u64 %address, [counter];
//!          red.global.add.u32 [%address], 1;
//!      }",
//! )?;
//! let mut machine = Machine::new(Arch::SM_80, 7);
//! let counter = machine.upload(&0_u32.to_le_bytes());
//! let launch = Launch { grid: [3, 1, 1], block: [64, 1, 1], shared_bytes: 0, arguments: vec![counter] };
//! machine.run(module.kernel("count")?, launch)?;
//! assert_eq!(machine.download(counter, 4), 192_u32.to_le_bytes());
//! # Ok::<(), virtual_gpu::Error>(())
//! ```

mod arch;
mod driver;
mod machine;
mod memory;
mod ptx;
mod tensor_map;

pub use arch::Arch;
pub use machine::{Counts, Depth, Launch, Machine, Summary};
pub use ptx::{Kernel, Module};
pub use tensor_map::{Dimension, Swizzle, TensorMap};

/// Why PTX was not run to its end.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The text is not PTX, or has something that the interpreter does not know.
    #[error("line {line} of the PTX: {problem}")]
    Ptx {
        /// The line, counted from 1.
        line: u32,
        /// What is wrong there.
        problem: String,
    },
    /// A card would refuse the launch.
    #[error("{0}")]
    Launch(String),
    /// The driver would refuse to make the tensor map.
    #[error("the tensor map is not valid: {0}")]
    TensorMap(String),
    /// The kernel did something that PTX leaves undefined, or can never finish.
    #[error("{0}")]
    Fault(String),
}
