//! The report of a timeout: where each rank is, what it did last, and who is likely to blame.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use iris_base::{Pace, name_ranks};
use itertools::Itertools;

use super::graph::{HostWait, LEFT, STOPPED, WaitGraph};
use super::statement::{Activity, CallSite, Statement};
use crate::control::Control;

/// How long the ranks have to make their statements. It is less than `iris run` allows after a rank has failed.
const ANSWER_WITHIN: Duration = Duration::from_millis(800);

/// The report on the ranks of one host.
pub(crate) struct HangReport(BTreeMap<usize, RankReport>);

#[derive(PartialEq, Eq)]
struct RankReport {
    state: RankState,
    calls: Vec<(u64, CallSite)>,
}

#[derive(PartialEq, Eq)]
enum RankState {
    Dead,
    Stopped,
    Silent,
    Left,
    InApplication,
    Computing,
    WaitsOnHost(HostWait),
    WaitsInKernel { site: CallSite, awaited: String },
}

impl HangReport {
    /// Waits until each rank has made its statement or is known to be unable to. The world must have timed out.
    pub fn gather(control: &Control, own: usize) -> Self {
        let start = Instant::now();
        let await_answer = |&rank: &usize| {
            let check_time =
                |_| if start.elapsed() < ANSWER_WITHIN { Ok(()) } else { Err(RankState::Silent) };
            let state =
                Pace::sleeping(Duration::from_millis(2)).wait(|| answer(control, own, rank), check_time);
            let calls = Statement::read(control, rank).calls;
            (rank, RankReport { state: state.unwrap_or_else(|silent| silent), calls })
        };
        let mut ranks: BTreeMap<_, _> = control.ranks().iter().map(await_answer).collect();
        let graph = WaitGraph::read(control, own);
        for (&rank, report) in &mut ranks {
            if matches!(report.state, RankState::InApplication | RankState::Computing)
                && let Some(wait) = graph.host_wait(rank)
            {
                report.state = RankState::WaitsOnHost(wait);
            }
        }
        Self(ranks)
    }

    fn ranks_where(&self, is_wanted: impl Fn(&RankReport) -> bool) -> Vec<usize> {
        self.0.iter().filter(|(_, report)| is_wanted(report)).map(|(&rank, _)| rank).collect()
    }

    /// The ranks to look at first, and why: the first rule that picks any.
    fn culprits(&self) -> Option<(Vec<usize>, &'static str)> {
        use RankState::*;
        let in_state = |is_wanted: fn(&RankState) -> bool| self.ranks_where(|rank| is_wanted(&rank.state));
        let behind = |is_wanted| self.furthest_behind(in_state(is_wanted));
        let unless_all = |ranks: Vec<_>| if ranks.len() < self.0.len() { ranks } else { Vec::new() };
        let remote = self.0.values().filter_map(|rank| match rank.state {
            WaitsOnHost(HostWait::Network { peer }) => Some(peer),
            _ => None,
        });
        let is_in_minority =
            |rank: &RankReport| 2 * self.ranks_where(|other| other.waits_like(rank)).len() <= self.0.len();
        let rules = [
            (in_state(|state| matches!(state, Dead | Stopped | Silent)), "not running"),
            (behind(|state| matches!(state, InApplication | Computing)), "not waiting for anyone"),
            (behind(|state| *state == Left), "left while others still waited"),
            (remote.sorted().dedup().collect(), "on another host: see that host's report, or the link to it"),
            (
                behind(|state| matches!(state, WaitsOnHost(_))),
                "went on to a later call while a kernel still waited",
            ),
            (unless_all(behind(|_| true)), "made the fewest calls"),
            (unless_all(self.ranks_where(is_in_minority)), "in another wait than the rest"),
        ];
        rules.into_iter().find(|(ranks, _)| !ranks.is_empty())
    }

    /// Those of `ranks` that have made the fewest calls, as one that skipped a call has.
    fn furthest_behind(&self, ranks: Vec<usize>) -> Vec<usize> {
        ranks.into_iter().min_set_by_key(|rank| self.0[rank].calls.last().map(|(number, _)| *number))
    }
}

/// What `rank` says it was doing, or why it cannot say. `None` if it may still answer.
fn answer(control: &Control, own: usize, rank: usize) -> Option<RankState> {
    // A rank answers before it finishes or exits, so these two are read first.
    let (is_gone, has_finished) = (rank != own && control.is_gone(rank), control.status(rank).has_finished());
    Some(match Statement::read(control, rank).activity {
        Some(Activity::Waiting { site, awaited }) => RankState::WaitsInKernel { site, awaited },
        Some(Activity::Left) => RankState::Left,
        Some(Activity::Computing) => RankState::Computing,
        Some(Activity::OnHost) => RankState::InApplication,
        None if has_finished => RankState::Left,
        None if is_gone => RankState::Dead,
        None => control.is_stopped(rank).then_some(RankState::Stopped)?,
    })
}

impl RankReport {
    fn waits_like(&self, other: &Self) -> bool {
        use RankState::WaitsInKernel;
        matches!((&self.state, &other.state), (WaitsInKernel { site: a, .. }, WaitsInKernel { site: b, .. }) if a == b)
    }
}

/// Ranks that are alike share a paragraph.
impl fmt::Display for HangReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.culprits() {
            Some((ranks, reason)) => write!(f, "likely culprit: {} ({reason})", name_ranks(&ranks))?,
            None => write!(f, "likely culprit: no one rank (every rank waits in a kernel, and none sends)")?,
        }
        for (&rank, report) in &self.0 {
            let alike = self.ranks_where(|other| other == report);
            if alike[0] == rank {
                write!(f, "\n{}: {}", name_ranks(&alike), report.state)?;
                for (number, CallSite { name, file, line }) in &report.calls {
                    write!(f, "\n{:>8} {name} at {file}:{line}", format!("#{number}"))?;
                }
            }
        }
        Ok(())
    }
}

impl fmt::Display for RankState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dead => f.write_str("dead"),
            Self::Stopped => f.write_str(STOPPED),
            Self::Silent => f.write_str("no answer; frozen, or starved of processor time"),
            Self::Left => f.write_str(LEFT),
            Self::InApplication => f.write_str("in the application's own code"),
            Self::Computing => f.write_str("running or compiling a kernel, and not in a wait"),
            Self::WaitsOnHost(wait) => wait.fmt(f),
            Self::WaitsInKernel { site: CallSite { name, file, line }, awaited } => {
                write!(f, "waiting in kernel `{name}` at {file}:{line}, {awaited}")
            }
        }
    }
}
