//! The products that a group makes together: their checks, their agreement and their launches.

use std::ops::Range;

use iris::Result;
use iris::compiler::ir::Scalar;
use iris::kernel::Queue;
use iris::log::entry;
use iris::prelude::*;

use super::bias::told_of;
use super::operands::{Operand, Operands, bias_or_empty, size};
use super::order::Turn;
use super::shallow::{self, Part, Posting};
use super::tiling::{Tiling, with_tile};
use super::{MatmulWorkspace, Style, bundle, gather, multiply, ring, tiles};
use crate::collective::Group;

/// The way in which a matrix is cut into one share for each member. [`Group::share`] tells where.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Split {
    /// Each member has some of the rows.
    Rows,
    /// Each member has some of the columns.
    Columns,
}

impl Split {
    /// The place in a size of the length that is cut.
    fn axis(self) -> usize {
        self as usize
    }

    /// The rows or the columns of `matrix` in `range`.
    fn cut<T: Element>(self, matrix: &Buffer<T>, range: Range<usize>) -> Result<Buffer<T>> {
        match self {
            Self::Rows => matrix.block(range, ..),
            Self::Columns => matrix.block(.., range),
        }
    }
}

/// Matrix products, fused with a collective so that each tile travels as soon as it is computed.
///
/// Each adds `bias`, if there is one, once to every row. Sums are kept in `f32`, between members too, and rounded
/// once. Any matrix may be a block of a larger one, but `out` must not overlap the others.
///
/// A matrix that holds a share has the size of the first member's on every member. Where the members do not divide
/// the whole, the last ones' spare rows or columns are neither read nor written.
impl Group {
    /// This member's part of `0..len`. Each member has `len.div_ceil(size)`, until none is left.
    pub fn share(&self, len: usize) -> Range<usize> {
        tiles::share(len, self.size(), self.index())
    }

    /// Sets every member's `out` to the sum of all members' `a × b`. All get the same bits.
    ///
    /// Members may differ in the columns of `a`. They must give the same `out` and `workspace`. They give the same `bias`,
    /// or one gives it and the others give `None` or zeros.
    #[entry(module = Collective, source = self.stream(), fields(replica_groups = self.replica_groups()))]
    pub fn matmul_all_reduce<T: Factor, U: Factor>(
        &self,
        a: &Buffer<T>,
        b: &Buffer<T>,
        bias: Option<&Buffer<U>>,
        out: &Buffer<U>,
        workspace: &MatmulWorkspace,
    ) -> Result<()> {
        let operands = Operands::new("matmul_all_reduce", a, b, bias, out);
        self.require_one_host(operands.operation)?;
        let whole @ [rows, cols] = operands.product()?;
        operands.require(Operand::Out, whole, &"the size of the product")?;
        operands.check_rest()?;
        bundle::include_sum::<T, U>(self, bias.is_some(), &|tiling, style| {
            with_tile!(tiling, ring::matmul_all_reduce::kernel::<T, U, M, N, K>(style))
        })?;
        let bias = &bias_or_empty(bias, out)?;
        let numbers = [
            ("rows", rows),
            ("columns", cols),
            ("heap offset of out", out.heap_offset() as usize),
            ("row stride of out", out.row_stride()),
        ];
        let (_turn, posting) = self.start_sum(operands.operation, &numbers, workspace, [a, b], bias)?;
        if self.size() == 1 {
            return multiply(self.stream(), a, b, bias, out);
        }
        let ((tiling, style), has_posted) =
            (self.plan(workspace.programs(), whole, 1, false, out), posting == Posting::Posted);
        if has_posted {
            let (start, out) = ([self.share(rows).start, 0], &out.slice_rows(self.share(rows))?);
            Part { whole, start, out, is_for_all: true }.sum::<T>(self, workspace, tiling, style)?;
        }
        with_tile!(tiling, {
            let grid = (rows.div_ceil(M) * cols.div_ceil(N)).div_ceil(self.size()).min(workspace.programs());
            ring::matmul_all_reduce::launch::<T, U, M, N, K>(
                self.stream(),
                grid,
                self,
                workspace,
                a,
                b,
                self.heap(),
                out,
                Style { has_posted, ..style },
            )
        })?;
        self.barrier()
    }

