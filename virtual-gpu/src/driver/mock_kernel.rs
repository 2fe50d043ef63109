//! Imitates the kernels named `mock_*` in tests/devices/kernels.rs, and must change with them. AMD's code is not
//! executed, so these imitations are what lets tests exercise the HIP calls around a launch.

use std::time::{Duration, Instant};

use crate::memory::AddressSpace;

// Offsets in the block that Iris passes as each kernel's first argument.
const RANK: u64 = 0;
const WORLD_SIZE: u64 = 8;
const TIMEOUT_NS: u64 = 16;
const CLOCK_KHZ: u64 = 24;
const STATUS: u64 = 32;
const PEERS: u64 = 56;

// Offsets in the words that Iris's host and kernels share.
const ABORT: u64 = 0;
const FAULT: u64 = 4;
const FAULT_KERNEL: u64 = 8;
const LONG_WAIT: u64 = 32;

/// Iris's kernels tell the host of a wait that has lasted this long.
const LONG_WAIT_TIME: Duration = Duration::from_millis(300);

pub struct MockKernel {
    name: String,
    arguments: Vec<u64>,
    launched: Instant,
}

fn short_name(entry: &str) -> &str {
    entry.split_once("mock_").and_then(|(_, name)| name.split('_').next()).unwrap_or(entry)
}

/// The size of each parameter. A view is two parameters: an address and a length. A real driver reads the sizes from
/// the code object's notes, which the compiler's own tests check.
pub fn parameter_sizes(entry: &str) -> impl Iterator<Item = usize> {
    let after_first_view: &[usize] = match short_name(entry) {
        "put" => &[8, 8, 8],
        "signal" => &[8],
        "scalars" => &[1, 2, 4, 1, 8],
        "fault" => &[8, 8],
        _ => &[],
    };
    [8, 8, 8].iter().chain(after_first_view).copied()
}

impl MockKernel {
    pub fn new(entry: &str, arguments: Vec<u64>) -> Self {
        Self { name: short_name(entry).into(), arguments, launched: Instant::now() }
    }

    /// The same launch, made now.
    pub fn repeated(&self) -> Self {
        Self { name: self.name.clone(), arguments: self.arguments.clone(), launched: Instant::now() }
    }

    pub fn can_wait(&self) -> bool {
        self.name == "wait"
    }

    /// Does what the kernel would do, and returns whether it has finished. A kernel that still waits has not.
    pub fn finish(&self, memory: &AddressSpace, gpu: usize) -> bool {
        let checked = |outcome: Result<(), String>| {
            outcome.unwrap_or_else(|problem| {
                super::stop(format_args!("stops kernel `{}`: {problem}", self.name))
            })
        };
        let write = |address, bytes: &[u8]| checked(memory.write(gpu, address, bytes));
        let write_words = |address, words: &[u64]| {
            write(address, &words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>())
        };
        let read = |address, length| {
            let mut bytes = [0; 8];
            checked(memory.read(gpu, address, &mut bytes[..length]));
            u64::from_le_bytes(bytes)
        };
        let field = |offset| read(self.arguments[0] + offset, 8);
        // The low bits of a peer's word are flags, and the rest is the distance to its heap.
        let translate = |address: u64, rank: u64| address.wrapping_add(field(PEERS + 8 * rank) & !0xff);
        let (status, one) = (field(STATUS), &1_u32.to_le_bytes());
        match (&*self.name, &self.arguments[1..]) {
            ("put", &[from, words, to, _, peer]) => {
                let mut bytes = vec![0; words as usize * 4];
                checked(memory.read(gpu, from, &mut bytes));
                write(translate(to, peer), &bytes);
            }
            ("signal", &[flag, _, peer]) => write(translate(flag, peer), one),
            ("wait", &[flag, _]) => {
                if self.launched.elapsed() >= LONG_WAIT_TIME {
                    write(status + LONG_WAIT, one);
                }
                if self.launched.elapsed() > 2 * Duration::from_nanos(field(TIMEOUT_NS)) {
                    super::stop(format_args!("stops kernel `wait`, which is long past its deadline"));
                }
                return read(flag, 4) == 1 || read(status + ABORT, 4) != 0;
            }
            ("scalars", &[out, _, byte, half, float, flag, double]) => {
                write_words(
                    out,
                    &[byte, half, float, flag, double, field(RANK), field(WORLD_SIZE), field(CLOCK_KHZ)],
                );
            }
            ("fault", &[_, length, index, fingerprint]) => {
                write_words(status + FAULT_KERNEL, &[fingerprint, index, length]);
                write(status + FAULT, one);
            }
            (name, _) => super::stop(format_args!("cannot execute AMD code, and does not act out `{name}`")),
        }
        true
    }
}
