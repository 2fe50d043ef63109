//! Contexts: each GPU's primary one, and those that a program makes beside it.
//!
//! A context has its own streams, modules, hardware queues and local memory. All contexts of a GPU can access its VMM
//! memory, but only the primary context can access memory from `cuMemAlloc`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::c_int;

use crate::driver::{current_gpu, is_hip, state};

const INVALID_VALUE: u32 = 1;

/// The value of `CU_LIMIT_STACK_SIZE`.
const STACK_SIZE: u32 = 0;
/// The local memory that a new context has for each thread.
const DEFAULT_STACK_BYTES: u32 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Context {
    pub gpu: c_int,
    /// Zero for the primary context.
    pub handle: usize,
}

thread_local! {
    /// The contexts that the thread has pushed over its primary one.
    static PUSHED: RefCell<Vec<Context>> = const { RefCell::new(Vec::new()) };
}

pub fn current() -> Context {
    PUSHED
        .with_borrow(|pushed| pushed.last().copied())
        .unwrap_or_else(|| Context { gpu: current_gpu(), handle: 0 })
}

#[derive(Default)]
pub struct Contexts {
    /// The contexts that are not primary.
    created: HashMap<usize, Context>,
    stack_bytes: HashMap<Context, u32>,
    stream_counts: HashMap<Context, usize>,
}

impl Contexts {
    /// The local memory that the current context has ready for each thread.
    pub fn stack_bytes(&mut self) -> &mut u32 {
        self.stack_bytes.entry(current()).or_insert(DEFAULT_STACK_BYTES)
    }

    /// The hardware queue of the current context's next stream. Queues are assigned round-robin.
    pub fn next_hardware_queue(&mut self) -> usize {
        let (variable, default, max) = match is_hip() {
            true => ("GPU_MAX_HW_QUEUES", 4, usize::MAX),
            false => ("CUDA_DEVICE_MAX_CONNECTIONS", 8, 32),
        };
        let queues = std::env::var(variable).ok().and_then(|value| value.parse().ok()).unwrap_or(default);
        let count = self.stream_counts.entry(current()).or_default();
        *count += 1;
        (*count - 1) % queues.clamp(1, max)
    }

    pub fn check_leaks(&self) {
        require!(self.created.is_empty(), "contexts were not destroyed");
    }
}

export! {
    cuCtxCreate_v2(handle: *mut usize, flags: u32, gpu: c_int) {
        require!(flags == 0, "the flags must be 0");
        let mut state = state();
        let context = Context { gpu, handle: state.new_handle() };
        state.queues.contexts.created.insert(context.handle, context);
        PUSHED.with_borrow_mut(|pushed| pushed.push(context));
        *handle = context.handle;
    }
    cuCtxDestroy_v2(handle: usize) {
        let queues = &mut state().queues;
        require!(queues.contexts.created.remove(&handle).is_some(), "the context is not alive");
        for (_, stream) in queues.streams.extract_if(.., |_, stream| stream.context.handle == handle) {
            require!(stream.queued.is_empty(), "the context has work left");
        }
    }
    cuCtxPushCurrent_v2(handle: usize) {
        let context = state().queues.contexts.created.get(&handle).copied();
        require!(context.is_some(), "only a live context from cuCtxCreate is known");
        PUSHED.with_borrow_mut(|pushed| pushed.extend(context));
    }
    cuCtxPopCurrent_v2(handle: *mut usize) {
        let popped = PUSHED.with_borrow_mut(Vec::pop);
        *handle = popped.unwrap_or_else(|| crate::driver::refuse(format_args!("no context was pushed"))).handle;
    }
    cuCtxGetLimit(value: *mut usize, limit: u32) {
        require!(limit == STACK_SIZE, "only the stack's size is known");
        *value = *state().queues.contexts.stack_bytes() as usize;
    }
    cuCtxSetLimit(limit: u32, value: usize) {
        require!(limit == STACK_SIZE, "only the stack's size is known");
        let mut state = state();
        state.require_no_waiting_kernel();
        *state.queues.contexts.stack_bytes() = value as u32;
    }
    cuPointerGetAttribute(value: *mut u64, attribute: u32, address: u64) {
        require!(attribute == 3, "only the device's pointer is known");
        let (memory, Context { gpu, handle }) = (&state().memory, current());
        if memory.address_space().locate(gpu as usize, address, 1).is_err()
            || handle != 0 && memory.belongs_to_a_context(address)
        {
            return Err(INVALID_VALUE);
        }
        *value = address;
    }
}
