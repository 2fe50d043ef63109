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
    /// A mask that keeps every lane, or a wait that is over at once, leaves the loop with no producer.
    Masked,
    Waiting,
    /// The pipeline is written out, with a producer that knows nothing of the fault.
    Abandoning,
    /// `out` holds `f16`.
    Narrowed,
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
        let out = if self.variation == Variation::Narrowed { Scalar::F16 } else { Scalar::F32 };
        let text = format!(
            "kernel gemm(%own: ptr, %a.stride: u64, %b: ptr, %b.stride: u64, %out: ptr, \
                         %m: u64, %n: u64, %k: u64, %fault_at: u64, %word: ptr) {{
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
                    %to: ptr = offset %out by %above {out}
                    %result: {out}[{m}, {n}] = cast {sum}
                    store %result to {out}[{m}, {n}] at %to, stride %n, live %rows x %cols
                    %next: u64 = add %row, %step
                    %is_done: bool = ge %next, %m
                    if %is_done {{
                        return
                    }}
                    continue @0 %next
                }}
                return
            }}",
            first = if self.variation == Variation::Abandoning {
                self.pipeline()
            } else {
                self.depth_loop(1, "0.0_f32")
            },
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
            _ => (String::new(), "a"),
        };
        let fails = format!("%fails{i}: bool = eq {at}, %fault_at");
        let checks = match self.variation {
            Variation::Waiting => format!(
                "{fails}
                 stop if %fails{i} with division_by_zero
                 %seen: u64 = wait.system at %word until ge 0"
            ),
            _ => format!("{fails}\n stop if %fails{i} with division_by_zero"),
        };
        format!(
            "%sum{i}: f32[{m}, {n}] = loop @{i} (%acc{i}: f32[{m}, {n}] = {start}, {at}: u64 = 0) {{
                {checks}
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

    /// A pipeline over K, which defines `%sum1`.
    fn pipeline(self) -> String {
        let Self { element, tile: [m, n, k], .. } = self;
        let fill = |i: usize, fetches: &str| {
            format!(
                "loop @{i} (%at{i}: u64 = 0) {{
                    reserve
                    {fetches}
                    commit
                    %after{i}: u64 = add %at{i}, {k}
                    %ends{i}: bool = ge %after{i}, %k
                    if %ends{i} {{
                        break @3
                    }}
                    continue @{i} %after{i}
                }}
                return"
            )
        };
        let boxes = "%top: u32 = cast %row
            %depth: u32 = cast %at4
            fetch_box $0 at %top, %depth
            fetch_box $1 at %depth, 0_u32";
        let fetches = format!(
            "%left: u64 = sub %k, %at5
             %deep: u64 = min %left, {k}
             %a.above: u64 = mul %row, %a.stride
             %a.start: u64 = add %a.above, %at5
             %a.base: ptr = offset %a by %a.start {element}
             %b.start: u64 = mul %at5, %b.stride
             %b.base: ptr = offset %b by %b.start {element}
             fetch $0 from {element}[{m}, {k}] at %a.base, stride %a.stride, live %rows x %deep
             fetch $1 from {element}[{k}, {n}] at %b.base, stride %b.stride, live %deep x %cols"
        );
        format!(
            "%sum1: f32[{m}, {n}] = pipeline @1 ({element}[{m}, {k}], {element}[{k}, {n}]) lead 2 {{
                loop @2 (%acc: f32[{m}, {n}] = 0.0_f32, %at: u64 = 0) {{
                    %fails: bool = eq %at, %fault_at
                    stop if %fails with division_by_zero
                    await
                    %new: f32[{m}, {n}] = dot (shared $0) by (shared $1) onto %acc
                    %after: u64 = add %at, {k}
                    %ends: bool = ge %after, %k
                    if %ends {{
                        break @1 %new
                    }}
                    continue @2 %new, %after
                }}
                return
            }} producer {{
                %has_a: bool = describe $0 as %m x %k at %a, stride %a.stride
                %has_b: bool = describe $1 as %k x %n at %b, stride %b.stride
                %has_both: bool = and %has_a, %has_b
                if @3 %has_both {{
                    {}
                }} else {{
                    {}
                }}
            }}",
            fill(4, boxes),
            fill(5, &fetches),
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
        let (keep, mask) = match self.variation {
            Variation::Masked => {
                let numbers = format!("{tile}.numbers: u64[{rows}, {cols}] = iota rows");
                (
                    format!("{numbers}\n {tile}.keep: bool[{rows}, {cols}] = lt {tile}.numbers, %k"),
                    format!(", mask {tile}.keep"),
                )
            }
            _ => Default::default(),
        };
        format!(
            "{keep}
             {tile}.above: u64 = mul {row}, %{name}.stride
             {tile}.start: u64 = add {tile}.above, {col}
             {tile}.base: ptr = offset %{name} by {tile}.start {element}
             {loaded}: {element}[{rows}, {cols}] = load {element}[{rows}, {cols}] at {tile}.base, \
                 stride %{name}.stride, live {live_rows} x {live_cols}{mask}
             {transpose}"
        )
    }

    /// The arguments, the memory before the launch, and the outcome. The factors are small integers, so every sum is
    /// exact, and whatever lies outside them is a NaN.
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
                match self.variation {
                    Variation::Narrowed => f16::from_f32(sum).to_le_bytes().to_vec(),
                    _ => sum.to_le_bytes().to_vec(),
                }
            };
            expected.memory[out..].iter_mut().zip((0..m * n).flat_map(sum)).for_each(|(to, byte)| *to = byte);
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
