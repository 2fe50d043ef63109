//! Compiles a case for a target that this machine runs, and runs it.

use std::sync::atomic::Ordering::Relaxed;

use iris_compiler::abi::{Environment, Peer, Status};
use iris_compiler::host::{Module, Scratch};
use iris_compiler::ir::Scalar;
use iris_compiler::passes::Optimize;
use iris_compiler::{Compiler, Target};

use crate::case::{Case, Outcome, RANK, WORLD_SIZE, heap_offset};

const PAGE: usize = 4096;

pub fn run(case: &Case, target: Target, optimize: Optimize) -> iris_compiler::Result<Outcome> {
    let compiled = Compiler { optimize, ..crate::common::compiler() }.compile(&case.kernel, target)?;
    // SAFETY: the compiler made it.
    let module = unsafe { Module::load(&compiled) }?;

    let mut buffer = vec![0; case.memory.len() + PAGE];
    let padding = buffer.as_ptr().align_offset(PAGE);
    let memory = &mut buffer[padding..][..case.memory.len()];
    memory.copy_from_slice(&case.memory);
    let base = memory.as_mut_ptr().expose_provenance() as u64;
    let placed = |(param, arg): (_, &u64)| {
        if case.kernel.type_of(param).scalar == Scalar::Ptr { base + arg } else { *arg }
    };
    let args: Vec<_> = case.kernel.params.iter().copied().zip(&case.args).map(placed).collect();

    let status = Status::default();
    let mut environment = Environment::zeroed();
    (environment.rank, environment.world_size) = (RANK, WORLD_SIZE);
    (environment.timeout_ns, environment.clock_khz) = (1000, 1_000_000);
    environment.status = std::ptr::from_ref(&status).expose_provenance() as u64;
    for (rank, peer) in (0..WORLD_SIZE).zip(&mut environment.peers) {
        *peer = Peer::at(heap_offset(rank));
    }
    let programs = 0..case.grid.iter().product::<u32>().into();
    // SAFETY: the interpreter has run the case, and found every access inside its memory.
    unsafe { module.run(&environment, &args, case.grid, programs, &mut Scratch::new()) };

    let details = status.details.each_ref().map(|detail| detail.load(Relaxed));
    let fault = status.fault.load(Relaxed).checked_sub(1).map(|site| (site, details));
    Ok(Outcome { memory: memory.to_vec(), fault })
}
