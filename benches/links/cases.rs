//! What is run, and the least that its busiest link could carry. docs/links.md derives each bound.

use std::fmt;

use bytesize::ByteSize;
use iris::prelude::*;
use strum::VariantArray;

use crate::calls::Call;
use crate::calls::collective::{Collective, CollectiveCall, Home, Layout};
use crate::calls::product::{Form, Product, ProductCall};

const ELEMENT_BYTES: usize = size_of::<bf16>();

/// The multiprocessors of an H100, which a collective's grid depends on.
pub const H100_MULTIPROCESSORS: usize = 132;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Family {
    Collectives,
    Products,
}

impl Family {
    /// The products get a small card, so that each block has several tiles even of a small result.
    pub fn multiprocessors(self) -> usize {
        match self {
            Self::Collectives => H100_MULTIPROCESSORS,
            Self::Products => 16,
        }
    }

    pub fn cases(self, gpus: usize, sizes: &[usize]) -> Vec<Case> {
        let mut operations = Vec::new();
        match self {
            Self::Collectives => {
                for &collective in Collective::VARIANTS {
                    let layouts = sizes.iter().map(|&bytes| Layout::new(collective, gpus, bytes));
                    let homes = |layout| {
                        [Home::Symmetric, Home::Foreign].map(|home| Operation::Collective(layout, home))
                    };
                    let count = if collective == Collective::Barrier { 1 } else { usize::MAX };
                    operations.extend(layouts.flat_map(homes).take(count));
                }
            }
            Self::Products => {
                for &product in Product::VARIANTS {
                    let depth = if product == Product::AllGatherMatmul { 128 } else { 64 };
                    let shape = [1024_usize.next_multiple_of(128 * gpus), 1024, depth];
                    let forms = product.fused_forms().iter().copied().chain([Form::Separate]);
                    operations.extend(forms.map(|form| Operation::Product(product, form, shape)));
                }
            }
        }
        operations.into_iter().map(|operation| Case { operation, gpus }).collect()
    }
}

/// The name of each operation.
pub fn names() -> impl Iterator<Item = &'static str> {
    Collective::VARIANTS.iter().map(<&str>::from).chain(Product::VARIANTS.iter().map(<&str>::from))
}

#[derive(Clone, Copy)]
pub enum Operation {
    Collective(Layout, Home),
    /// The shape is M, N and K.
    Product(Product, Form, [usize; 3]),
}

#[derive(Clone, Copy)]
pub struct Case {
    pub operation: Operation,
    pub gpus: usize,
}

impl Case {
    pub fn name(&self) -> &'static str {
        match self.operation {
            Operation::Collective(layout, _) => layout.collective.into(),
            Operation::Product(product, ..) => product.into(),
        }
    }

    pub fn variant(&self) -> String {
        match self.operation {
            Operation::Collective(_, home) => home.to_string(),
            Operation::Product(_, form, _) => form.to_string(),
        }
    }

    /// The collective that the operation is, or that it contains.
    fn layout(&self) -> Layout {
        let (collective, len) = match self.operation {
            Operation::Collective(layout, _) => return layout,
            Operation::Product(Product::MatmulAllReduce, _, [m, n, _]) => (Collective::AllReduce, m * n),
            Operation::Product(Product::MatmulReduceScatter, _, [m, n, _]) => {
                (Collective::ReduceScatter, m * n)
            }
            Operation::Product(Product::AllGatherMatmul, _, [m, _, k]) => (Collective::AllGather, m * k),
            Operation::Product(Product::MatmulAllGather, _, [m, n, _]) => (Collective::AllGather, m * n),
        };
        Layout { collective, ranks: self.gpus, len }
    }

    /// The size of the whole array that the collective works on.
    pub fn bytes(&self) -> usize {
        self.layout().len * ELEMENT_BYTES
    }

    /// The fewest bytes that any algorithm puts on its busiest link, if the switch only forwards.
    pub fn bound(&self) -> f64 {
        let (layout, whole, gpus) = (self.layout(), self.bytes() as f64, self.gpus as f64);
        match layout.collective {
            Collective::AllReduce => 2.0 * whole * (gpus - 1.0) / gpus,
            Collective::AllGather | Collective::ReduceScatter | Collective::AllToAll => {
                whole * (gpus - 1.0) / gpus
            }
            Collective::AllToAllV => {
                let busier_link = |own| {
                    let peers = (0..self.gpus).filter(move |&peer| peer != own);
                    let sent: usize = peers.clone().map(|peer| layout.between(own, peer)).sum();
                    sent.max(peers.map(|peer| layout.between(peer, own)).sum())
                };
                ((0..self.gpus).map(busier_link).max().unwrap_or(0) * ELEMENT_BYTES) as f64
            }
            Collective::Broadcast | Collective::Reduce | Collective::Send | Collective::SendReceive => whole,
            Collective::Barrier => 0.0,
        }
    }

    pub fn call<'a>(&self, ctx: &'a Context) -> iris::Result<Box<dyn Call + 'a>> {
        Ok(match self.operation {
            Operation::Collective(layout, home) => Box::new(CollectiveCall::new(ctx, layout, home)?),
            Operation::Product(product, form, shape) => {
                Box::new(ProductCall::new(ctx, product, form, shape)?)
            }
        })
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let size = ByteSize(self.bytes() as u64);
        write!(f, "{} of {size}, {}, on {} GPUs", self.name(), self.variant(), self.gpus)
    }
}