    /// Sets each member's `out` to its share of the sum of all members' `a × b`.
    ///
    /// Members may differ in the columns of `a`, and must give the same `workspace`. `bias` has an element for each
    /// column of `b`, and is given as in [`matmul_all_reduce`](Self::matmul_all_reduce).
    #[entry(module = Collective, source = self.stream(), fields(replica_groups = self.replica_groups()))]
    pub fn matmul_reduce_scatter<T: Factor, U: Factor>(
        &self,
        a: &Buffer<T>,
        b: &Buffer<T>,
        bias: Option<&Buffer<U>>,
        out: &Buffer<U>,
        split: Split,
        workspace: &MatmulWorkspace,
    ) -> Result<()> {
        let operands = Operands::new("matmul_reduce_scatter", a, b, bias, out);
        self.require_one_host(operands.operation)?;
        let whole = operands.product()?;
        let part @ [rows, cols] = self.size_of_share(whole, split);
        operands.require(Operand::Out, part, &self.explain_share(whole, split))?;
        operands.check_rest()?;
        bundle::include_sum::<T, U>(self, bias.is_some(), &|tiling, style| {
            with_tile!(tiling, ring::matmul_reduce_scatter::kernel::<T, U, M, N, K>(split, style))
        })?;
        let bias = &bias_or_empty(bias, out)?;
        let numbers = [("rows", whole[0]), ("columns", whole[1]), ("split axis", split.axis())];
        let (_turn, posting) = self.start_sum(operands.operation, &numbers, workspace, [a, b], bias)?;
        if self.size() == 1 {
            return multiply(self.stream(), a, b, bias, out);
        }
        let ((tiling, style), has_posted) =
            (self.plan(workspace.programs(), part, self.size(), false, out), posting == Posting::Posted);
        if has_posted {
            let (own, mut start) = (self.share(whole[split.axis()]), [0; 2]);
            start[split.axis()] = own.start;
            let out = &split.cut(out, 0..own.len())?;
            Part { whole, start, out, is_for_all: false }.sum::<T>(self, workspace, tiling, style)?;
        }
        with_tile!(tiling, {
            let (stream, grid) =
                (self.stream(), (rows.div_ceil(M) * cols.div_ceil(N)).min(workspace.programs()));
            ring::matmul_reduce_scatter::launch::<T, U, M, N, K>(
                stream,
                grid,
                self,
                workspace,
                a,
                b,
                self.heap(),
                out,
                split,
                Style { has_posted, ..style },
            )
        })?;
        // Peers may still be reading what this member has posted.
        if posting == Posting::Nobody { Ok(()) } else { self.barrier() }
    }

    /// Sets each member's `out` to the product of the matrix whose shares are the members' `a`, and its own `b`.
    ///
    /// Members must give the same `a`, whose shares are read where they are. They may differ in the columns of `b`.
    ///
    /// A member that gives `None` for `bias` takes the others'. It is an error if theirs differ, or do not fit its columns.
    #[entry(module = Collective, source = self.stream(), fields(replica_groups = self.replica_groups()))]
    pub fn all_gather_matmul<T: Factor, U: Factor>(
        &self,
        a: &Buffer<T>,
        b: &Buffer<T>,
        bias: Option<&Buffer<U>>,
        out: &Buffer<U>,
        split: Split,
    ) -> Result<()> {
        let operands = Operands::new("all_gather_matmul", a, b, bias, out);
        self.require_one_host(operands.operation)?;
        let ([rows, _], [depth, cols]) = (size(out), size(b));
        let part = self.size_of_share([rows, depth], split);
        operands.require(Operand::Out, [rows, cols], &"with the columns of `b`")?;
        operands.require(Operand::A, part, &self.explain_share([rows, depth], split))?;
        operands.check_rest()?;
        bundle::include_product(self.stream().device(), bias.is_some(), &|tiling, style| match split {
            Split::Rows => with_tile!(tiling, gather::all_gather_rows_matmul::kernel::<T, U, M, N, K>(style)),
            Split::Columns => {
                with_tile!(tiling, gather::all_gather_columns_matmul::kernel::<T, U, M, N, K>(style))
            }
        })?;
        let bias = &bias_or_empty(bias, out)?;
        self.agree_and_tell(
            operands.operation,
            T::SCALAR,
            &[
                ("rows", rows),
                ("rows of b", depth),
                ("split axis", split.axis()),
                ("heap offset of a", a.heap_offset() as usize),
                ("row stride of a", a.row_stride()),
            ],
            told_of(bias),
        )?;
        let (stream, shares) = (self.stream(), if split == Split::Rows { self.size() } else { 1 });
        let (tiling, style) = self.plan(stream.threads(), [part[0], cols], shares, !bias.is_empty(), out);
        with_tile!(tiling, {
            let grid = [part[0].div_ceil(M) * cols.div_ceil(N), shares];
            match split {
                Split::Rows => gather::all_gather_rows_matmul::launch::<T, U, M, N, K>(
                    stream,
                    grid,
                    self,
                    a,
                    b,
                    bias,
                    self.heap(),
                    out,
                    style,
                ),
                Split::Columns => gather::all_gather_columns_matmul::launch::<T, U, M, N, K>(
                    stream,
                    grid,
                    self,
                    a,
                    b,
                    bias,
                    self.heap(),
                    out,
                    style,
                ),
            }
        })?;
        // Peers may still be reading `a` and `bias`.
        self.barrier()
    }

