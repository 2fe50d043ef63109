//! What the matrix products log, and what the timeline shows of their overlap.

use iris::prelude::*;

use crate::job::{Job, assert_has, job};
use crate::timeline::{LEVEL_1, named, slices};

const FUSED: [&str; 4] =
    ["matmul_all_reduce", "matmul_reduce_scatter", "all_gather_matmul", "matmul_all_gather"];

/// Runs each fused product once, with several tiles for each rank. The depth is large, so that the ranks send
/// partial results and not the factors.
fn products() -> Job {
    let multiply = |ctx: &Context| {
        let (group, workspace) = (ctx.world_group()?, MatmulWorkspace::new(ctx)?);
        let (a, b, out) =
            (ctx.ones::<f32>([256, 32])?, ctx.ones::<f32>([32, 128])?, ctx.zeros::<f32>([256, 128])?);
        group.matmul_all_reduce(&a, &b, None, &out, &workspace)?;
        group.matmul_reduce_scatter(&a, &b, None, &out.slice_rows(..128)?, Split::Rows, &workspace)?;
        group.all_gather_matmul(&a.slice_rows(..128)?, &b, None, &out, Split::Rows)?;
        group.matmul_all_gather(&a.slice_rows(..128)?, &b, None, &out, Split::Rows)?;
        ctx.barrier()
    };
    job(|| iris::run_ranks(2, multiply).map(drop))
}

#[test]
fn each_product_logs_its_entry_and_sends_tiles_while_it_computes() {
    let job = products();
    let run = job.run(&[LEVEL_1, &[("IRIS_LOG_LEVEL", "debug"), ("IRIS_DEVICE", "cpu")]].concat());
    let slices = slices(&job);
    for operation in FUSED {
        let lines = run.lines();
        let mut entries =
            lines.iter().filter(|line| line.module == "collective" && line.text.starts_with(operation));
        let entry = entries.next().expect(operation);
        assert_eq!(entry.level, "DEBUG");
        assert_has(entry.text, "Buffer<f32>[32, 128]");

        let call = named(&slices, operation).into_iter().find(|slice| slice.rank == 0).unwrap();
        let within = |name| {
            let is_inside = |start| call.start < start && Some(start) < call.end;
            let tiles =
                named(&slices, name).into_iter().filter(|slice| slice.args["bytes"].as_u64() > Some(1000));
            Vec::from_iter(tiles.filter(|slice| slice.rank == 0 && is_inside(slice.start)))
        };
        let (dots, moves) =
            (within("dot"), within(if operation == "all_gather_matmul" { "get" } else { "put" }));
        let to_peer = moves.iter().filter(|slice| slice.args["peer"] == 1);
        let first_move = to_peer.min_by(|a, b| a.start.total_cmp(&b.start)).expect(operation);
        assert!(dots.iter().any(|dot| dot.start < first_move.start), "{operation}: {dots:?}");
        assert!(dots.iter().any(|dot| Some(dot.start) > first_move.end), "{operation}: {dots:?}");
    }
}
