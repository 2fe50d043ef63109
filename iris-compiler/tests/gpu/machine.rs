//! Runs kernels on simt.

use std::sync::atomic::Ordering::Acquire;

use iris_compiler::abi::{Environment, Status};
use iris_compiler::host::{Module, Scratch};
use iris_compiler::ir::{Cause, Kernel};
use iris_compiler::{Sm, Target, Warp};

use crate::assembly::amd;

/// A kernel that is loaded for one warp width or one GPU, and the rank that runs it.
pub struct Machine {
    pub target: Target,
    pub environment: Box<Environment>,
    pub status: Box<Status>,
    causes: Vec<Cause>,
    module: Module,
}

/// One machine for each warp width.
pub fn machines(kernel: &Kernel) -> impl Iterator<Item = Machine> {
    Warp::ALL.iter().map(|&warp| Machine::new(kernel, Target::Simt(warp)))
}

/// One machine for each AMD target, and for NVIDIA's least and greatest shared memory. Each lowers `dot` as that GPU
/// does.
pub fn machines_for_each_gpu(kernel: &Kernel) -> impl Iterator<Item = Machine> {
    let gpus = [Sm::Sm86, Sm::Sm90].map(Target::Nvidia).into_iter().chain(amd());
    gpus.map(|gpu| Machine::new(kernel, gpu))
}

impl Machine {
    pub fn new(kernel: &Kernel, target: Target) -> Self {
        let compiled =
            crate::common::compiler().compile(kernel, Target::SimtAs(target.gpu().unwrap())).unwrap();
        let status = Box::<Status>::default();
        let mut environment = Environment::zeroed();
        environment.world_size = 2;
        environment.timeout_ns = 120_000_000_000;
        environment.status = &raw const *status as u64;
        let causes = kernel.faults.iter().map(|site| site.cause.clone()).collect();
        // SAFETY: the compiler made it.
        let module = unsafe { Module::load(&compiled) }.unwrap();
        Self { target, environment, status, causes, module }
    }

    pub fn run(&self, programs: usize, args: &[u64]) {
        self.run_grid([programs as u32, 1, 1], args);
    }

    pub fn run_grid(&self, grid: [u32; 3], args: &[u64]) {
        let programs = 0..grid.iter().map(|&size| u64::from(size)).product();
        // SAFETY: each test passes memory that covers what its kernel touches.
        unsafe { self.module.run(&self.environment, args, grid, programs, &mut Scratch::default()) }
    }

    pub fn fault(&self) -> Option<(Cause, [u64; 2])> {
        let index = self.status.fault.load(Acquire).checked_sub(1)?;
        Some((
            self.causes[index as usize].clone(),
            self.status.details.each_ref().map(|word| word.load(Acquire)),
        ))
    }
}

/// Memory for a kernel, aligned to 16 bytes.
pub struct Memory<T> {
    start: *mut T,
    len: usize,
    _storage: Vec<u128>,
}

impl<T: Copy> Memory<T> {
    pub fn new(values: impl IntoIterator<Item = T>) -> Self {
        let values: Vec<_> = values.into_iter().collect();
        let mut storage = vec![0; size_of_val(&values[..]).div_ceil(16)];
        let start = storage.as_mut_ptr().cast::<T>();
        // SAFETY: the storage is large enough, and aligned for any element.
        unsafe { start.copy_from(values.as_ptr(), values.len()) };
        Self { start, len: values.len(), _storage: storage }
    }

    /// The address of an element.
    pub fn at(&self, index: usize) -> u64 {
        self.start.wrapping_add(index) as u64
    }

    pub fn to_vec(&self) -> Vec<T> {
        // SAFETY: it holds that many elements, and no kernel is running.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }.to_vec()
    }
}

/// Bits that look random, and are the same in every run.
pub fn noise(index: usize) -> u64 {
    let bits = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (bits ^ bits >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 11
}
