//! Lines that kernels log. Every device must print the same text.

use iris::prelude::*;

use crate::job::{DEVICES, Job, Run, assert_has, job};

/// The kernels' lines, without the kernel, program and source line.
fn messages(run: &Run) -> Vec<&str> {
    run.texts("kernel").into_iter().map(|text| text.split_once(": ").unwrap().1).collect()
}

#[track_caller]
fn assert_messages(job: &Job, expected: &[&str]) {
    for device in DEVICES {
        assert_eq!(messages(&job.run(&[("IRIS_DEVICE", device)])), expected, "on {device}");
    }
}

#[iris_kernel]
fn each_level() {
    trace!("trace");
    debug!("debug");
    info!("info");
    warn!("warn");
    error!("error")
}

#[test]
fn the_level_picks_the_lines() {
    let job = job(|| {
        let ctx = iris::init()?;
        each_level::launch(&ctx, 1)?;
        ctx.synchronize()
    });
    let all = ["trace", "debug", "info", "warn", "error"];
    for device in DEVICES {
        for (variable, first) in [
            (("IRIS_LOG_LEVEL", "trace"), 0),
            (("IRIS_LOGS", "+kernel"), 1),
            (("IRIS_LOGS", ""), 2),
            (("IRIS_LOG_LEVEL", "off"), 5),
        ] {
            let run = job.run(&[("IRIS_DEVICE", device), variable]);
            assert_eq!(messages(&run), all[first..]);
            assert!(
                run.lines()
                    .iter()
                    .all(|line| line.module != "kernel" || line.text.ends_with(&line.level.to_lowercase()))
            );
        }
    }
}

const HELLO_LINE: u32 = line!() + 3;
#[iris_kernel]
fn hello() {
    info!("rank {} at {:?}", rank(), program_ids());
}

#[test]
fn a_line_comes_once_a_program_with_its_rank_and_place() {
    let job = job(|| {
        iris::run_ranks(2, |ctx| hello::launch(ctx, [2, 2, 2]).and_then(|()| ctx.barrier())).map(drop)
    });
    let mut expected = Vec::new();
    for rank in 0..2 {
        for (x, y, z) in (0..8).map(|n| (n & 1, n >> 1 & 1, n >> 2)) {
            let program = format!("{x},{y},{z}");
            let program = program.trim_end_matches(",0");
            expected.push(format!(
                "{rank}/2 hello[{program}] {}:{HELLO_LINE}: rank {rank} at ({x}, {y}, {z})",
                file!()
            ));
        }
    }
    expected.sort();
    for device in DEVICES {
        let run = job.run(&[("IRIS_DEVICE", device)]);
        let lines = run.lines().into_iter().filter(|line| line.module == "kernel");
        let mut lines: Vec<_> = lines.map(|line| format!("{} {}", line.rank, line.text)).collect();
        lines.sort();
        assert_eq!(lines, expected, "on {device}");
    }
}

#[iris_fn]
fn labelled<T: Element>(#[comptime] label: &str, value: T) {
    info!("{label} is {value}");
}

