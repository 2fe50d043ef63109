//! Verifies, optimises and emits a module, and turns LLVM's ways of failing into errors.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_void};
use std::sync::mpsc;
use std::{ptr, thread};

use inkwell::OptimizationLevel;
use inkwell::attributes::AttributeLoc;
use inkwell::context::Context;
use inkwell::llvm_sys::prelude::LLVMDiagnosticInfoRef;
use inkwell::llvm_sys::{LLVMDiagnosticSeverity, core, error_handling};
use inkwell::module::Module;
use inkwell::passes::PassBuilderOptions;
use inkwell::support::LLVMString;
use inkwell::targets::{
    self, CodeModel, FileType, InitializationConfig, RelocMode, TargetMachine, TargetTriple,
};

use crate::{Error, Result, Target};

/// The lowerings choose vector widths and unrolling themselves, so all that is left is to clean up after them.
fn pipeline(target: Target) -> String {
    // For AMD, LLVM restructures a loop that is tested at its top, and then copies its accumulator in every round.
    let loops = if matches!(target, Target::Amd(_)) { "licm,loop-rotate" } else { "licm" };
    let tidy = "simplifycfg,instcombine<no-verify-fixpoint>";
    format!(
        "always-inline,function(sroa,early-cse,{tidy},loop-mssa({loops}),early-cse<memssa>,{tidy},adce),globaldce"
    )
}

/// Lowering and LLVM both recurse, and the caller's stack may be small.
const STACK_BYTES: usize = 64 << 20;

type Fail = Box<dyn FnOnce(Error)>;

thread_local! {
    /// Ends the job of [`run_isolated`] that this thread is running.
    static FAIL: RefCell<Option<Fail>> = const { RefCell::new(None) };
    /// The errors that LLVM has reported in that job, and carried on from.
    static DIAGNOSTICS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// An empty module with the target's triple and data layout.
pub(crate) fn create_module<'ctx>(
    context: &'ctx Context,
    name: &str,
    target: Target,
) -> Result<Module<'ctx>> {
    let machine = Backend::new(target)?.machine;
    let module = context.create_module(name);
    module.set_triple(&machine.get_triple());
    module.set_data_layout(&machine.get_target_data().get_data_layout());
    Ok(module)
}

/// LLVM's code generator for one target. Use it inside [`run_isolated`].
pub(crate) struct Backend {
    target: Target,
    machine: TargetMachine,
}

impl Backend {
    pub fn new(target: Target) -> Result<Self> {
        Self::with_processor(target, target.processor(), &target.features())
    }

    fn with_processor(target: Target, processor: &str, features: &str) -> Result<Self> {
        let triple = TargetTriple::create(target.triple());
        let level = OptimizationLevel::Default;
        let machine = targets::Target::from_triple(&triple)
            .map_err(internal)?
            .create_target_machine(&triple, processor, features, level, RelocMode::PIC, CodeModel::Default)
            .ok_or_else(|| Error::Internal(format!("LLVM has no code generator for {target}")))?;
        Ok(Self { target, machine })
    }

    pub fn optimize(&self, module: &Module) -> Result<()> {
        module.verify().map_err(internal)?;
        if self.target == Target::HOST {
            let processor = TargetMachine::get_host_cpu_name().to_string();
            let tuning = module.get_context().create_string_attribute("tune-cpu", &processor);
            for function in module.get_functions() {
                function.add_attribute(AttributeLoc::Function, tuning);
            }
        }
        module
            .run_passes(&pipeline(self.target), &self.machine, PassBuilderOptions::create())
            .map_err(internal)
    }

    /// Takes the module because generating code rewrites it.
    pub fn emit(&self, module: Module, kind: FileType) -> Result<Vec<u8>> {
        let specific = self.for_kernel(&module)?;
        let buffer = specific
            .as_ref()
            .unwrap_or(self)
            .machine
            .write_to_memory_buffer(&module, kind)
            .map_err(internal)?;
        Ok(buffer.as_slice().to_vec())
    }

