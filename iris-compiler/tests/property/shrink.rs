//! Makes a failing kernel smaller, by removing runs of instructions and making constants of their results.

use std::ops::Range;
use std::time::{Duration, Instant};

use iris_compiler::ir::{self, Block, Constant, Kernel, Scalar, Value};

use crate::case::Case;

const TIME_LIMIT: Duration = Duration::from_secs(30);

pub fn shrink(mut case: Case, fails: impl Fn(&Case) -> bool) -> Case {
    let deadline = Instant::now() + TIME_LIMIT;
    let one_program = Case { grid: [1; 3], ..case.clone() };
    if fails(&one_program) {
        case = one_program;
    }
    let mut run = size(&case.kernel).next_power_of_two();
    loop {
        let before = size(&case.kernel);
        // Backwards, so that uses go before their definitions.
        for start in (0..before).step_by(run).rev().take_while(|_| Instant::now() < deadline) {
            let kernel = without(&case.kernel, start..start + run);
            if size(&kernel) < size(&case.kernel) && ir::verify(&kernel).is_ok() {
                let smaller = Case { kernel, ..case.clone() };
                if fails(&smaller) {
                    case = smaller;
                }
            }
        }
        if run == 1 && size(&case.kernel) == before {
            return case;
        }
        run = run.div_ceil(2);
    }
}

fn size(kernel: &Kernel) -> usize {
    let mut size = 0;
    ir::walk(&kernel.body, &mut |_| size += 1);
    size
}

fn without(kernel: &Kernel, range: Range<usize>) -> Kernel {
    let (mut kernel, mut orphans) = (kernel.clone(), Vec::new());
    remove(&mut kernel.body, &range, &mut 0, &mut orphans);
    for orphan in orphans {
        let info = &mut kernel.values[orphan.index()];
        // An address cannot be made up: if it is used, the kernel no longer verifies.
        if info.ty.scalar != Scalar::Ptr {
            (info.ty.shape, info.constant) = (None, Some(Constant::new(info.ty.scalar, 1)));
        }
    }
    kernel
}

fn remove(block: &mut Block, range: &Range<usize>, position: &mut usize, orphans: &mut Vec<Value>) {
    block.retain_mut(|inst| {
        let goes = range.contains(position) && !inst.op.is_terminator();
        *position += 1;
        inst.op.blocks_mut().into_iter().for_each(|inner| remove(inner, range, position, orphans));
        if goes {
            orphans.extend(&inst.results);
        }
        !goes
    });
}