#[iris_kernel]
fn formats<const N: usize>(small: i8, x: f32, half: bf16, width: usize, #[comptime] cache: StoreCache) {
    let r#type = small < 0;
    info!("{small} {0:+.1} {1:#06x} {named:?} {{{type}}}", x, small as u8, named = half);
    info!("[{x:>width$.N$}] [{:e}] [{:.*}]", x as f64 * 100.0, width - 7, x);
    info!("{} {:?} {}", small as i128 * (1 << 100), (half, (r#type, width)), u64::MAX - width as u64);
    info!("{cache:?} {N} {} {}\nsecond: line", "text", 7,);
    labelled("small", small);
    labelled("x", x);
    for step in 0..width {
        if step % 5 == 2 {
            labelled("step", step);
        }
    }
}

#[test]
fn all_of_rusts_format_syntax_works() {
    let job = job(|| {
        let ctx = iris::init()?;
        formats::launch::<2>(&ctx, 1, -3_i8, 1.5_f32, bf16::from_f32(0.25), 8_usize, StoreCache::Streaming)?;
        ctx.synchronize()
    });
    assert_messages(
        &job,
        &[
            "-3 +1.5 0x00fd 0.25 {true}",
            "[    1.50] [1.5e2] [1.5]",
            "-3802951800684688204490109616128 (0.25, (true, 8)) 18446744073709551607",
            "Streaming 2 text 7",
            "line",
            "small is -3",
            "x is 1.5",
            "step is 2",
            "step is 7",
        ],
    );
}

#[iris_kernel]
fn tiles(numbers: View<i32>) {
    let tile = load(numbers.slice(0..5).tile::<8>(0));
    info!("{tile} {:.1} {:02x}", tile.cast::<f16>(), tile.cast::<u8>() * 4);
    info!("{:?} {} {}", tile.mask(tile.ne(1)), tile.gt(2), tile.cast::<i128>() - 1);
    info!("{} {}", load(numbers.slice(0..0).tile::<8>(0)), Tile::<u8, 3>::splat(7));
    info!("{}", load(numbers.matrix(2, 3).tile::<4, 4>(0, 0)));
    info!("{} {}", load(numbers.tile::<4096>(0)), load(numbers.tile::<4096>(4094)));
    info!("{}", load(numbers.matrix(64, 64).tile::<64, 64>(0, 0)));
}

#[test]
fn tiles_show_their_live_lanes() {
    let job = job(|| {
        let ctx = iris::init()?;
        tiles::launch(&ctx, 1, &ctx.arange::<i32>(4096)?)?;
        ctx.synchronize()
    });
    let cut = |items: Vec<String>| format!("[{}, ...]", items.join(", "));
    let numbers =
        |start: usize, count| cut((start..start + count).map(|number| number.to_string()).collect());
    assert_messages(
        &job,
        &[
            "[0, 1, 2, 3, 4] [0.0, 1.0, 2.0, 3.0, 4.0] [00, 04, 08, 0c, 10]",
            "[0, _, 2, 3, 4] [false, false, false, true, true] [-1, 0, 1, 2, 3]",
            "[] [7, 7, 7]",
            "[[0, 1, 2], [3, 4, 5]]",
            &format!("{} [4094, 4095]", numbers(0, 1024)),
            &cut((0..32).map(|row| numbers(row * 64, 32)).collect()),
        ],
    );
}

#[iris_kernel]
fn last_words(numbers: View<u32>, index: usize) {
    warn!("reading {index}");
    numbers[0] = numbers[index];
    warn!("read it");
}

#[test]
fn the_lines_before_a_fault_arrive() {
    let job = job(|| {
        let ctx = iris::init()?;
        let outcome =
            last_words::launch(&ctx, 1, &ctx.zeros::<u32>(4)?, 9_usize).and_then(|()| ctx.synchronize());
        assert_has(&outcome.unwrap_err().to_string(), "index 9");
        Ok(())
    });
    assert_messages(&job, &["reading 9"]);
}

#[iris_kernel]
fn flood(round: usize) {
    // Only one lane is live, so the record is long but its line is short.
    let tile = iota::<u64, 1000>();
    info!("{round} {} {}", program_id(), tile.mask(tile.eq(0)));
}

#[test]
fn a_full_ring_counts_what_it_drops_and_then_works_again() {
    const PROGRAMS: [usize; 4] = [600, 300, 300, 700];
    let job = job(|| {
        let ctx = iris::init()?;
        PROGRAMS.into_iter().enumerate().try_for_each(|(round, programs)| {
            flood::launch(&ctx, programs, round)?;
            ctx.synchronize()
        })
    });
    for device in ["cpu", "simt"] {
        let run = job.run(&[("IRIS_DEVICE", device), ("IRIS_THREADS", "4")]);
        let texts = run.texts("kernel");
        let mut drops = texts
            .iter()
            .filter_map(|text| text.split_once("dropped ")?.1.split(' ').next()?.parse::<usize>().ok());
        for (round, programs) in PROGRAMS.into_iter().enumerate() {
            let is_intact = |program: &usize| {
                let (start, end) = (format!("flood[{program}] "), format!(": {round} {program} [0]"));
                texts.iter().filter(|text| text.starts_with(&start) && text.ends_with(&end)).count() == 1
            };
            let dropped = if programs > 500 { drops.next().unwrap() } else { 0 };
            assert_eq!(
                (0..programs).filter(is_intact).count() + dropped,
                programs,
                "round {round} on {device}"
            );
            assert!(programs - dropped >= 300);
        }
    }
}