    /// Sets every member's `out` to the matrix whose shares are the members' `a × b`.
    ///
    /// Members must give the same `out`. `bias` has an element for each column of this member's `b`, and goes to this
    /// member's share. `None` is as in [`all_gather_matmul`](Self::all_gather_matmul).
    #[entry(module = Collective, source = self.stream(), fields(replica_groups = self.replica_groups()))]
    pub fn matmul_all_gather<T: Factor, U: Factor>(
        &self,
        a: &Buffer<T>,
        b: &Buffer<T>,
        bias: Option<&Buffer<U>>,
        out: &Buffer<U>,
        split: Split,
    ) -> Result<()> {
        let operands = Operands::new("matmul_all_gather", a, b, bias, out);
        self.require_one_host(operands.operation)?;
        let (whole, [_, depth]) = (size(out), size(a));
        let part @ [rows, cols] = self.size_of_share(whole, split);
        operands.product()?;
        let reason = format_args!("so that the product is {}", self.explain_share(whole, split));
        operands.require(Operand::A, [rows, depth], &reason)?;
        operands.require(Operand::B, [depth, cols], &reason)?;
        operands.check_rest()?;
        bundle::include_product(self.stream().device(), bias.is_some(), &|tiling, style| {
            with_tile!(tiling, gather::matmul_all_gather::kernel::<T, U, M, N, K>(style))
        })?;
        let own = &split.cut(out, self.share(whole[split.axis()]))?;
        let [rows, cols] = size(own);
        let bias = bias_or_empty(bias, out)?;
        let bias = &bias.slice(..bias.len().min(cols))?;
        self.agree_and_tell(
            operands.operation,
            U::SCALAR,
            &[
                ("rows", whole[0]),
                ("columns", whole[1]),
                ("split axis", split.axis()),
                ("heap offset of out", out.heap_offset() as usize),
                ("row stride of out", out.row_stride()),
            ],
            told_of(bias),
        )?;
        let (tiling, style) = self.plan(self.stream().threads(), part, 1, !bias.is_empty(), out);
        let (a, b) = (&a.slice_rows(..rows)?, &b.block(.., ..cols)?);
        with_tile!(tiling, {
            let grid = rows.div_ceil(M) * cols.div_ceil(N);
            gather::matmul_all_gather::launch::<T, U, M, N, K>(
                self.stream(),
                grid,
                self,
                a,
                b,
                bias,
                self.heap(),
                own,
                style,
            )
        })?;
        self.barrier()
    }

    /// Takes the workspace over for a sum of products, and agrees on the call and its `numbers`. The caller keeps the
    /// turn until it has queued all of the call.
    #[track_caller]
    fn start_sum<'w, T: Factor, U: Factor>(
        &self,
        operation: &'static str,
        numbers: &[(&'static str, usize)],
        workspace: &'w MatmulWorkspace,
        [a, b]: [&Buffer<T>; 2],
        bias: &Buffer<U>,
    ) -> Result<(Turn<'w>, Posting)> {
        let turn = workspace.turns.take(self);
        let of_any_sum = [
            ("bits in a factor", 8 * size_of::<T>()),
            ("exponent bits in a factor", exponent_bits(T::SCALAR)),
            ("heap offset of workspace", workspace.heap_offset()),
            ("other groups' earlier calls on the workspace", turn.calls_of_others),
        ];
        let numbers = [numbers, &of_any_sum].concat();
        let agree = || self.agree_and_tell(operation, U::SCALAR, &numbers, told_of(bias));
        // If a peer has put the other group's call last, that call never ends. So compare before waiting for it.
        if turn.follows_another_group {
            agree()?;
        }
        turn.begin(self.stream())?;
        let posting =
            if self.size() == 1 { Posting::Nobody } else { shallow::post(self.stream(), workspace, a, b)? };
        agree()?;
        Ok((turn, posting))
    }

    fn size_of_share(&self, mut whole: [usize; 2], split: Split) -> [usize; 2] {
        whole[split.axis()] = whole[split.axis()].div_ceil(self.size());
        whole
    }

    fn explain_share(&self, whole: [usize; 2], split: Split) -> impl std::fmt::Display {
        let (members, lines) = (self.size(), ["rows", "columns"][split.axis()]);
        std::fmt::from_fn(move |f| write!(f, "one of {members} shares of the {lines} of {whole:?}"))
    }

    /// How to compute `count` matrices of this `size`, of which `out` keeps some or all. The members of a ring must
    /// choose alike, so there `threads` is the workspace's, which is the least of any rank.
    fn plan<U: Factor>(
        &self,
        threads: usize,
        size: [usize; 2],
        count: usize,
        has_bias: bool,
        out: &Buffer<U>,
    ) -> (Tiling, Style) {
        let device = self.stream().device();
        (
            Tiling::choose(device, threads, size, count),
            Style::new(device, out.len() * size_of::<U>(), has_bias),
        )
    }
}

/// What tells `f16` from `bf16`, as a number that means something in an error.
fn exponent_bits(factor: Scalar) -> usize {
    if factor == Scalar::F16 { 5 } else { 8 }
}
