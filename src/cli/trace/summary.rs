//! Adds up a trace's events, world by world.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::time::Duration;

use iris::log::Module;
use iris_ir::abi::MAX_WORLD_SIZE;
use itertools::Itertools;

use super::read::{Ending, Event};

const MAX_WAITS_SHOWN: usize = 20;

#[derive(Default)]
pub struct Summary {
    /// The worlds, in the order in which the trace first names them.
    worlds: Vec<World>,
    world_by_id: HashMap<String, usize>,
    /// The world and the rank of each process of the trace.
    rank_by_pid: HashMap<u64, (usize, usize)>,
}

#[derive(Default)]
struct World {
    ranks: Vec<Rank>,
    /// The times of the world's first and last events.
    span: Option<(f64, f64)>,
    /// The bytes put or got, by sender and receiver.
    bytes: BTreeMap<(usize, usize), u64>,
    /// The waits at each source line.
    waits: BTreeMap<String, WaitTotals>,
    dropped: u64,
}

#[derive(Default)]
struct Rank {
    is_traced: bool,
    /// Each thread's open ranges, outermost first.
    open: BTreeMap<u64, Vec<Event>>,
    /// The start and end of each of its waits, barriers and collectives. These intervals can overlap.
    blocked: Vec<(f64, f64)>,
    first_error: Option<String>,
}

#[derive(Default)]
struct WaitTotals {
    count: u64,
    total: f64,
    longest: f64,
    longest_rank: usize,
}

impl Summary {
    pub fn add(&mut self, event: Event) {
        if event.ph == "M" {
            self.add_process(&event);
        } else if let Some(&(world, rank)) = self.rank_by_pid.get(&event.pid) {
            self.worlds[world].add(rank, event);
        }
    }

    fn add_process(&mut self, event: &Event) -> Option<()> {
        let number = |key| event.args[key].as_u64().map(|number| number as usize);
        let size = number("world_size").filter(|&size| size <= MAX_WORLD_SIZE)?;
        let rank = number("rank").filter(|&rank| rank < size)?;
        let id = format!("{}/{size}", event.args["world"]);
        let world = *self.world_by_id.entry(id).or_insert_with(|| {
            let ranks = (0..size).map(|_| Rank::default()).collect();
            self.worlds.push(World { ranks, ..World::default() });
            self.worlds.len() - 1
        });
        self.worlds[world].ranks[rank].is_traced = true;
        self.rank_by_pid.insert(event.pid, (world, rank));
        Some(())
    }

    pub fn print(self, out: &mut dyn Write, ending: Ending) -> io::Result<()> {
        if ending == Ending::Truncated {
            writeln!(out, "The file ends in the middle of a write. This is what comes before.\n")?;
        }
        let count = self.worlds.len();
        if count == 0 {
            writeln!(out, "No rank recorded anything.")?;
        }
        for (number, mut world) in (1..).zip(self.worlds) {
            let (start, end) = world.span.unwrap_or_default();
            let size = world.ranks.len();
            let gap = if number == 1 { "" } else { "\n" };
            let plural = if size == 1 { "" } else { "s" };
            writeln!(out, "{gap}World {number} of {count}: {size} rank{plural}, {}", time(end - start))?;
            world.print_failures(out, end)?;
            world.print_bytes(out)?;
            world.print_waits(out)?;
            world.print_straggler(out)?;
        }
        Ok(())
    }
}

impl World {
    fn add(&mut self, rank: usize, event: Event) {
        let end = event.ts + event.dur;
        let (first, last) = self.span.unwrap_or((event.ts, end));
        self.span = Some((first.min(event.ts), last.max(end)));
        let number = |key| event.args[key].as_u64();
        match (&*event.ph, &*event.name) {
            ("B", _) => self.ranks[rank].open.entry(event.tid).or_default().push(event),
            ("E", _) => {
                if let Some(begin) = self.ranks[rank].open.get_mut(&event.tid).and_then(Vec::pop) {
                    self.close(rank, &begin, event.ts);
                }
            }
            ("X", "wait") => self.add_wait(rank, &event, end),
            ("X", name @ ("put" | "get")) => {
                if let Some((peer, bytes)) = number("peer").zip(number("bytes")) {
                    let pair = if name == "put" { (rank, peer as usize) } else { (peer as usize, rank) };
                    let total = self.bytes.entry(pair).or_default();
                    *total = total.saturating_add(bytes);
                }
            }
            ("i", "dropped") => self.dropped = self.dropped.saturating_add(number("count").unwrap_or(0)),
            ("i", "error") => {
                let message = event.args["message"].as_str().unwrap_or("");
                self.ranks[rank].first_error.get_or_insert(sanitize(message));
            }
            _ => {}
        }
    }

    fn close(&mut self, rank: usize, begin: &Event, end: f64) {
        if begin.cat == Module::Collective.name() {
            self.add_wait(rank, begin, end);
        } else if begin.cat == Module::Heap.name() {
            // An allocation waits for every rank too.
            self.ranks[rank].blocked.push((begin.ts, end));
        } else if begin.cat == Module::Compile.name() {
            // Compiling is not waiting, so take its time out of the enclosing calls by moving their starts.
            for outer in self.ranks[rank].open.get_mut(&begin.tid).into_iter().flatten() {
                outer.ts += end - begin.ts;
            }
        }
    }

