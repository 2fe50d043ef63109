//! The report of a timeout: where each rank is, what it did last, and who is likely to blame.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use super::Operation;
use super::control::Control;
use super::process::Condition;
use super::statement::{Activity, Place, Statement};
use iris_base::name_ranks;

/// How long the ranks have to say where they are. It is less than `iris run` allows after a rank has failed.
const ANSWER_WITHIN: Duration = Duration::from_millis(800);

/// Of the ranks of one host.
pub(super) struct HangReport(BTreeMap<usize, Sighting>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Sighting {
    position: Position,
    calls: Vec<(u64, Place)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Position {
    Dead,
    Stopped,
    Silent,
    Left,
    InApplication,
    Computing,
    WaitsOnHost { operation: String, missing: Vec<usize> },
    WaitsForNetwork { peer: usize },
    WaitsInKernel { place: Place, awaited: String },
}

impl HangReport {
    /// Waits until each rank has answered or is known to be unable to. The world must have timed out.
    pub(super) fn gather(control: &Control, observer: usize) -> Self {
        let start = Instant::now();
        let sight = |rank| loop {
            // A rank answers before it ends, so these two are read first.
            let condition = control.condition(rank, observer);
            let has_finished = control.has_finished(rank);
            let Statement { calls, activity } = control.statements(rank).read();
            let position = match (activity, condition) {
                (Some(Activity::Waiting { place, awaited }), _) => Position::WaitsInKernel { place, awaited },
                (Some(Activity::Left), _) => Position::Left,
                (Some(Activity::Computing), _) => host_wait(control, rank).unwrap_or(Position::Computing),
                (Some(Activity::OnHost), _) => host_wait(control, rank).unwrap_or(Position::InApplication),
                (None, _) if has_finished => Position::Left,
                (None, Condition::Gone) => Position::Dead,
                (None, Condition::Stopped) => Position::Stopped,
                (None, Condition::Running) if start.elapsed() >= ANSWER_WITHIN => Position::Silent,
                (None, Condition::Running) => {
                    thread::sleep(Duration::from_millis(2));
                    continue;
                }
            };
            break (rank, Sighting { position, calls });
        };
        Self(control.ranks().map(sight).collect())
    }

    fn ranks(&self, is_wanted: impl Fn(&Sighting) -> bool) -> Vec<usize> {
        self.0.iter().filter(|(_, sighting)| is_wanted(sighting)).map(|(&rank, _)| rank).collect()
    }

    /// The ranks to look at first, and why.
    fn culprits(&self) -> (Vec<usize>, &'static str) {
        use Position::*;
        let unable = self.ranks(|rank| matches!(rank.position, Dead | Stopped | Silent));
        let busy = self.ranks(|rank| matches!(rank.position, InApplication | Computing));
        let left = self.ranks(|rank| rank.position == Left);
        let on_host = self.ranks(|rank| matches!(rank.position, WaitsOnHost { .. }));
        if !unable.is_empty() {
            return (unable, "not running");
        }
        if !busy.is_empty() {
            return (self.furthest_behind(busy), "not waiting for anyone");
        }
        if !left.is_empty() {
            return (self.furthest_behind(left), "left while others still waited");
        }
        let distant = self.0.values().filter_map(|rank| match rank.position {
            WaitsForNetwork { peer } => Some(peer),
            _ => None,
        });
        let distant = Vec::from_iter(distant.collect::<BTreeSet<_>>());
        if !distant.is_empty() {
            return (distant, "on another host: see that host's report, or the link to it");
        }
        if !on_host.is_empty() {
            return (self.furthest_behind(on_host), "went on to a later call while a kernel still waited");
        }
        let behind = self.furthest_behind(self.ranks(|_| true));
        if behind.len() < self.0.len() {
            return (behind, "made the fewest calls");
        }
        let usual = |rank: &Sighting| 2 * self.ranks(|other| other.waits_like(rank)).len() > self.0.len();
        let odd = self.ranks(|rank| !usual(rank));
        if (1..self.0.len()).contains(&odd.len()) {
            return (odd, "in another wait than the rest");
        }
        (Vec::new(), "every rank waits in a kernel, and none sends")
    }

    /// A rank that skipped a call has made fewer than its peers.
    fn furthest_behind(&self, mut ranks: Vec<usize>) -> Vec<usize> {
        let count = |rank: &usize| self.0[rank].calls.last().map(|(number, _)| *number);
        let least = ranks.iter().map(count).min().flatten();
        ranks.retain(|rank| count(rank) == least);
        ranks
    }
}

impl Sighting {
    fn waits_like(&self, other: &Self) -> bool {
        use Position::WaitsInKernel;
        matches!((&self.position, &other.position), (WaitsInKernel { place: a, .. }, WaitsInKernel { place: b, .. }) if a == b)
    }
}

/// The step that `rank` has posted, if some rank has not.
pub(super) fn host_wait(control: &Control, rank: usize) -> Option<Position> {
    if let Some(peer) = control.awaited(rank) {
        return Some(Position::WaitsForNetwork { peer });
    }
    let sequence = control.last_posted(rank);
    let missing: Vec<_> = control.ranks().filter(|&peer| control.last_posted(peer) < sequence).collect();
    let operation = Operation::describe(&control.post(rank, sequence).operation.to_vec());
    (!missing.is_empty()).then_some(Position::WaitsOnHost { operation, missing })
}

/// Ranks that are alike share a paragraph.
impl fmt::Display for HangReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.culprits() {
            (ranks, reason) if ranks.is_empty() => write!(f, "likely culprit: no one rank ({reason})")?,
            (ranks, reason) => write!(f, "likely culprit: {} ({reason})", name_ranks(&ranks))?,
        }
        for (&rank, sighting) in &self.0 {
            let alike = self.ranks(|other| other == sighting);
            if alike[0] == rank {
                write!(f, "\n{}: {}", name_ranks(&alike), sighting.position)?;
                for (number, Place { name, file, line }) in &sighting.calls {
                    write!(f, "\n{:>8} {name} at {file}:{line}", format!("#{number}"))?;
                }
            }
        }
        Ok(())
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dead => f.write_str("dead"),
            Self::Stopped => f.write_str("stopped by a signal or a debugger"),
            Self::Silent => f.write_str("no answer; frozen, or starved of processor time"),
            Self::Left => f.write_str("left the world"),
            Self::InApplication => f.write_str("in the application's own code"),
            Self::Computing => f.write_str("running or compiling a kernel, and not in a wait"),
            Self::WaitsOnHost { operation, missing } => {
                write!(f, "waiting in {operation} for {}", name_ranks(missing))
            }
            Self::WaitsForNetwork { peer } => write!(f, "waiting for rank {peer}, on another host"),
            Self::WaitsInKernel { place: Place { name, file, line }, awaited } => {
                write!(f, "waiting in kernel `{name}` at {file}:{line}, {awaited}")
            }
        }
    }
}