    /// The code generator for a kernel that names a processor of its own, as those for `sm_90a` do. LLVM writes the header
    /// of PTX from the generator's processor and features, and not from the kernel's.
    fn for_kernel(&self, module: &Module) -> Result<Option<Self>> {
        let [processor, features] = ["target-cpu", "target-features"].map(|name| {
            let attribute = module
                .get_functions()
                .find_map(|it| it.get_string_attribute(AttributeLoc::Function, name))?;
            Some(attribute.get_string_value().to_string_lossy().into_owned())
        });
        let features = features.unwrap_or_else(|| self.target.features());
        processor.map(|processor| Self::with_processor(self.target, &processor, &features)).transpose()
    }

    pub fn assembly(&self, module: Module) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.emit(module, FileType::Assembly)?).into_owned())
    }
}

fn internal(message: LLVMString) -> Error {
    Error::Internal(message.to_string_lossy().trim().into())
}

/// Runs `job` with a fresh context, on a thread of its own. LLVM must be open.
pub(crate) fn run_isolated<T: Send + 'static>(
    job: impl FnOnce(&Context) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    let work = move || {
        let failure = sender.clone();
        FAIL.set(Some(Box::new(move |error| drop(failure.send(Err(error))))));
        let context = Context::create();
        // SAFETY: the context is live, and the handler ignores its user data.
        unsafe { core::LLVMContextSetDiagnosticHandler(context.raw(), Some(on_diagnostic), ptr::null_mut()) };
        let result = job(&context);
        // The caller may exit as soon as it hears, which destroys LLVM's globals.
        drop(context);
        let diagnostics = DIAGNOSTICS.take();
        let _ = sender.send(if diagnostics.is_empty() {
            result
        } else {
            Err(Error::Internal(diagnostics.join("; ")))
        });
    };
    let thread = thread::Builder::new().name("iris-compile".into()).stack_size(STACK_BYTES);
    thread.spawn(work).map_err(|error| Error::Internal(format!("cannot start a thread: {error}")))?;
    receiver.recv().unwrap_or_else(|_| Err(Error::Internal("the compiler panicked".into())))
}

/// Makes [`run_isolated`] return an internal error, and parks this thread, which is running its job, for good.
///
/// The thread cannot just end. LLVM cannot be unwound through, and it ends the process if its handler for fatal errors
/// returns.
pub(crate) fn abandon(reason: String) -> ! {
    let fail = FAIL.take().unwrap_or_else(|| panic!("{reason}"));
    fail(Error::Internal(reason));
    loop {
        thread::park();
    }
}

/// Registers the back ends and the handler for fatal errors. The library has just been bound.
pub(super) fn initialize() {
    let config = InitializationConfig { disassembler: false, ..InitializationConfig::default() };
    targets::Target::initialize_x86(&config);
    targets::Target::initialize_nvptx(&config);
    targets::Target::initialize_amd_gpu(&config);
    // SAFETY: the handler is a plain function, and this runs once.
    unsafe { error_handling::LLVMInstallFatalErrorHandler(Some(on_fatal_error)) };
}

extern "C" fn on_diagnostic(diagnostic: LLVMDiagnosticInfoRef, _: *mut c_void) {
    // SAFETY: LLVM passes a live diagnostic, and its description is a C string that is ours to free.
    unsafe {
        if core::LLVMGetDiagInfoSeverity(diagnostic) == LLVMDiagnosticSeverity::LLVMDSError {
            let description = core::LLVMGetDiagInfoDescription(diagnostic);
            let message = CStr::from_ptr(description).to_string_lossy().trim().into();
            DIAGNOSTICS.with_borrow_mut(|diagnostics| diagnostics.push(message));
            core::LLVMDisposeMessage(description);
        }
    }
}

extern "C" fn on_fatal_error(reason: *const c_char) {
    // SAFETY: LLVM passes a C string.
    let reason = unsafe { CStr::from_ptr(reason) }.to_string_lossy();
    if FAIL.with_borrow(Option::is_some) {
        abandon(reason.trim().into());
    }
    // This thread belongs to another user of the same library. Returning lets LLVM end the process as it usually does.
    eprintln!("LLVM ERROR: {reason}");
}
