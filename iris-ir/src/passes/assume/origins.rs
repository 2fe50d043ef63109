//! Which parameter each address points into, and so which accesses cannot overlap.

use std::collections::{HashMap, HashSet};

use crate::ir::{self, Fact, Kernel, Op, Param, Region, Scalar, Value};

/// What a kernel's [`Fact::Disjoint`]s say about its addresses.
#[derive(Default)]
pub struct Origins {
    /// The parameter of which each address is an offset, if that is known.
    params: HashMap<Value, Param>,
    /// Each pair is here in both orders.
    disjoint: HashSet<(Param, Param)>,
    /// The origin of each write. `None` stands for those that may be anywhere.
    written: HashSet<Option<Param>>,
}

impl Origins {
    /// Analyses `kernel`.
    pub fn new(kernel: &Kernel) -> Self {
        let params = kernel.params.iter().copied().zip((0..).map(Param));
        let params = params.filter(|&(value, _)| kernel.type_of(value).scalar == Scalar::Ptr).collect();
        let mut origins = Self { params, ..Self::default() };
        for fact in &kernel.facts {
            if let Fact::Disjoint([a, b]) = fact {
                origins.disjoint.extend([(a.base, b.base), (b.base, a.base)]);
            }
        }
        for inst in ir::instructions(&kernel.body) {
            if let Op::Offset { address, .. } = inst.op {
                origins.params.extend(origins.of(address).map(|param| (inst.results[0], param)));
            }
            match inst.op.effects().writes {
                Some(Region::Access(access)) => _ = origins.written.insert(origins.of(access.base)),
                Some(_) => _ = origins.written.insert(None),
                None => {}
            }
        }
        origins
    }

    /// The parameter that `address` points into.
    pub fn of(&self, address: Value) -> Option<Param> {
        self.params.get(&address).copied()
    }

    /// Whether accesses at these two base addresses are known to share no byte.
    pub fn are_disjoint(&self, a: Value, b: Value) -> bool {
        self.are_apart(self.of(a), self.of(b))
    }

    /// Whether the facts rule out that the kernel writes what it reads at the base `address`.
    pub fn is_read_only(&self, address: Value) -> bool {
        !self.disjoint.is_empty()
            && self.written.iter().all(|&written| self.are_apart(written, self.of(address)))
    }

    fn are_apart(&self, a: Option<Param>, b: Option<Param>) -> bool {
        a.zip(b).is_some_and(|pair| self.disjoint.contains(&pair))
    }
}
