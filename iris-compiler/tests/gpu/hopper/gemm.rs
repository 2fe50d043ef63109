//! A matrix product with the variations that Hopper's lowering cares about, and its expected result.

use half::{bf16, f16};
use iris_compiler::ir::{Kernel, Scalar};

use super::device::{Arg, Devices, Outcome, PEER_OFFSET};
use crate::machine::noise;

/// `out = a × b`. A program takes every so many rows of tiles, and `b` fits one column of them.
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    pub element: Scalar,
    /// M, N and K.
    pub tile: [usize; 3],
    /// Whether memory holds the transpose of `a`, and of `b`.
    pub transposed: [bool; 2],
    /// Whether `a` is rank 1's.
    pub is_remote: bool,
    pub variation: Variation,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Variation {
    Plain,
    /// The loop negates `a`, which so reaches the product in registers.
    Negated,
    /// The loop stores a word, so it cannot have a producer.
    Storing,
    /// A second loop adds the product once more.
    Twice,
}

/// One launch.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// M, N and K.
    pub sizes: [usize; 3],
    /// What a factor's stride is a multiple of, and the elements by which its start is misaligned.
    pub stride_multiple: usize,
    pub skip: usize,
    pub programs: usize,
    /// The column of `a` at which every program faults.
    pub fault_at: usize,
}

impl Case {
    pub fn of(sizes: [usize; 3]) -> Self {
        Self { sizes, stride_multiple: 8, skip: 0, programs: 1, fault_at: usize::MAX }
    }
}

impl Gemm {
    pub fn of(tile: [usize; 3]) -> Self {
        Self {
            element: Scalar::BF16,
            tile,
            transposed: [false; 2],
            is_remote: false,
            variation: Variation::Plain,
        }
    }

