//! The calls that move no data: `barrier` only waits for the members, and `agree` also compares their arguments.

use iris::deadlock::Peers;
use iris::kernel::{Argument, Binding, Queue, record};
use iris::log::entry;
use iris::prelude::*;
use iris::{DType, Result};

use super::call::CallWord;
use super::channel::Channel;
use super::local::LocalGroup;
use super::{Group, Members};
use crate::error::ensure;

pub(super) const MAX_NUMBERS: usize = 8;

/// The numbers of a named call, each a [`CallWord::number`] or zero. A kernel cannot take an array.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Numbers {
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

// SAFETY: the value is only numbers, so it holds no view that could outlive its launch.
unsafe impl Argument<Numbers> for [u64; MAX_NUMBERS] {
    fn bind(&self, _: &impl Queue, _: Binding) -> Result<Numbers> {
        let [a, b, c, d, e, f, g, h] = *self;
        Ok(Numbers { a, b, c, d, e, f, g, h })
    }
}

impl Group {
    /// Later work on the stream starts once every member's stream has come here, and sees what they wrote before.
    #[entry(module = Collective, name = "group.barrier", fields(replica_groups = self.replica_groups()))]
    pub fn barrier(&self) -> Result<()> {
        if let Some(multi_host) = &self.multi_host {
            return multi_host.start(&self.local, CallWord::BARRIER).map(drop);
        }
        self.local.calls.count(Peers::All, CallWord::BARRIER.0);
        group_barrier::launch(self.stream(), 1, &self.local)
    }

    /// A [`barrier`](Self::barrier) with which to start an operation of your own. If members differ in `name`, in `T`
    /// or in one of up to eight labelled `numbers`, they get the same error as in a collective.
    #[track_caller]
    pub fn agree<T: Element>(&self, name: &'static str, numbers: &[(&'static str, usize)]) -> Result<()> {
        self.agree_with_payload(name, T::DTYPE, numbers, [0; 2])
    }

    /// As [`agree`](Self::agree), and each member also sends the others a `payload`, which may differ between members.
    /// Within one host, later kernels read it with [`Members::payload`].
    #[track_caller]
    pub(crate) fn agree_with_payload(
        &self,
        name: &'static str,
        dtype: DType,
        numbers: &[(&'static str, usize)],
        payload: [u64; 2],
    ) -> Result<()> {
        let given = numbers.len();
        ensure!(given <= MAX_NUMBERS, name, "members can agree on {MAX_NUMBERS} numbers, not {given}");
        let word = |index| {
            numbers.get(index).map_or(0, |&(label, value)| CallWord::number(name, index, label, value).0)
        };
        let (call, numbers) = (CallWord::named(name, dtype), std::array::from_fn(word));
        match &self.multi_host {
            None => self.local.agree(call, numbers, payload),
            Some(multi_host) => multi_host.agree(&self.local, call, numbers).map(drop),
        }
    }
}

impl LocalGroup {
    #[track_caller]
    pub(super) fn agree(&self, call: CallWord, numbers: [u64; MAX_NUMBERS], payload: [u64; 2]) -> Result<()> {
        self.calls.count(Peers::All, call.0);
        agree::launch(&self.stream, 1, self, call.0, numbers, payload[0], payload[1])
    }
}

#[iris_kernel(level = "trace", skip(members))]
pub(crate) fn group_barrier(members: Members) {
    Channel::open(members, members.has_links()).barrier(CallWord::BARRIER.0);
}

#[iris_kernel(level = "trace", skip(members))]
pub(crate) fn agree(members: Members, call: u64, numbers: Numbers, payload_0: u64, payload_1: u64) {
    let channel = Channel::open(members, members.has_links());
    let own = channel.scratch::<u64>(members.index, MAX_NUMBERS);
    own[0] = numbers.a;
    own[1] = numbers.b;
    own[2] = numbers.c;
    own[3] = numbers.d;
    own[4] = numbers.e;
    own[5] = numbers.f;
    own[6] = numbers.g;
    own[7] = numbers.h;
    channel.payload(members.index)[0] = payload_0;
    channel.payload(members.index)[1] = payload_1;
    for step in 1..members.size {
        let member = members.after(step);
        let outbox = channel.outbox::<u64>(member, MAX_NUMBERS + 2);
        copy(own.tile::<MAX_NUMBERS>(0), outbox.tile::<MAX_NUMBERS>(0));
        outbox[MAX_NUMBERS] = payload_0;
        outbox[MAX_NUMBERS + 1] = payload_1;
    }
    channel.barrier(call);
    for step in 1..members.size {
        let member = members.after(step);
        let theirs = channel.inbox::<u64>(member, MAX_NUMBERS + 2);
        channel.payload(member)[0] = theirs[MAX_NUMBERS];
        channel.payload(member)[1] = theirs[MAX_NUMBERS + 1];
        for index in 0..MAX_NUMBERS {
            channel.require(own[index] == theirs[index], own[index], member, theirs[index]);
        }
    }
}
