//! Runs a few instructions in one block, under several seeds.
//!
//! The instructions can use these names:
//!
//! - `%t`, the thread's number, and `%d`, its result, which starts as 0 and is stored after the label `end`;
//! - `%r0` to `%r15`, `%p0` to `%p3`, `%h0` to `%h3` of 16 bits, and `%x0` to `%x3` of 64;
//! - `%global`, the address of 1,024 bytes of global memory, in which byte `i` is `i % 256`;
//! - `tile`, 1,024 bytes of shared memory, and `%tile`, its address.

use std::fmt::Display;

use virtual_gpu::{Arch, Error, Launch, Machine, Module};

const SEEDS: u64 = 8;

fn module(capability: impl Display, instructions: &str) -> Result<Module, Error> {
    Module::parse(&format!(
        ".version 8.6
         .target sm_{capability}
         .address_size 64
         .entry test(.param .u64 global, .param .u64 results) {{
             .reg .b32 %t, %d, %tile, %r<16>;
             .reg .pred %p<4>;
             .reg .b16 %h<4>;
             .reg .b64 %global, %result, %x<4>;
             .shared .align 1024 .b8 tile[1024];
             mov.u32 %t, %tid.x;
             mov.u32 %d, 0;
             mov.u32 %tile, tile;
             ld.param.u64 %global, [global];
             {instructions}
         end:
             ld.param.u64 %result, [results];
             mad.wide.u32 %result, %t, 4, %result;
             st.global.u32 [%result], %d;
         }}"
    ))
}

/// Each thread's `%d` under each seed. A thread that exits early gives 0.
pub fn outcomes(threads: u32, instructions: &str) -> Vec<Result<Vec<u32>, Error>> {
    let module = module("90a", instructions).unwrap_or_else(|error| panic!("{error}"));
    let run = |seed| {
        let (mut machine, bytes) = (Machine::new(Arch::SM_90, seed), 4 * threads as usize);
        let global = machine.upload(&std::array::from_fn::<_, 1024, _>(|index| index as u8));
        let results = machine.upload(&vec![0; bytes]);
        let launch = Launch {
            grid: [1; 3],
            block: [threads, 1, 1],
            shared_bytes: 0,
            arguments: vec![global, results],
        };
        machine.run(module.kernel("test")?, launch)?;
        Ok(machine
            .download(results, bytes)
            .as_chunks()
            .0
            .iter()
            .map(|&word| u32::from_le_bytes(word))
            .collect())
    };
    (0..SEEDS).map(run).collect()
}

/// Thread `t` gives `expected(t)`.
#[track_caller]
pub fn check(threads: u32, instructions: &str, expected: impl Fn(u32) -> u32) {
    let expected: Vec<_> = (0..threads).map(expected).collect();
    for outcome in outcomes(threads, instructions) {
        assert_eq!(outcome.map_err(|error| error.to_string()).as_ref(), Ok(&expected), "{instructions}");
    }
}

/// One thread gives `expected`.
#[track_caller]
pub fn check_one(instructions: &str, expected: u32) {
    check(1, instructions, |_| expected);
}

/// The kernel faults, with a message that has `problem`.
#[track_caller]
pub fn check_fault(threads: u32, instructions: &str, problem: &str) {
    for outcome in outcomes(threads, instructions) {
        let is_right = matches!(&outcome, Err(Error::Fault(message)) if message.contains(problem));
        assert!(is_right, "{instructions}: {outcome:?}");
    }
}

/// The text is refused for this target, with a message that has `problem`.
#[track_caller]
pub fn check_refused(capability: impl Display, instructions: &str, problem: &str) {
    let error = module(capability, instructions).err();
    let is_right = matches!(&error, Some(Error::Ptx { problem: found, .. }) if found.contains(problem));
    assert!(is_right, "{instructions}: {error:?}");
}

/// The word at this offset from `%global`.
pub fn global_word(offset: u32) -> u32 {
    u32::from_le_bytes([0, 1, 2, 3].map(|index| (offset + index) as u8))
}
