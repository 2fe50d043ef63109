//! The calls that move no data: they only wait, and compare.

use iris::Result;
use iris::compiler::ir::Scalar;
use iris::deadlock::Peers;
use iris::kernel::{Argument, Binding, Queue, record};
use iris::log::entry;
use iris::prelude::*;

use super::arguments::refusal;
use super::call::Call;
use super::channel::Channel;
use super::local::Local;
use super::{Group, Members};

pub(super) const MAX_NUMBERS: usize = 8;

/// The numbers of a named call, each as a [`Call::number`] or zero.
#[derive(Clone, Copy, Debug)]
pub(super) struct Numbers {
    a: u64,
    b: u64,
    c: u64,
    d: u64,
    e: u64,
    f: u64,
    g: u64,
    h: u64,
}

record!([] Numbers { a, b, c, d, e, f, g, h });

// SAFETY: it holds no view.
unsafe impl Argument<Numbers> for [u64; MAX_NUMBERS] {
    fn bind(&self, _: &impl Queue, _: Binding) -> Result<Numbers> {
        let [a, b, c, d, e, f, g, h] = *self;
        Ok(Numbers { a, b, c, d, e, f, g, h })
    }
}

impl Group {
    /// Later work on the stream starts once every member's stream has come here, and sees what they wrote before.
    #[entry(module = Collective, name = "group.barrier", source = self.stream(), fields(replica_groups = self.replica_groups()))]
    pub fn barrier(&self) -> Result<()> {
        match &self.across {
            None => self.local.barrier(),
            Some(across) => across.start(&self.local, Call::BARRIER).map(drop),
        }
    }

    /// A [`barrier`](Self::barrier) with which to start an operation of your own. Members that differ in `name`, in `T`
    /// or in up to eight labelled `numbers` get an error with both sides, as in the collectives.
    #[track_caller]
    pub fn agree<T: Element>(&self, name: &'static str, numbers: &[(&'static str, usize)]) -> Result<()> {
        self.agree_and_tell(name, T::SCALAR, numbers, [0; 2])
    }

    /// [`agree`](Self::agree), in which each member also tells the others two words that may differ. Within one host, the
    /// next kernels find them in [`Members::told_by`].
    #[track_caller]
    pub(crate) fn agree_and_tell(
        &self,
        name: &'static str,
        element: Scalar,
        numbers: &[(&'static str, usize)],
        told: [u64; 2],
    ) -> Result<()> {
        if numbers.len() > MAX_NUMBERS {
            return Err(refusal(
                name,
                format_args!("members can agree on {MAX_NUMBERS} numbers, not {}", numbers.len()),
            ));
        }
        let word =
            |index| numbers.get(index).map_or(0, |&(label, value)| Call::number(name, index, label, value).0);
        let (call, numbers) = (Call::named(name, element), std::array::from_fn(word));
        match &self.across {
            None => self.local.agree(call, numbers, told),
            Some(across) => across.agree(&self.local, call, numbers).map(drop),
        }
    }
}

impl Local {
    #[track_caller]
    pub(super) fn barrier(&self) -> Result<()> {
        self.calls.count(Peers::All, Call::BARRIER.0);
        group_barrier::launch(&self.stream, 1, self)
    }

    #[track_caller]
    pub(super) fn agree(&self, call: Call, numbers: [u64; MAX_NUMBERS], told: [u64; 2]) -> Result<()> {
        self.calls.count(Peers::All, call.0);
        agree::launch(&self.stream, 1, self, call.0, numbers, told[0], told[1])
    }
}

#[iris_kernel(level = "trace", skip(members))]
pub(super) fn group_barrier(members: Members) {
    Channel::open(members).meet(Call::BARRIER.0);
}

#[iris_kernel(level = "trace", skip(members))]
pub(super) fn agree(members: Members, call: u64, numbers: Numbers, first_told: u64, second_told: u64) {
    let channel = Channel::open(members);
    let own = channel.scratch::<u64>(members.index, MAX_NUMBERS);
    own[0] = numbers.a;
    own[1] = numbers.b;
    own[2] = numbers.c;
    own[3] = numbers.d;
    own[4] = numbers.e;
    own[5] = numbers.f;
    own[6] = numbers.g;
    own[7] = numbers.h;
    channel.told(members.index)[0] = first_told;
    channel.told(members.index)[1] = second_told;
    for step in 1..members.size {
        let member = members.after(step);
        let outbox = channel.outbox::<u64>(member, MAX_NUMBERS + 2);
        copy(own.tile::<MAX_NUMBERS>(0), outbox.tile::<MAX_NUMBERS>(0));
        outbox[MAX_NUMBERS] = first_told;
        outbox[MAX_NUMBERS + 1] = second_told;
        channel.post(member, call);
    }
    for step in 1..members.size {
        let member = members.after(step);
        channel.expect(member, call);
        let theirs = channel.inbox::<u64>(member, MAX_NUMBERS + 2);
        channel.told(member)[0] = theirs[MAX_NUMBERS];
        channel.told(member)[1] = theirs[MAX_NUMBERS + 1];
        for index in 0..MAX_NUMBERS {
            channel.require(own[index] == theirs[index], own[index], member, theirs[index]);
        }
    }
}
