//! Draws an arrow to each wait from the signal that ended it: the latest write of the value that the wait saw, to the
//! same address.
//!
//! Different processes record the two at different times, and values repeat. So the job's last process finds the pairs
//! in the finished file.

use std::collections::HashMap;

use iris_ir::instrument::Operation;
use serde::Deserialize;

use super::export::Json;
use super::file::TraceFile;
use crate::log;

/// How many signals and waits are held in memory. An arrow's two ends must be less than a quarter of this apart.
const WINDOW: usize = 1 << 19;

/// A signal or a wait.
#[derive(Clone, Copy)]
struct Endpoint {
    /// The world, the rank whose heap was accessed, the offset in that heap, and the value.
    key: (u32, u32, u64, u64),
    /// A time just after a signal's start, or just before a wait's end.
    at: u64,
    is_wait: bool,
    pid: u32,
    tid: u32,
}

pub(super) fn add_to(file: &TraceFile) -> Result<(), log::Error> {
    let (mut ends, mut worlds, mut arrows) = (Vec::new(), HashMap::new(), 0);
    for line in file.lines()? {
        ends.extend(Endpoint::parse(&line?, &mut worlds));
        if ends.len() == WINDOW {
            // Keep the last quarter, whose waits' signals may be yet to come, and the signals of the second half.
            let later = ends.split_off(WINDOW / 4 * 3);
            file.append(&draw(&ends, &later, &mut arrows).0)?;
            ends = ends[WINDOW / 2..].iter().copied().filter(|end| !end.is_wait).chain(later).collect();
        }
    }
    file.append(&draw(&ends, &[], &mut arrows).0)
}

/// The arrows to the waits of `ends` from the signals of either list. `arrows` counts them, to give each an id.
fn draw(ends: &[Endpoint], later: &[Endpoint], arrows: &mut u64) -> Json {
    let mut signals: Vec<_> = ends.iter().chain(later).filter(|end| !end.is_wait).collect();
    signals.sort_unstable_by_key(|signal| (signal.key, signal.at));
    let mut out = Json::default();
    for wait in ends.iter().filter(|end| end.is_wait) {
        let earlier =
            &signals[..signals.partition_point(|signal| (signal.key, signal.at) < (wait.key, wait.at))];
        if let Some(signal) = earlier.last().filter(|signal| signal.key == wait.key) {
            *arrows += 1;
            // Perfetto points an arrow at the slice that starts later, so a short slice marks the end of the wait.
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

/// The parts of a line of the trace that arrows need.
#[derive(Deserialize)]
struct TraceEvent<'a> {
    name: &'a str,
    pid: u32,
    tid: u32,
    ts: Option<f64>,
    dur: Option<f64>,
    args: Arguments,
}

#[derive(Deserialize)]
struct Arguments {
    rank: Option<u32>,
    peer: Option<u32>,
    heap_offset: Option<u64>,
    value: Option<u64>,
}

impl Endpoint {
    /// `worlds` maps a process id to that of its world's rank 0. A line that names a process adds to it.
    fn parse(line: &[u8], worlds: &mut HashMap<u32, u32>) -> Option<Self> {
        let phase = line.strip_prefix(br#",{"ph":""#)?.first();
        let object = matches!(phase, Some(b'M' | b'X')).then(|| &line[1..])?;
        let TraceEvent { name, pid, tid, ts, dur, args } = serde_json::from_slice(object).ok()?;
        worlds.extend(args.rank.and_then(|rank| Some((pid, pid.checked_sub(rank)?))));
        let [start, length] = [ts?, dur?].map(|microseconds| (microseconds * 1e3).round() as u64);
        let is_wait = name == Operation::Wait.name();
        let key = (*worlds.get(&pid)?, args.peer?, args.heap_offset?, args.value?);
        Some(Self { key, at: start + if is_wait { length.saturating_sub(1) } else { 1 }, is_wait, pid, tid })
    }
}
