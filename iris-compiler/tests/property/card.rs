//! Runs a case on an NVIDIA card. Only there does the machine code that ptxas makes of Iris's PTX run.

use std::ffi::{CString, c_void};
use std::sync::Arc;

use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::{CudaContext, DriverError, result};
use iris_compiler::abi::Status;
use iris_compiler::passes::Optimize;
use iris_compiler::{Compiled, Compiler, Sm, Target};

use crate::case::{Case, Outcome};
use crate::device::{environment, environment_bytes, fault_in_bytes};

/// The first card, with its context bound to this thread.
pub struct Card {
    context: Arc<CudaContext>,
}

impl Card {
    pub fn open() -> Self {
        Self { context: CudaContext::new(0).expect("there is an NVIDIA GPU") }
    }

    /// The card's own target, and the oldest one. A card runs the PTX of every earlier one.
    pub fn targets(&self) -> [Target; 2] {
        let (major, minor) = self.context.compute_capability().unwrap();
        let own = Sm::for_capability(major as u32, minor as u32).expect("the card is sm_80 or later");
        [own, Sm::Sm80].map(Target::Nvidia)
    }

    /// Panics on an error of the driver, because the context is of no more use then.
    pub fn run(&self, case: &Case, target: Target, optimize: Optimize) -> iris_compiler::Result<Outcome> {
        let compiled = Compiler { optimize, ..crate::common::compiler() }.compile(&case.kernel, target)?;
        // SAFETY: the interpreter has run the case, and found every access inside its memory.
        Ok(unsafe { launch(case, &compiled) }.unwrap_or_else(|error| panic!("{error}\n{case}")))
    }
}

/// # Safety
/// `compiled` must be the case's kernel, which accesses only the case's memory.
unsafe fn launch(case: &Case, compiled: &Compiled) -> Result<Outcome, DriverError> {
    let (ptx, entry) = (CString::new(&*compiled.code).unwrap(), CString::new(&*compiled.entry).unwrap());
    let (shared_bytes, [x, y, z]) = (compiled.dynamic_shared_bytes() as u32, case.grid);
    let (mut memory, mut status) = (case.memory.clone(), [0; size_of::<Status>()]);
    // SAFETY: each copy has the size of its allocation, and the copies to the host wait for the kernel.
    unsafe {
        let upload = |bytes: &[u8]| {
            let address = result::malloc_sync(bytes.len())?;
            result::memcpy_htod_sync(address, bytes).map(|()| address)
        };
        let (memory_at, status_at) = (upload(&memory)?, upload(&status)?);
        let environment_at = upload(&environment_bytes(&environment(status_at)))?;
        let mut words = [vec![environment_at], case.args_at(memory_at)].concat();
        let mut parameters: Vec<_> = words.iter_mut().map(|word| (&raw mut *word).cast::<c_void>()).collect();

        let module = result::module::load_data(ptx.as_ptr().cast())?;
        let function = result::module::get_function(module, entry)?;
        let limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        result::function::set_function_attribute(function, limit, shared_bytes as i32)?;
        let (block, stream) = ((compiled.threads, 1, 1), result::stream::null());
        result::launch_kernel(function, (x, y, z), block, shared_bytes, stream, &mut parameters)?;
        result::memcpy_dtoh_sync(&mut memory, memory_at)?;
        result::memcpy_dtoh_sync(&mut status, status_at)?;
        result::module::unload(module)?;
        [memory_at, status_at, environment_at]
            .into_iter()
            .try_for_each(|address| result::free_sync(address))?;
    }
    Ok(Outcome { memory, fault: fault_in_bytes(&status) })
}
