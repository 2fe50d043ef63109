//! Compiles the kernels, and runs them on typed data.

use std::env;
use std::path::Path;
use std::process::{Command, Output};

use virtual_gpu::{Arch, Dimension, Launch, Machine, Module, Swizzle, TensorMap};

use crate::data::Element;

/// Each gives other data, and another order of threads, blocks and copies.
pub const SEEDS: [u64; 4] = [1, 2, 3, 4];

/// The compute capabilities that most kernels are compiled for.
pub const CAPABILITIES: [u32; 2] = [80, 90];

/// What a script of the folder `kernels` prints. `command` is its name and arguments.
pub fn python(command: &str) -> String {
    let folder = Path::new(&env::var_os("CARGO_MANIFEST_DIR").unwrap()).join("tests/calibration/kernels");
    let output = Command::new("python3").arg("-B").args(command.split(' ')).current_dir(folder).output();
    let Output { status, stdout, stderr } = output.expect("python3 is on PATH");
    assert!(status.success(), "{command}: {status}\n{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

/// Parses `ptx`, which must have the instructions that the test is about: a compiler is free to pick others.
#[track_caller]
pub fn parse(ptx: &str, instructions: &[&str]) -> Module {
    for instruction in instructions {
        assert!(ptx.contains(instruction), "the compiler did not use {instruction}");
    }
    Module::parse(ptx).unwrap_or_else(|error| panic!("{error}"))
}

/// One launch: its machine, and its arguments so far.
pub struct Call {
    machine: Machine,
    arguments: Vec<u64>,
    /// The address and the bytes of the buffer for the result.
    output: (u64, usize),
}

impl Call {
    pub fn new(capability: u32, seed: u64) -> Self {
        let arch = Arch::of(capability).unwrap();
        Self { machine: Machine::new(arch, seed), arguments: Vec::new(), output: (0, 0) }
    }

    /// Passes a buffer that holds exactly these values, so that an access past a ragged edge faults.
    pub fn input<T: Element>(mut self, values: &[T]) -> Self {
        let bytes: Vec<u8> = values.iter().flat_map(|value| value.bytes()).collect();
        self.arguments.push(self.machine.upload(&bytes));
        self
    }

    /// Passes, by value, a tensor map of a row-major matrix. `tile` has the rows and the columns of its box.
    pub fn mapped_input<T: Element>(
        self,
        values: &[T],
        columns: usize,
        tile: [u64; 2],
        swizzle: Swizzle,
    ) -> Self {
        let (mut call, element_bytes) = (self.input(values), size_of::<T>() as u64);
        let (rows, columns) = ((values.len() / columns) as u64, columns as u64);
        let dimensions = vec![
            Dimension { size: columns, stride: element_bytes, box_size: tile[1], step: 1 },
            Dimension { size: rows, stride: columns * element_bytes, box_size: tile[0], step: 1 },
        ];
        let map = TensorMap { address: call.arguments.pop().unwrap(), element_bytes, dimensions, swizzle };
        call.arguments
            .extend(map.encode().unwrap().as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)));
        call
    }

    /// Passes the buffer for the result. It starts with every bit set, which is NaN in each type of float.
    pub fn output<T: Element>(mut self, count: usize) -> Self {
        let bytes = count * size_of::<T>();
        self.output = (self.machine.upload(&vec![0xff; bytes]), bytes);
        self.arguments.push(self.output.0);
        self
    }

    pub fn scalars(mut self, values: &[usize]) -> Self {
        self.arguments.extend(values.iter().map(|&value| value as u64));
        self
    }

    /// Runs the entry, and gives what it left in the output.
    #[track_caller]
    pub fn run<T: Element>(mut self, entry: &Entry<'_>, blocks: [usize; 2]) -> Vec<T> {
        let launch = Launch {
            grid: [blocks[0] as u32, blocks[1] as u32, 1],
            block: [entry.threads, 1, 1],
            shared_bytes: entry.shared_bytes,
            arguments: self.arguments,
        };
        if let Err(error) = self.machine.run(entry.module.kernel(entry.name).unwrap(), launch) {
            panic!("{error}");
        }
        let bytes = self.machine.download(self.output.0, self.output.1);
        bytes.chunks(size_of::<T>()).map(T::from_bytes).collect()
    }
}

/// A kernel, and what each of its blocks needs.
pub struct Entry<'a> {
    pub module: &'a Module,
    pub name: &'a str,
    pub threads: u32,
    pub shared_bytes: u32,
}