    pub fn kernel(self) -> Kernel {
        let [m, n, _] = self.tile;
        let a = if self.is_remote { "translate %own to rank 1" } else { "offset %own by 0 u8" };
        let (second, sum) = match self.variation {
            Variation::Twice => (self.depth_loop(2, "%sum1"), "%sum2"),
            _ => (String::new(), "%sum1"),
        };
        let text = format!(
            "kernel gemm(%own: ptr, %a.stride: u64, %b: ptr, %b.stride: u64, %out: ptr, %m: u64, %n: u64, %k: u64, \
                         %fault_at: u64, %word: ptr) {{
                %a: ptr = {a}
                %id: u64 = program_id 0
                %programs: u64 = program_count 0
                %first: u64 = mul %id, {m}
                %step: u64 = mul %programs, {m}
                %cols: u64 = min %n, {n}
                loop @0 (%row: u64 = %first) {{
                    %below: u64 = saturating_sub %m, %row
                    %rows: u64 = min %below, {m}
                    {first}
                    {second}
                    %above: u64 = mul %row, %n
                    %to: ptr = offset %out by %above f32
                    store {sum} to f32[{m}, {n}] at %to, stride %n, live %rows x %cols
                    %next: u64 = add %row, %step
                    %is_done: bool = ge %next, %m
                    if %is_done {{
                        return
                    }}
                    continue @0 %next
                }}
                return
            }}",
            first = self.depth_loop(1, "0.0_f32"),
        );
        text.parse().unwrap_or_else(|error| panic!("{error} in\n{text}"))
    }

    /// The loop over K, which defines `%sum{i}`.
    fn depth_loop(self, i: usize, start: &str) -> String {
        let (Self { element, tile: [m, n, k], .. }, at, deep) =
            (self, &*format!("%at{i}"), &*format!("%deep{i}"));
        let a = self.load("a", i, [(m, "%row", "%rows"), (k, at, deep)], self.transposed[0]);
        let b = self.load("b", i, [(k, at, deep), (n, "0", "%cols")], self.transposed[1]);
        let (extra, factor) = match self.variation {
            Variation::Negated => (format!("%negated{i}: {element}[{m}, {k}] = neg %a{i}"), "negated"),
            Variation::Storing => (format!("store {at} to u64 at %word"), "a"),
            _ => (String::new(), "a"),
        };
        format!(
            "%sum{i}: f32[{m}, {n}] = loop @{i} (%acc{i}: f32[{m}, {n}] = {start}, {at}: u64 = 0) {{
                %fails{i}: bool = eq {at}, %fault_at
                stop if %fails{i} with division_by_zero
                %left{i}: u64 = saturating_sub %k, {at}
                {deep}: u64 = min %left{i}, {k}
                {a}
                {b}
                {extra}
                %new{i}: f32[{m}, {n}] = dot (%{factor}{i} of [{m}, {k}], live %rows x {deep}) \
                    by (%b{i} of [{k}, {n}], live {deep} x %cols) onto %acc{i}
                %after{i}: u64 = add {at}, {k}
                %ends{i}: bool = ge %after{i}, %k
                if %ends{i} {{
                    break @{i} %new{i}
                }}
                continue @{i} %new{i}, %after{i}
            }}"
        )
    }

    /// Defines `%{name}{i}`. Each of the factor's `axes` has a size, a first index and a count of live lanes.
    fn load(self, name: &str, i: usize, axes: [(usize, &str, &str); 2], is_transposed: bool) -> String {
        let (element, tile) = (self.element, format!("%{name}{i}"));
        let [(rows, row, live_rows), (cols, col, live_cols)] =
            if is_transposed { [axes[1], axes[0]] } else { axes };
        let (loaded, transpose) = match is_transposed {
            true => {
                let permute = format!("permute {tile}.stored[0 + 1 * row + {cols} * col]");
                (format!("{tile}.stored"), format!("{tile}: {element}[{cols}, {rows}] = {permute}"))
            }
            false => (tile.clone(), String::new()),
        };
        format!(
            "{tile}.above: u64 = mul {row}, %{name}.stride
             {tile}.start: u64 = add {tile}.above, {col}
             {tile}.base: ptr = offset %{name} by {tile}.start {element}
             {loaded}: {element}[{rows}, {cols}] = load {element}[{rows}, {cols}] at {tile}.base, \
                 stride %{name}.stride, live {live_rows} x {live_cols}
             {transpose}"
        )
    }

    /// The arguments, the memory before the launch, and the outcome. The factors are small integers, so every sum is exact,
    /// and whatever lies outside them is a NaN.
    pub fn prepare(self, case: Case) -> (Vec<Arg>, Vec<u8>, Outcome) {
        let [m, n, k] = case.sizes;
        let value =
            |factor: usize, row: usize, col: usize| (noise(factor << 40 | row << 20 | col) % 15) as f32 - 7.0;
        let bits = |x| {
            if self.element == Scalar::F16 { f16::from_f32(x).to_bits() } else { bf16::from_f32(x).to_bits() }
        };
        let (mut memory, mut args) = (vec![0xff; PEER_OFFSET as usize], Vec::new());
        for (factor, shape) in [[m, k], [k, n]].into_iter().enumerate() {
            let stored =
                |[row, col]: [usize; 2]| if self.transposed[factor] { [col, row] } else { [row, col] };
            let [rows, cols] = stored(shape);
            let stride = (cols + 1).next_multiple_of(case.stride_multiple);
            memory.resize(memory.len().next_multiple_of(16) + 2 * case.skip, 0xff);
            let distance = if factor == 0 && self.is_remote { PEER_OFFSET as usize } else { 0 };
            args.extend([Arg::At(memory.len() - distance), Arg::Number(stride)]);
            for index in 0..rows * stride {
                let [row, col] = stored([index / stride, index % stride]);
                memory.extend(
                    bits(if index % stride < cols { value(factor, row, col) } else { f32::NAN })
                        .to_le_bytes(),
                );
            }
        }
        let word = memory.len().next_multiple_of(16);
        let out = word + 16;
        memory.resize(out + 4 * m * n, 0);
        args.extend([Arg::At(out), Arg::Number(m), Arg::Number(n), Arg::Number(k)]);
        args.extend([Arg::Number(case.fault_at), Arg::At(word)]);

        let mut expected = Outcome { memory: memory.clone(), has_faulted: case.fault_at < k };
        if self.variation == Variation::Storing {
            let last = (k.min(case.fault_at) - 1) / self.tile[2] * self.tile[2];
            expected.memory[word..][..8].copy_from_slice(&last.to_le_bytes());
        }
        if !expected.has_faulted {
            let line = |lane: &dyn Fn(usize) -> f32| Vec::from_iter((0..k).map(lane));
            let rows = Vec::from_iter((0..m).map(|row| line(&|depth| value(0, row, depth))));
            let columns = Vec::from_iter((0..n).map(|col| line(&|depth| value(1, depth, col))));
            let scale = match self.variation {
                Variation::Negated => -1.0,
                Variation::Twice => 2.0,
                _ => 1.0,
            };
            let sum = |index: usize| {
                let (row, column, mut sum) = (&rows[index / n][..], &columns[index % n][..], 0_f32);
                (0..k).for_each(|depth| sum += scale * row[depth] * column[depth]);
                sum.to_le_bytes()
            };
            expected.memory.splice(out.., (0..m * n).flat_map(sum));
        }
        (args, memory, expected)
    }

    /// Runs each case on both devices, and returns those.
    pub fn check(self, cases: &[Case]) -> Devices {
        let mut devices = Devices::new(&self.kernel());
        assert!(devices.ptx().contains("wgmma") && !devices.ptx().contains("mma.sync"), "{self:?}");
        for &case in cases {
            let (args, memory, expected) = self.prepare(case);
            assert!(
                devices.run_on_simt(case.programs, &args, &memory) == expected,
                "simt: {self:?}, {case:?}"
            );
            assert!(devices.run_on_gpu(case.programs, &args, &memory) == expected, "PTX: {self:?}, {case:?}");
        }
        devices
    }
}
