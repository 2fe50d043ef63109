//! Compiles a case and runs it, on this CPU or on the virtual GPU.

use std::error::Error;
use std::sync::atomic::Ordering::Relaxed;

use iris_compiler::abi::{Environment, Peer, Status};
use iris_compiler::host::{Module, Scratch};
use iris_compiler::passes::Optimize;
use iris_compiler::{Compiler, Sm, Target};
use virtual_gpu::{Arch, Launch, Machine};

use crate::case::{Case, Fault, Outcome, RANK, WORLD_SIZE, heap_offset};

const PAGE: usize = 4096;

pub fn run(case: &Case, target: Target, optimize: Optimize) -> iris_compiler::Result<Outcome> {
    let compiled = Compiler { optimize, ..crate::common::compiler() }.compile(&case.kernel, target)?;
    // SAFETY: the compiler made it.
    let module = unsafe { Module::load(&compiled) }?;

    let mut buffer = vec![0; case.memory.len() + PAGE];
    let padding = buffer.as_ptr().align_offset(PAGE);
    let memory = &mut buffer[padding..][..case.memory.len()];
    memory.copy_from_slice(&case.memory);
    let args = case.args_at(memory.as_mut_ptr().expose_provenance() as u64);

    let status = Status::default();
    let environment = environment(std::ptr::from_ref(&status).expose_provenance() as u64);
    let programs = 0..case.grid.iter().product::<u32>().into();
    // SAFETY: the interpreter has run the case, and found every access inside its memory.
    unsafe { module.run(&environment, &args, case.grid, programs, &mut Scratch::new()) };
    Ok(Outcome { memory: memory.to_vec(), fault: fault_in(&status) })
}

/// Runs the PTX for `sm`.
pub fn run_on_virtual_gpu(case: &Case, sm: Sm, optimize: Optimize) -> Result<Outcome, Box<dyn Error>> {
    let compiled =
        Compiler { optimize, ..crate::common::compiler() }.compile(&case.kernel, Target::Nvidia(sm))?;
    let module = virtual_gpu::Module::parse(str::from_utf8(&compiled.code)?)?;
    // Each kernel gets an order of threads of its own, which is the same in every run.
    let seed = compiled.fingerprint;
    let mut machine = Machine::new(if sm < Sm::Sm90 { Arch::SM_80 } else { Arch::SM_90 }, seed);
    let (memory, status) = (machine.upload(&case.memory), machine.upload(&[0; size_of::<Status>()]));
    let environment = machine.upload(&environment_bytes(&environment(status)));

    let launch = Launch {
        grid: case.grid,
        block: [compiled.threads, 1, 1],
        shared_bytes: compiled.dynamic_shared_bytes().try_into()?,
        arguments: [vec![environment], case.args_at(memory)].concat(),
    };
    machine.run(module.kernel(&compiled.entry)?, launch)?;
    let fault = fault_in_bytes(&machine.download(status, size_of::<Status>()));
    Ok(Outcome { memory: machine.download(memory, case.memory.len()), fault })
}

/// `status` is the device's address of a [`Status`].
pub fn environment(status: u64) -> Box<Environment> {
    let mut environment = Environment::zeroed();
    (environment.rank, environment.world_size) = (RANK, WORLD_SIZE);
    (environment.timeout_ns, environment.clock_khz) = (1000, 1_000_000);
    environment.status = status;
    for (rank, peer) in (0..WORLD_SIZE).zip(&mut environment.peers) {
        *peer = Peer::at(heap_offset(rank));
    }
    environment
}

pub fn environment_bytes(environment: &Environment) -> Vec<u8> {
    // SAFETY: `Environment::zeroed` initialised the padding too, and only single fields have been written since.
    unsafe { std::slice::from_raw_parts(std::ptr::from_ref(environment).cast(), size_of::<Environment>()) }
        .to_vec()
}

/// The fault that a copy of a [`Status`] records.
pub fn fault_in_bytes(status: &[u8]) -> Option<Fault> {
    assert_eq!(status.len(), size_of::<Status>());
    // SAFETY: the bytes are as many as a status has, and it holds only integers.
    fault_in(&unsafe { status.as_ptr().cast::<Status>().read_unaligned() })
}

fn fault_in(status: &Status) -> Option<Fault> {
    let details = status.details.each_ref().map(|detail| detail.load(Relaxed));
    status.fault.load(Relaxed).checked_sub(1).map(|site| (site, details))
}
