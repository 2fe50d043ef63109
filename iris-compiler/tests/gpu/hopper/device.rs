//! Runs one kernel for sm_90 both on simt and on the virtual GPU.

use std::sync::atomic::Ordering::Relaxed;

use iris_compiler::abi::{Environment, Peer, Status};
use iris_compiler::ir::Kernel;
use iris_compiler::{Compiled, Sm, Target};
use virtual_gpu::{Arch, Error, Launch, Module};

use crate::machine::{Machine, Memory};

pub const SM_90: Target = Target::Nvidia(Sm::Sm90);

/// How far rank 1's heap is from rank 0's.
pub const PEER_OFFSET: u64 = 256;

#[derive(Clone, Copy)]
pub enum Arg {
    /// The address of this byte of the launch's memory.
    At(usize),
    Number(usize),
}

/// The memory after a launch, and whether a program faulted.
#[derive(PartialEq)]
pub struct Outcome {
    pub memory: Vec<u8>,
    pub has_faulted: bool,
}

pub struct Devices {
    pub compiled: Compiled,
    simt: Machine,
    /// It lasts from one launch to the next, and so do the tensor maps in it.
    gpu: virtual_gpu::Machine,
    module: Module,
}

fn words(args: &[Arg], memory: u64) -> Vec<u64> {
    let word = |arg: &Arg| match *arg {
        Arg::At(offset) => memory + offset as u64,
        Arg::Number(number) => number as u64,
    };
    args.iter().map(word).collect()
}

impl Devices {
    pub fn new(kernel: &Kernel) -> Self {
        let compiled = crate::common::compiler().compile(kernel, SM_90).unwrap();
        let mut simt = Machine::new(kernel, SM_90);
        simt.environment.peers[1] = Peer::at(PEER_OFFSET);
        let module = Module::parse(str::from_utf8(&compiled.code).unwrap()).unwrap();
        Self { simt, gpu: virtual_gpu::Machine::new(Arch::SM_90, compiled.fingerprint), module, compiled }
    }

    pub fn ptx(&self) -> &str {
        str::from_utf8(&self.compiled.code).unwrap()
    }

    /// Runs `ptx` from now on, on a new virtual GPU whose order of threads follows from `seed`.
    pub fn load(&mut self, ptx: &[u8], seed: u64) {
        self.gpu = virtual_gpu::Machine::new(Arch::SM_90, seed);
        self.module = Module::parse(str::from_utf8(ptx).unwrap()).unwrap();
    }

    pub fn run_on_simt(&self, programs: usize, args: &[Arg], memory: &[u8]) -> Outcome {
        let memory = Memory::new(memory.iter().copied());
        self.simt.run(programs, &words(args, memory.at(0)));
        self.simt.environment.fault_claim.store(0, Relaxed);
        Outcome { memory: memory.to_vec(), has_faulted: self.simt.status.fault.swap(0, Relaxed) != 0 }
    }

    pub fn run_on_gpu(&mut self, programs: usize, args: &[Arg], memory: &[u8]) -> Outcome {
        self.try_on_gpu(programs, args, memory).unwrap_or_else(|error| panic!("{error}"))
    }

    pub fn try_on_gpu(&mut self, programs: usize, args: &[Arg], memory: &[u8]) -> Result<Outcome, Error> {
        let Self { gpu, compiled, .. } = self;
        let (start, status) = (gpu.upload(memory), gpu.upload(&[0; size_of::<Status>()]));
        let mut environment = Environment::zeroed();
        (environment.world_size, environment.status, environment.peers[1]) =
            (2, status, Peer::at(PEER_OFFSET));
        // SAFETY: `Environment::zeroed` initialised the padding too, and only single fields have been written since.
        let bytes =
            unsafe { std::slice::from_raw_parts((&raw const *environment).cast(), size_of::<Environment>()) };
        let launch = Launch {
            grid: [programs as u32, 1, 1],
            block: [compiled.threads, 1, 1],
            shared_bytes: compiled.dynamic_shared_bytes() as u32,
            arguments: [vec![gpu.upload(bytes)], words(args, start)].concat(),
        };
        gpu.run(self.module.kernel(&compiled.entry)?, launch)?;
        let fault = gpu.download(status + std::mem::offset_of!(Status, fault) as u64, 4);
        Ok(Outcome { memory: gpu.download(start, memory.len()), has_faulted: fault != [0; 4] })
    }
}
