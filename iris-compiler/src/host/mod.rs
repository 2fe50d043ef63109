//! Runs compiled host code.

mod backoff;
mod library;
pub(crate) mod simt;

use std::ffi::c_void;
use std::ops::Range;
use std::path::Path;

use parking_lot::Mutex;

use crate::abi::Environment;
use crate::{Compiled, Error, Result};
pub use backoff::{Backoff, Stall};
use library::Library;

/// A kernel that is loaded into this process.
#[derive(Debug)]
pub struct Module {
    entry: EntryPoint,
    scratch_bytes: usize,
    _library: Library,
}

#[derive(Clone, Copy, Debug)]
enum EntryPoint {
    Cpu(CpuEntry),
    Simt(simt::SimtEntry, simt::Block),
}

/// Takes the environment, the arguments, the grid, the first program and the one past the last, and scratch.
type CpuEntry =
    unsafe extern "C" fn(*const Environment, *const u64, *const [u32; 3], u64, u64, *mut CacheLine);

/// The host functions that compiled CPU code calls. Each library has a copy of this table, which loading fills in.
#[repr(C)]
pub(crate) struct Services {
    pub pause: unsafe extern "C" fn(&mut Backoff, &Environment) -> bool,
    pub clock: extern "C" fn() -> u64,
    pub check_stall: unsafe extern "C" fn(&mut Stall, u64, &Environment) -> bool,
}

impl Services {
    pub const SYMBOL: &str = "iris_services";
}

impl Module {
    /// Loads what [`Compiler::compile`](crate::Compiler::compile) gave for a CPU or simt target.
    ///
    /// # Safety
    /// `compiled` is as the compiler made it. Its code becomes part of this process.
    pub unsafe fn load(compiled: &Compiled) -> Result<Self> {
        // SAFETY: the caller's promise is the same.
        unsafe { Self::open(compiled, None) }
    }

    /// Like [`Module::load`], but from a file that it leaves in `folder`. gdb can read symbols and lines from memory,
    /// but perf and valgrind need a file.
    ///
    /// # Safety
    /// As for [`Module::load`].
    pub unsafe fn load_through(compiled: &Compiled, folder: &Path) -> Result<Self> {
        // SAFETY: the caller's promise is the same.
        unsafe { Self::open(compiled, Some(folder)) }
    }

    unsafe fn open(compiled: &Compiled, folder: Option<&Path>) -> Result<Self> {
        let &Compiled { target, threads, scratch_bytes, shared_bytes, .. } = compiled;
        if !target.cpu_level().is_some_and(|level| level.runs_here()) {
            return Err(Error::Load(format!("this CPU cannot run code for {target}")));
        }
        // SAFETY: the compiler made the code.
        let library = unsafe { Library::load(&compiled.code, folder) }?;
        let address = library.symbol(&compiled.entry)?;
        // SAFETY: each lowering defines these symbols with these types. Modules that were loaded from one file share
        // one table of services, so the lock keeps their identical writes apart.
        let entry = unsafe {
            if let Some(warp) = target.warp() {
                let block = simt::Block { threads, warp: warp.width(), scratch_bytes, shared_bytes };
                EntryPoint::Simt(std::mem::transmute::<*mut c_void, simt::SimtEntry>(address), block)
            } else {
                static WRITING: Mutex<()> = Mutex::new(());
                let _guard = WRITING.lock();
                let services = Services {
                    pause: Backoff::pause,
                    clock: iris_base::estimated_ns,
                    check_stall: Stall::check,
                };
                library.symbol(Services::SYMBOL)?.cast::<Services>().write(services);
                EntryPoint::Cpu(std::mem::transmute::<*mut c_void, CpuEntry>(address))
            }
        };
        Ok(Self { entry, scratch_bytes, _library: library })
    }

    /// Runs `programs` of `grid` on this thread, one after the other. They are numbered with axis 0 fastest.
    /// Faults go to the environment's status. After a fault, the remaining programs may not run.
    ///
    /// # Safety
    ///
    /// `args` has a valid value for each parameter, `programs` lies in the grid, every access that the kernel
    /// makes is to live memory, and so are the addresses in `environment`.
    #[inline]
    pub unsafe fn run(
        &self,
        environment: &Environment,
        args: &[u64],
        grid: [u32; 3],
        programs: Range<u64>,
        scratch: &mut Scratch,
    ) {
        match self.entry {
            EntryPoint::Cpu(entry) => {
                let scratch = scratch.at_least(self.scratch_bytes);
                // SAFETY: the caller's promise, and scratch is as large as the kernel asked.
                unsafe { entry(environment, args.as_ptr(), &grid, programs.start, programs.end, scratch) }
            }
            // SAFETY: the caller's promise, and the block is the one that the kernel was lowered for.
            EntryPoint::Simt(entry, block) => unsafe {
                simt::run(simt::Primitives::HOST, entry, block, environment, args, grid, programs)
            },
        }
    }
}

/// Where one worker's programs keep their tiles. It grows to suit the largest kernel that has used it.
#[derive(Default)]
pub struct Scratch(Vec<CacheLine>);

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

impl Scratch {
    /// Creates it without allocating.
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    #[inline]
    fn at_least(&mut self, bytes: usize) -> *mut CacheLine {
        if size_of_val(self.0.as_slice()) < bytes {
            self.grow(bytes);
        }
        self.0.as_mut_ptr()
    }

    #[cold]
    fn grow(&mut self, bytes: usize) {
        self.0 = vec![CacheLine([0; _]); bytes.div_ceil(size_of::<CacheLine>())];
    }
}

impl std::fmt::Debug for Scratch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Scratch({} bytes)", size_of_val(self.0.as_slice()))
    }
}
