//! Runs a program with and without its mistake, with each rank late in turn, and with threads and processes as ranks.

use std::ops::Deref;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use iris::log::LevelFilter;
use iris::{Context, DeviceKind, Error, Job, Result, Settings, WorldError};

use crate::SOURCES;

/// Set in a process that is one rank of its test.
const AS_RANK: &str = "RACES_TEST_AS_RANK";

/// One rank of one run.
pub struct Trial<'a> {
    ctx: &'a Context,
    pub is_mended: bool,
    late: usize,
}

impl Trial<'_> {
    /// Delays one rank: a different one in each run.
    pub fn stagger(&self) {
        if self.is(self.late) {
            thread::sleep(Duration::from_millis(20));
        }
    }

    pub fn is(&self, rank: usize) -> bool {
        self.rank().index() == rank
    }
}

impl Deref for Trial<'_> {
    type Target = Context;

    fn deref(&self) -> &Context {
        self.ctx
    }
}

pub fn settings() -> Settings {
    let device = Some(DeviceKind::Reference);
    Settings::default().with_device(device).with_heap_size(16 << 20).with_log_level(LevelFilter::OFF)
}

/// With its mistake, `program` must fail with a report that contains all of `expected`, in which `<label>` stands for
/// the line marked `// @label`. With `is_mended` set, it must pass. A test may call this only once.
pub fn check(world_size: usize, expected: &[&str], program: impl Fn(&Trial) -> Result<()> + Sync) {
    let is_rank = env::var_os(AS_RANK).is_some();
    for (is_mended, late) in
        [false, true].into_iter().flat_map(|is| (0..world_size).map(move |late| (is, late)))
    {
        let body = |ctx: &Context| program(&Trial { ctx, is_mended, late }).and_then(|()| ctx.barrier());
        let outcome = match is_rank {
            true => iris::init_with(settings()).and_then(|ctx| body(&ctx)),
            false => iris::run_ranks_with(settings(), world_size, body).map(drop),
        };
        match outcome {
            Ok(()) => assert!(is_mended, "nothing was reported with rank {late} late"),
            Err(error) if is_mended => panic!("the mended twin failed with rank {late} late: {error}"),
            Err(Error::World(WorldError::Failed { cause, .. })) => assert_mentions(&cause, expected),
            Err(error) => assert_mentions(&error.to_string(), expected),
        }
    }
    if !is_rank && world_size > 1 {
        run_as_processes(world_size);
    }
}

fn run_as_processes(world_size: usize) {
    let rank = |_| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
        command.env(AS_RANK, "1").stdout(Stdio::null());
        command
    };
    Job::start((0..world_size).map(rank).collect::<Vec<_>>()).unwrap().wait(|| None).unwrap();
}

pub fn assert_mentions(report: &str, expected: &[&str]) {
    for part in expected {
        let mut part = part.to_string();
        for (file, source) in SOURCES {
            for (line, text) in (1..).zip(source.lines()) {
                if let Some((_, label)) = text.split_once("// @") {
                    part = part.replace(&format!("<{label}>"), &format!("{file}:{line}"));
                }
            }
        }
        assert!(report.contains(&part), "the report lacks\n{part}\nIt is\n{report}");
    }
}
