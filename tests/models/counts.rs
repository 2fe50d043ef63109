//! The barriers and shared accesses of softmax and RMSNorm. The limits are Triton's counts with 4 warps, from
//! `benches/triton`. That counts NVIDIA's machine code, and this counts PTX.

use std::collections::HashMap;

use iris::Result;
use iris::compiler::{Gfx, Sm, Stage, Target};
use iris::prelude::*;

use crate::kernels::{rms_norm, rms_norm_rows, softmax, softmax_rows};

fn is_barrier(name: &str) -> bool {
    ["bar.sync", "bar.red", "barrier.", "s_barrier"].iter().any(|start| name.starts_with(start))
}

/// AMD's shuffles have the names of shared accesses, but touch no memory.
fn is_shared_access(name: &str) -> bool {
    let is_shuffle = name.contains("permute") || name.contains("swizzle");
    name.contains(".shared") && !name.starts_with("cvta") || name.starts_with("ds_") && !is_shuffle
}

/// A kernel's instructions and labels, each as its words.
struct Code<'a>(Vec<Vec<&'a str>>);

impl<'a> Code<'a> {
    fn parse(assembly: &'a str) -> Self {
        let lines = assembly.lines().take_while(|line| !line.contains(".amdhsa_kernel"));
        let lines = lines.map(|line| line.split(';').next().unwrap().split_whitespace().collect::<Vec<_>>());
        Self(
            lines
                .filter(|words| words.first().is_some_and(|it| !it.starts_with('.') || it.ends_with(':')))
                .collect(),
        )
    }

    /// The most instructions of one kind on any path from line `start` on. A loop counts once.
    fn most(&self, start: usize, is_counted: fn(&str) -> bool, known: &mut HashMap<usize, usize>) -> usize {
        if let Some(&count) = known.get(&start) {
            return count;
        }
        known.insert(start, 0);
        let (mut passed, mut most) = (0, 0);
        for words in &self.0[start..] {
            let is_predicated = words[0].starts_with('@');
            let name = words[usize::from(is_predicated)];
            passed += usize::from(is_counted(name));
            most = most.max(passed);
            if name.starts_with("bra") || name.starts_with("s_branch") || name.starts_with("s_cbranch") {
                let label = self.0.iter().position(|line| line[0].strip_suffix(':') == words.last().copied());
                most = most.max(passed + self.most(label.unwrap(), is_counted, known));
            }
            if !is_predicated && ["bra", "bra.uni", "ret", "exit", "s_branch", "s_endpgm"].contains(&name) {
                break;
            }
        }
        known.insert(start, most);
        most
    }
}

fn warps(assembly: &str, target: Target) -> usize {
    let (field, warp) =
        if let Target::Amd(_) = target { (".max_flat_workgroup_size:", 64) } else { ("ntid ", 32) };
    let mut numbers =
        assembly.split_once(field).unwrap().1.trim_start().split(|it: char| !it.is_ascii_digit());
    numbers.next().unwrap().parse::<usize>().unwrap() / warp
}

#[test]
fn row_reductions_have_no_more_barriers_or_shared_accesses_than_tritons() -> Result<()> {
    // A block's barriers, and the shared accesses of all its warps together.
    let cases = [
        (softmax::kernel::<f32, 1024>()?, [3, 16]),
        (rms_norm::kernel::<bf16, 4096>()?, [1, 8]),
        (softmax_rows::kernel::<bf16, 32, 128>()?, [0, 0]),
        (rms_norm_rows::kernel::<f32, 32, 128>()?, [0, 0]),
    ];
    for (kernel, limits) in cases {
        for target in [Target::Nvidia(Sm::Sm90), Target::Amd(Gfx::Gfx942)] {
            let assembly = crate::common::compiler().dump(kernel.fast_ir(), target, Stage::Asm).unwrap();
            let most = |is_counted| Code::parse(&assembly).most(0, is_counted, &mut HashMap::new());
            let counts = [most(is_barrier), most(is_shared_access) * warps(&assembly, target)];
            let name = &kernel.ir().name;
            assert!(counts[0] <= limits[0] && counts[1] <= limits[1], "{name} on {target} has {counts:?}");
            // Several warps cannot sum one row with no exchange, so a zero there would be a miscount.
            assert!(
                limits == [0, 0] || warps(&assembly, target) == 1 || !counts.contains(&0),
                "{name} on {target}"
            );
        }
    }
    Ok(())
}