    fn add_wait(&mut self, rank: usize, event: &Event, end: f64) {
        self.ranks[rank].blocked.push((event.ts, end));
        let waits = self.waits.entry(describe(event)).or_default();
        waits.count += 1;
        waits.total += end - event.ts;
        if end - event.ts >= waits.longest {
            (waits.longest, waits.longest_rank) = (end - event.ts, rank);
        }
    }

    /// Prints what went wrong on each rank, and closes the ranges that never ended at the time `end`.
    fn print_failures(&mut self, out: &mut dyn Write, end: f64) -> io::Result<()> {
        for rank in 0..self.ranks.len() {
            if !self.ranks[rank].is_traced {
                writeln!(out, "  rank {rank} recorded nothing")?;
            }
            if let Some(error) = &self.ranks[rank].first_error {
                writeln!(out, "  rank {rank} failed: {error}")?;
            }
            for begin in std::mem::take(&mut self.ranks[rank].open).into_values().flatten() {
                writeln!(out, "  rank {rank} never left {}", describe(&begin))?;
                self.close(rank, &begin, end);
            }
        }
        if self.dropped != 0 {
            writeln!(out, "  kernels dropped {} records, so the figures below may be too low", self.dropped)?;
        }
        Ok(())
    }

    fn print_bytes(&self, out: &mut dyn Write) -> io::Result<()> {
        let Some(largest) = self.bytes.values().max() else {
            return writeln!(
                out,
                "\nNo put or get was recorded. IRIS_TRACE_ANNOTATION_LEVEL=1 records them."
            );
        };
        let width = largest.to_string().len().max(6) + 2;
        write!(out, "\nBytes put or got\n{:10}", "")?;
        (0..self.ranks.len()).try_for_each(|to| write!(out, "{:>width$}", format!("to {to}")))?;
        for from in 0..self.ranks.len() {
            write!(out, "\n  from {from:<3}")?;
            for to in 0..self.ranks.len() {
                write!(out, "{:>width$}", self.bytes.get(&(from, to)).unwrap_or(&0))?;
            }
        }
        writeln!(out)
    }

    fn print_waits(&self, out: &mut dyn Write) -> io::Result<()> {
        if self.waits.is_empty() {
            return writeln!(out, "\nNo wait was recorded.");
        }
        writeln!(out, "\nTime spent in waits, barriers and collectives")?;
        writeln!(out, "{:>12}{:>9}{:>12}{:>9}  where", "total", "count", "longest", "on rank")?;
        let waits = self.waits.iter().sorted_by(|(_, a), (_, b)| b.total.total_cmp(&a.total));
        for (place, WaitTotals { count, total, longest, longest_rank }) in waits.take(MAX_WAITS_SHOWN) {
            writeln!(out, "{:>12}{count:>9}{:>12}{longest_rank:>9}  {place}", time(*total), time(*longest))?;
        }
        if self.waits.len() > MAX_WAITS_SHOWN {
            writeln!(out, "  and {} more lines", self.waits.len() - MAX_WAITS_SHOWN)?;
        }
        Ok(())
    }

    /// Prints the rank that waits least, which is the one that the others wait for.
    fn print_straggler(&self, out: &mut dyn Write) -> io::Result<()> {
        let waited = self.ranks.iter().map(Rank::time_blocked).collect_vec();
        let rank = waited.iter().position_min_by(|a, b| a.total_cmp(b)).expect("a world has a rank");
        let least = waited[rank];
        if !waited.iter().any(|&other| other > least) {
            return writeln!(out, "\nStraggler: none.");
        }
        let mean = time((waited.iter().sum::<f64>() - least) / (waited.len() - 1) as f64);
        let least = time(least);
        writeln!(out, "\nStraggler: rank {rank}. It waited {least}, and the others {mean} on average.")
    }
}

impl Rank {
    /// The length of the union of the `blocked` intervals.
    fn time_blocked(&self) -> f64 {
        let (mut total, mut reached) = (0.0, f64::MIN);
        for &(start, end) in self.blocked.iter().sorted_by(|a, b| a.0.total_cmp(&b.0)) {
            total += (end - start.max(reached)).max(0.0);
            reached = reached.max(end);
        }
        total
    }
}

fn describe(event: &Event) -> String {
    let mut words = event.name.clone();
    if let (Some(kernel), "X") = (event.args["kernel"].as_str(), &*event.ph) {
        words += &format!(" in {kernel}");
    }
    if let Some(file) = event.args["source_file"].as_str() {
        words += &format!(" at {file}:{}", event.args["source_line"]);
    }
    sanitize(&words)
}

/// Replaces control characters, so that text from a trace stays on one line and cannot steer the terminal.
fn sanitize(raw: &str) -> String {
    raw.replace(char::is_control, " ")
}

fn time(microseconds: f64) -> String {
    format!("{:.1?}", Duration::try_from_secs_f64(microseconds / 1e6).unwrap_or_default())
}
