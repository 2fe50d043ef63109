//! A kernel with all its inputs, and what running it leaves behind.

use std::fmt;
use std::str::FromStr;

use iris_compiler::ir::{Kernel, Scalar};
use itertools::Itertools;

use crate::interpret::from_f64;
use crate::random::Random;

pub const WORLD_SIZE: u64 = 3;
pub const RANK: u64 = 1;
pub const HEAP_BYTES: u64 = 32 << 10;
/// Memory holds each rank's heap in turn, and then the kernel's results.
pub const RESULTS_AT: u64 = WORLD_SIZE * HEAP_BYTES;

/// The line between a file's header and its kernel.
const INPUT: &str = "--- input\n";
/// The line of a header that says that the memory [is small numbers](Pattern::is_small).
const SMALL: &str = "memory values: small";

#[derive(Clone)]
pub struct Case {
    pub kernel: Kernel,
    /// An address is given as its offset in `memory`.
    pub args: Vec<u64>,
    pub grid: [u32; 3],
    pub memory: Vec<u8>,
    /// What `memory` was filled from.
    pub pattern: Pattern,
}

impl Case {
    /// The arguments, for a copy of the memory that starts at `base`.
    pub fn args_at(&self, base: u64) -> Vec<u64> {
        let place =
            |(&param, &arg)| if self.kernel.type_of(param).scalar == Scalar::Ptr { base + arg } else { arg };
        self.kernel.params.iter().zip(&self.args).map(place).collect()
    }
}

/// The index of a fault's site, and its details.
pub type Fault = (u32, [u64; 2]);

pub struct Outcome {
    pub memory: Vec<u8>,
    pub fault: Option<Fault>,
}

pub fn heap_offset(rank: u64) -> u64 {
    if rank < WORLD_SIZE { rank.wrapping_sub(RANK).wrapping_mul(HEAP_BYTES) } else { 0 }
}

/// The recipe for a case's memory: stretches of random values, each of one of `scalars`.
#[derive(Clone)]
pub struct Pattern {
    pub seed: u64,
    pub scalars: Vec<Scalar>,
    /// Whether the values are small whole numbers, whose products add up exactly. Each heap is then cut into one equal
    /// stretch for each of `scalars`.
    pub is_small: bool,
}

impl Pattern {
    pub fn fill(&self, length: usize) -> Vec<u8> {
        let pattern = if self.is_small { self.small_numbers() } else { self.any_numbers() };
        let mut memory = pattern.repeat(length.div_ceil(pattern.len()));
        memory.truncate(length);
        memory
    }

    fn small_numbers(&self) -> Vec<u8> {
        let (mut random, mut pattern) = (Random(self.seed), Vec::new());
        for &scalar in self.scalars.iter().cycle().take(WORLD_SIZE as usize * self.scalars.len()) {
            let least = if scalar.is_float() || scalar.is_signed() { -3 } else { 0 };
            let bits = |number: i128| {
                if scalar.is_float() { from_f64(scalar, number as f64) } else { number as u128 }
            };
            let choices: Vec<_> = (least..4).map(|number| bits(number).to_le_bytes()).collect();
            for _ in 0..HEAP_BYTES / self.scalars.len() as u64 / u64::from(scalar.bytes()) {
                pattern.extend(&random.pick(&choices)[..scalar.bytes() as usize]);
            }
        }
        pattern
    }

    fn any_numbers(&self) -> Vec<u8> {
        // The pattern's length shares no factor with a heap's.
        let (mut random, mut pattern) = (Random(self.seed), Vec::new());
        for _ in 0..31 {
            let scalar = random.pick(&self.scalars);
            for _ in 0..176 / scalar.bytes() {
                pattern.extend(&random.constant(scalar).bits.to_le_bytes()[..scalar.bytes() as usize]);
            }
        }
        pattern
    }
}

/// Prints the case as a file in `regressions/` holds it.
impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "grid: {}", self.grid.iter().join(" "))?;
        writeln!(f, "args: {}", self.args.iter().join(" "))?;
        writeln!(f, "memory bytes: {}", self.memory.len())?;
        writeln!(f, "memory types: {}", self.pattern.scalars.iter().join(" "))?;
        writeln!(f, "memory seed: {}", self.pattern.seed)?;
        if self.pattern.is_small {
            writeln!(f, "{SMALL}")?;
        }
        write!(f, "{INPUT}{:#}", self.kernel)
    }
}

impl FromStr for Case {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (header, kernel) = text.split_once(INPUT).ok_or(format!("the line {INPUT:?} is missing"))?;
        // Blank lines stand in for the header, so that an error has the file's line number.
        let kernel = "\n".repeat(header.lines().count() + 1) + kernel;
        let ([seed], [length]) = (array(header, "memory seed")?, array(header, "memory bytes")?);
        let pattern =
            Pattern { seed, scalars: field(header, "memory types")?, is_small: header.contains(SMALL) };
        Ok(Self {
            kernel: kernel.parse().map_err(|error| format!("{error}"))?,
            args: field(header, "args")?,
            grid: array(header, "grid")?,
            memory: pattern.fill(length),
            pattern,
        })
    }
}

/// Parses the words of the line `key: …`.
pub fn field<T: FromStr>(header: &str, key: &str) -> Result<Vec<T>, String> {
    let line = header.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
    let words = line.ok_or(format!("the line `{key}:` is missing"))?.split_whitespace();
    words.map(|word| word.parse().map_err(|_| format!("`{word}` does not belong in `{key}:`"))).collect()
}

fn array<T: FromStr, const N: usize>(header: &str, key: &str) -> Result<[T; N], String> {
    field(header, key)?.try_into().map_err(|_| format!("`{key}:` takes {N} words"))
}
