//! Joins each wait to the signal that ended it: the latest write that left, in the same place, the value that the
//! wait saw.
//!
//! The two are recorded by different processes at different times, and values repeat. So this reads the finished
//! file, in the last process of the job.

use std::collections::HashMap;
use std::io::{self, BufRead};

use iris_ir::instrument::Operation;
use serde::Deserialize;

use super::export::Json;
use super::file::TraceFile;

/// How many signals and waits are held at once. The two ends of an arrow must lie within a quarter of this.
const WINDOW: usize = 1 << 19;

#[derive(Clone, Copy)]
struct End {
    /// The world, the rank that owns the place, its offset, and the value.
    key: (u32, u32, u64, u64),
    /// Just inside the start of a write, or the end of a wait.
    at: u64,
    is_wait: bool,
    pid: u32,
    tid: u32,
}

pub(super) fn add_to(file: &TraceFile) -> io::Result<()> {
    let (mut ends, mut worlds, mut arrows) = (Vec::new(), HashMap::new(), 0);
    for line in file.reader()?.split(b'\n') {
        let line = line?;
        worlds.extend(world_of_process(&line));
        ends.extend(End::parse(&line, &worlds));
        if ends.len() == WINDOW {
            // The last quarter's signals may be yet to come, and the second half's signals may yet be needed.
            let later = ends.split_off(WINDOW / 4 * 3);
            file.append(&join(&ends, &later, &mut arrows).0)?;
            ends = ends[WINDOW / 2..].iter().copied().filter(|end| !end.is_wait).chain(later).collect();
        }
    }
    file.append(&join(&ends, &[], &mut arrows).0)
}

/// The arrows to the waits of `ends`, from the signals of either list.
fn join(ends: &[End], later: &[End], arrows: &mut u64) -> Json {
    let mut signals: Vec<_> = ends.iter().chain(later).filter(|end| !end.is_wait).collect();
    signals.sort_unstable_by_key(|signal| (signal.key, signal.at));
    let mut out = Json::default();
    for wait in ends.iter().filter(|end| end.is_wait) {
        let earlier =
            &signals[..signals.partition_point(|signal| (signal.key, signal.at) < (wait.key, wait.at))];
        if let Some(signal) = earlier.last().filter(|signal| signal.key == wait.key) {
            *arrows += 1;
            // Perfetto points an arrow at whichever slice starts later, and a wait may start before its signal.
            out.open("X", wait.pid, wait.tid).time("ts", wait.at - 1).time("dur", 2);
            out.field("name", "woken").field("cat", "signal").close();
            for (phase, end) in [("s", *signal), ("f", wait)] {
                out.open(phase, end.pid, end.tid).time("ts", end.at).field("id", arrows);
                out.field("name", "signal").field("cat", "signal").field("bp", "e").close();
            }
        }
    }
    out
}

/// From the line that names a process: its number, and that of its world's rank 0.
fn world_of_process(line: &[u8]) -> Option<(u32, u32)> {
    let object = line.starts_with(br#",{"ph":"M""#).then(|| &line[1..])?;
    let event: serde_json::Value = serde_json::from_slice(object).ok()?;
    let (pid, rank) = (event["pid"].as_u64()?, event["args"]["rank"].as_u64()?);
    Some((pid as u32, pid.checked_sub(rank)? as u32))
}

impl End {
    fn parse(line: &[u8], worlds: &HashMap<u32, u32>) -> Option<Self> {
        #[derive(Deserialize)]
        struct Event<'a> {
            name: &'a str,
            pid: u32,
            tid: u32,
            ts: f64,
            dur: f64,
            args: Arguments,
        }

        #[derive(Deserialize)]
        struct Arguments {
            peer: u32,
            heap_offset: u64,
            value: u64,
        }

        let object = line.starts_with(br#",{"ph":"X""#).then(|| &line[1..])?;
        let Event { name, pid, tid, ts, dur, args } = serde_json::from_slice(object).ok()?;
        let [start, length] = [ts, dur].map(|microseconds| (microseconds * 1e3).round() as u64);
        let is_wait = name == Operation::Wait.name();
        let key = (*worlds.get(&pid)?, args.peer, args.heap_offset, args.value);
        Some(Self { key, at: start + if is_wait { length.saturating_sub(1) } else { 1 }, is_wait, pid, tid })
    }
}
