//! Checks and times one collective of one size in each library. They take turns, so that a change of clock affects all.

use std::fmt;

use iris::Result;
use iris::prelude::*;

use crate::calls::Call;
use crate::calls::collective::{CollectiveCall, Home, Layout};
use crate::graph::Graph;
use crate::library::{Nccl, Outcome, on_all_ranks};

#[derive(Clone, Copy, PartialEq)]
pub enum Library {
    Iris(Home),
    Nccl,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Submission {
    Calls,
    Graph,
}

pub const LIBRARIES: [Library; 3] =
    [Library::Iris(Home::Symmetric), Library::Iris(Home::Foreign), Library::Nccl];
pub const SUBMISSIONS: [Submission; 2] = [Submission::Calls, Submission::Graph];

/// How much to repeat.
#[derive(Clone, Copy)]
pub struct Effort {
    /// The calls in one sample, which are back to back.
    pub calls: usize,
    pub samples: usize,
}

/// What one library reached with one kind of submission.
pub enum Score {
    /// The median time of a call on the slowest rank.
    Microseconds(f64),
    /// This many elements were wrong.
    Wrong(usize),
    NotRun(String),
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Microseconds(time) => write!(f, "{time:.2}"),
            Self::Wrong(count) => write!(f, "{count} WRONG"),
            Self::NotRun(_) => write!(f, "not run"),
        }
    }
}

pub struct Contest<'a> {
    pub ctx: &'a Context,
    pub group: &'a Group,
    pub nccl: &'a Outcome<Nccl>,
    pub effort: Effort,
}

/// A library, and its graph if it is timed by replay.
struct Contender<'a> {
    library: Library,
    graph: Option<Graph<'a>>,
}

impl<'a> Contest<'a> {
    /// The score of each of the [`LIBRARIES`], for each of the [`SUBMISSIONS`] in turn. It is collective.
    pub fn run(&self, layout: Layout) -> Result<Vec<Score>> {
        let call = CollectiveCall::new(self.ctx, layout, Home::Symmetric)?;
        let entries =
            SUBMISSIONS.into_iter().flat_map(|submission| LIBRARIES.map(|library| (library, submission)));
        let entries = entries
            .enumerate()
            .map(|(round, (library, submission))| self.enter(&call, library, submission, round));
        let entries = entries.collect::<Result<Vec<_>>>()?;

        let mut samples = vec![Vec::new(); entries.len()];
        let mut order: Vec<_> =
            entries.iter().enumerate().filter_map(|(at, it)| Some((at, it.as_ref().ok()?))).collect();
        for _ in 0..self.effort.samples {
            for &(index, contender) in &order {
                samples[index].push(self.sample(&call, contender)?);
            }
            // So that no contender always follows the same one.
            order.reverse();
        }
        let score = |(entry, samples): (std::result::Result<_, Score>, Vec<Outcome<f64>>)| {
            entry.err().unwrap_or_else(|| match samples.into_iter().collect::<Outcome<Vec<_>>>() {
                Ok(mut times) => Score::Microseconds(
                    *times.select_nth_unstable_by(self.effort.samples / 2, f64::total_cmp).1,
                ),
                Err(reason) => Score::NotRun(reason),
            })
        };
        Ok(entries.into_iter().zip(samples).map(score).collect())
    }

    /// Makes a contender, and runs it once on new inputs. If that fails, it gives its score instead.
    fn enter(
        &self,
        call: &CollectiveCall,
        library: Library,
        submission: Submission,
        round: usize,
    ) -> Result<std::result::Result<Contender<'a>, Score>> {
        let (ctx, mut contender, mut outcome) = (self.ctx, Contender { library, graph: None }, Ok(()));
        call.prepare(round)?;
        ctx.barrier()?;
        if submission == Submission::Graph {
            let work = || self.queue(call, &contender).map(|queued| outcome = queued);
            contender.graph = Some(Graph::capture(ctx.default_stream(), work)?);
        }
        let outcome = match on_all_ranks(ctx, outcome)? {
            Ok(()) => on_all_ranks(ctx, self.queue(call, &contender)?)?,
            refusal => refusal,
        };
        ctx.barrier()?;
        Ok(match (outcome, ctx.all_gather(call.count_wrong(round)?)?.into_iter().sum()) {
            (Err(reason), _) => Err(Score::NotRun(reason)),
            (Ok(()), 0) => Ok(contender),
            (Ok(()), wrong) => Err(Score::Wrong(wrong)),
        })
    }

    /// Queues the calls of one sample. The inner error is NCCL's.
    fn queue(&self, call: &CollectiveCall, contender: &Contender) -> Result<Outcome> {
        let mut calls = 0..self.effort.calls;
        match (contender, self.nccl) {
            (Contender { graph: Some(graph), .. }, _) => graph.replay(),
            (&Contender { library: Library::Iris(home), .. }, _) => {
                calls.try_for_each(|_| call.queue_as(self.group, home))?
            }
            (_, Ok(nccl)) => return Ok(calls.try_for_each(|_| nccl.queue(call))),
            (_, Err(reason)) => return Ok(Err(reason.clone())),
        }
        Ok(Ok(()))
    }

    /// The microseconds of one call on the slowest rank, between two events of its stream.
    fn sample(&self, call: &CollectiveCall, contender: &Contender) -> Result<Outcome<f64>> {
        let stream = self.ctx.default_stream();
        self.ctx.barrier()?;
        // The hosts leave their barrier microseconds apart. This one lines the GPUs up.
        self.group.barrier()?;
        let start = stream.record()?;
        let queued = self.queue(call, contender)?;
        let end = stream.record()?;
        end.synchronize()?;
        let own = end.duration_since(&start)?.as_secs_f64() * 1e6 / self.effort.calls as f64;
        let slowest = self.ctx.all_gather(own)?.into_iter().fold(0.0, f64::max);
        Ok(on_all_ranks(self.ctx, queued)?.map(|()| slowest))
    }
}
