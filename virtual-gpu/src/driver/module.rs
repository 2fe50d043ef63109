//! Modules, and the functions in them.

use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::sync::Arc;

use regex_lite::Regex;

use super::queue::context::{self, Context};
use super::{settings, state};
use crate::arch::DEFAULT_SHARED_BYTES;
use crate::{Kernel, Module};

pub const INVALID_PTX: u32 = 218;

#[derive(Default)]
pub struct Modules {
    /// Each module's context, and its kernels if the module is PTX.
    loaded: HashMap<usize, (Context, Option<Module>)>,
    functions: HashMap<usize, Function>,
}

pub struct Function {
    context: Context,
    pub code: Code,
    /// The most dynamic shared memory that a launch may ask for.
    pub max_dynamic_shared_bytes: u32,
}

pub enum Code {
    Ptx(Arc<Kernel>),
    /// The name of an entry of an AMD code object.
    Amd(String),
}

impl Code {
    /// The local memory that each thread needs.
    pub fn local_bytes(&self) -> u32 {
        match self {
            Self::Ptx(kernel) => kernel.local_bytes,
            Self::Amd(_) => 0,
        }
    }
}

impl Modules {
    pub fn function(&mut self, handle: usize) -> &mut Function {
        let function =
            self.functions.get_mut(&handle).filter(|function| function.context == context::current());
        function.unwrap_or_else(|| super::refuse(format_args!("the current context has no such function")))
    }
}

fn load(module: Option<Module>) -> usize {
    let mut state = state();
    state.require_safe_to_load();
    let handle = state.new_handle();
    state.modules.loaded.insert(handle, (context::current(), module));
    handle
}

/// The latest PTX that the driver can compile, from the release history in the PTX ISA.
fn max_ptx_version() -> (u32, u32) {
    let version = settings::cuda_version() as u32;
    match (version / 1000, version % 1000 / 10) {
        (12, minor @ 6..) => (8, minor - 1),
        (major, minor) => (major.saturating_sub(4), minor),
    }
}

fn parse(ptx: &str) -> Result<Module, String> {
    let is_chosen = |_: &String| settings::text("REWRITE_IN").is_none_or(|text| ptx.contains(&text));
    let module = match settings::text("REWRITE").filter(is_chosen) {
        Some(rule) => {
            let (pattern, replacement) = rule.split_once(" =>").ok_or("VIRTUAL_GPU_REWRITE has no ` =>`")?;
            let pattern = Regex::new(pattern).map_err(|error| format!("VIRTUAL_GPU_REWRITE: {error}"))?;
            Module::parse(&pattern.replace_all(ptx, replacement.trim_start()))
        }
        None => Module::parse(ptx),
    };
    let module = module.map_err(|error| error.to_string())?;
    let (major, minor) = module.version;
    require!(module.version <= max_ptx_version(), "the driver is too old for PTX {major}.{minor}");
    let (target, capability) = (module.target, settings::arch().capability());
    require!(target.capability <= capability, "the PTX is too new");
    require!(target.runs_on(capability), "the PTX is only for {target}");
    Ok(module)
}

export! {
    cuModuleLoadDataEx(module: *mut usize, image: *const c_char, count: u32, options: &[u32; 3], values: &[usize; 3]) {
        require!(count == 3 && *options == [5, 6, 13], "only the error log and line tables are known");
        match parse(&CStr::from_ptr(image).to_string_lossy()) {
            Ok(parsed) => *module = load(Some(parsed)),
            Err(log) => {
                require!(values[1] > 0, "the log has no room");
                let log = [&log.as_bytes()[..log.len().min(values[1] - 1)], b"\0"].concat();
                log.as_ptr().copy_to(std::ptr::with_exposed_provenance_mut(values[0]), log.len());
                return Err(INVALID_PTX);
            }
        }
    }
    hipModuleLoadData(module: *mut usize, image: &[u8; 20]) {
        require!(image.starts_with(b"\x7fELF") && image[18] == 224, "it is not an AMD code object");
        *module = load(None);
    }
    cuModuleGetFunction | hipModuleGetFunction(function: *mut usize, module: usize, entry: *const c_char) {
        let (mut state, entry) = (state(), CStr::from_ptr(entry).to_string_lossy());
        state.require_safe_to_load();
        *function = state.new_handle();
        let (context, code, max_dynamic_shared_bytes) = match &state.modules.loaded[&module] {
            (context, None) => (*context, Code::Amd(entry.into()), 0),
            (context, Some(module)) => {
                let kernel = module.kernel(&entry).unwrap_or_else(|error| super::refuse(format_args!("{error}")));
                require!(kernel.shared_bytes <= DEFAULT_SHARED_BYTES, "it declares too much shared memory");
                (*context, Code::Ptx(kernel.clone()), DEFAULT_SHARED_BYTES - kernel.shared_bytes)
            }
        };
        state.modules.functions.insert(*function, Function { context, code, max_dynamic_shared_bytes });
    }
    cuFuncGetAttribute(value: *mut u32, attribute: u32, function: usize) {
        require!(attribute == 3, "only the size of local memory is known");
        *value = state().modules.function(function).code.local_bytes();
    }
    cuFuncSetAttribute(function: usize, attribute: u32, value: u32) {
        require!(attribute == 8, "only the most dynamic shared memory is known");
        require!(value <= settings::arch().max_block_shared_bytes(), "no block can have {value} bytes");
        state().modules.function(function).max_dynamic_shared_bytes = value;
    }
}
