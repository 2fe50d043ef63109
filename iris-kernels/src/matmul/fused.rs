//! The products that a group makes together: their checks, their agreement and their launches.

use std::ops::Range;

use iris::kernel::Queue;
use iris::log::entry;
use iris::prelude::*;
use iris::{DType, Result};

use super::bias::bias_payload;
use super::gather::{all_gather_columns_matmul, all_gather_rows_matmul, matmul_all_gather};
use super::operands::{Operands, bias_or_empty, size};
use super::shallow::{self, Posting, sum_of_posted};
use super::staged::{Staging, all_gather_staged_matmul};
use super::sum::{matmul_all_reduce, matmul_reduce_scatter};
use super::tiling::{Tiling, with_tile};
use super::{MatmulWorkspace, PartialSums, Style, bundle, multiply, tiles};
use crate::collective::Group;

/// Which way a matrix is cut into one share for each member. [`Group::share`] gives the range of this member's share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Split {
    /// Each member has some of the rows.
    Rows,
    /// Each member has some of the columns.
    Columns,
}

impl Split {
    /// The index in `[rows, columns]` of the length that is cut.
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
/// Each adds `bias`, if there is one, once to every row. Sums are kept in `f32`, and rounded once unless
/// [`PartialSums`] says otherwise. Any matrix may be a block of a larger one, but `out` must not overlap the others.
///
/// On every member, a matrix that holds a share has the size of the first member's share. If the whole does not divide
/// evenly, the last members have spare rows or columns, which are neither read nor written.
impl Group {
    /// This member's part of `0..len`. Each member has `len.div_ceil(size)`, until none is left.
    pub fn share(&self, len: usize) -> Range<usize> {
        tiles::share(len, self.size(), self.index())
    }

    /// Sets every member's `out` to the sum of all members' `a × b`. All get the same bits.
    ///
    /// Members may differ in the columns of `a`. They must give the same `out` and `workspace`. They give the same `bias`,
    /// or one gives it and the others give `None` or zeros.
    #[entry(module = Collective, fields(replica_groups = self.replica_groups()))]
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
        operands.require(operands.out, operands.product()?, &"the size of the product")?;
        self.sum_products::<T, U, false>(&operands, [a, b], bias, out, Split::Rows, workspace)
    }

    /// Sets each member's `out` to its share of the sum of all members' `a × b`.
    ///
    /// Members may differ in the columns of `a`, and must give the same `workspace`. `bias` has an element for each
    /// column of `b`, and is given as in [`matmul_all_reduce`](Self::matmul_all_reduce).
    #[entry(module = Collective, fields(replica_groups = self.replica_groups()))]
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
        let part = self.size_of_share(whole, split);
        operands.require(operands.out, part, &self.explain_share(whole, split))?;
        self.sum_products::<T, U, true>(&operands, [a, b], bias, out, split, workspace)
    }

    /// Sets each member's `out` to the product of the matrix whose shares are the members' `a`, and its own `b`.
    ///
    /// Members must give the same `a`. They may differ in the columns of `b`.
    ///
    /// A member that gives `None` for `bias` takes the others'. It is an error if theirs differ, or do not fit its columns.
    #[entry(module = Collective, fields(replica_groups = self.replica_groups()))]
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
        operands.require(operands.out, [rows, cols], &"with the columns of `b`")?;
        operands.require(operands.a, part, &self.explain_share([rows, depth], split))?;
        operands.check_bias_and_overlap()?;
        let (stream, heap) = (self.stream(), &self.local.heap);
        let direct = |tiling, style| match split {
            Split::Rows => with_tile!(tiling, all_gather_rows_matmul::kernel(style)),
            Split::Columns => with_tile!(tiling, all_gather_columns_matmul::kernel(style)),
        };
        let staged =
            |tiling, style| with_tile!(with_links tiling, all_gather_staged_matmul::kernel(split, style));
        bundle::include_gather(stream, bias.is_some(), &direct, &staged)?;
        let bias = &bias_or_empty(bias, out)?;
        let numbers = [
            ("rows", rows),
            ("rows of b", depth),
            ("split axis", split.axis()),
            ("heap offset of a", a.heap_offset() as usize),
            ("row stride of a", a.row_stride()),
        ];
        self.agree_with_payload(operands.operation, T::DTYPE, &numbers, bias_payload(bias))?;
        let shares = if split == Split::Rows { self.size() } else { 1 };
        let tiling = Tiling::choose(stream.device(), stream.threads(), [part[0], cols], shares);
        let grid = [tiling.tiles([part[0], cols]), shares];
        let style = Style::for_result(stream, out, !bias.is_empty());
        // A lone column of tiles reads each element of `a` only once, even with no copy.
        let needs_copy = style.has_links && self.size() > 1 && cols > tiling.size()[1];
        let staging = if needs_copy { Staging::new(&self.local.scratch()?, tiling, depth)? } else { None };
        if let Some(staging) = &staging {
            staging.clear(stream)?;
            let grid = self.local.tuning.resident_programs;
            with_tile!(with_links tiling, all_gather_staged_matmul::launch(
                stream, grid, self, staging, a, b, bias, heap, out, split, style,
            ))?;
        } else if split == Split::Rows {
            with_tile!(
                tiling,
                all_gather_rows_matmul::launch(stream, grid, self, a, b, bias, heap, out, style)
            )?;
        } else {
            with_tile!(
                tiling,
                all_gather_columns_matmul::launch(stream, grid, self, a, b, bias, heap, out, style)
            )?;
        }
        // Peers may still be reading `a` and `bias`.
        self.barrier()
    }

    /// Sets every member's `out` to the matrix whose shares are the members' `a × b`.
    ///
    /// Members must give the same `out`. `bias` has an element for each column of this member's `b`, and goes to this
    /// member's share. `None` is as in [`all_gather_matmul`](Self::all_gather_matmul).
    #[entry(module = Collective, fields(replica_groups = self.replica_groups()))]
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
        operands.require(operands.a, [rows, depth], &reason)?;
        operands.require(operands.b, [depth, cols], &reason)?;
        operands.check_bias_and_overlap()?;
        let (stream, heap) = (self.stream(), &self.local.heap);
        let kernel = |tiling, style| with_tile!(tiling, matmul_all_gather::kernel(style));
        bundle::include_product(stream, bias.is_some(), &kernel)?;
        let own = &split.cut(out, self.share(whole[split.axis()]))?;
        let ([rows, cols], bias) = (size(own), bias_or_empty(bias, out)?);
        let bias = &bias.slice(..bias.len().min(cols))?;
        let numbers = [
            ("rows", whole[0]),
            ("columns", whole[1]),
            ("split axis", split.axis()),
            ("heap offset of out", out.heap_offset() as usize),
            ("row stride of out", out.row_stride()),
        ];
        self.agree_with_payload(operands.operation, U::DTYPE, &numbers, bias_payload(bias))?;
        let tiling = Tiling::choose(stream.device(), stream.threads(), part, 1);
        let (grid, style) = (tiling.tiles([rows, cols]), Style::for_result(stream, out, !bias.is_empty()));
        let (a, b) = (&a.slice_rows(..rows)?, &b.block(.., ..cols)?);
        with_tile!(tiling, matmul_all_gather::launch(stream, grid, self, a, b, bias, heap, own, style))?;
        // Peers may still be writing to this member's `out`.
        self.barrier()
    }

    /// Runs `matmul_reduce_scatter` if `SCATTERS`, and else `matmul_all_reduce`, once the sizes have been checked.
    /// `SCATTERS` is a constant so that rustc compiles only the kernel that is used.
    #[track_caller]
    fn sum_products<T: Factor, U: Factor, const SCATTERS: bool>(
        &self,
        operands: &Operands,
        [a, b]: [&Buffer<T>; 2],
        bias: Option<&Buffer<U>>,
        out: &Buffer<U>,
        split: Split,
        workspace: &MatmulWorkspace,
    ) -> Result<()> {
        operands.check_bias_and_overlap()?;
        let (stream, heap, whole @ [rows, cols]) = (self.stream(), &self.local.heap, operands.product()?);
        let partial_sums = workspace.partial_sums::<U>();
        bundle::include_sum::<T, U>(stream, bias.is_some(), &|tiling, style| {
            let style = Style { partial_sums, ..style };
            match const { SCATTERS } {
                true => with_tile!(tiling, matmul_reduce_scatter::kernel(split, style)),
                false => with_tile!(tiling, matmul_all_reduce::kernel(style)),
            }
        })?;
        let bias = &bias_or_empty(bias, out)?;

        // The ticket is held until all of this call has been queued.
        let mut ticket = workspace.order.lock().take_ticket(self);
        let of_out =
            [("heap offset of out", out.heap_offset() as usize), ("row stride of out", out.row_stride())];
        let sum_type = if partial_sums == PartialSums::Rounded { U::DTYPE } else { DType::F32 };
        let of_both = [
            ("bits of precision in a factor", precision(T::DTYPE)),
            ("bits of precision in a partial sum", precision(sum_type)),
            ("heap offset of workspace", workspace.heap_offset()),
            ("other groups' earlier calls on the workspace", ticket.calls_of_others),
        ];
        let of_kind: &[_] = if SCATTERS { &[("split axis", split.axis())] } else { &of_out };
        let numbers = [&[("rows", rows), ("columns", cols)], of_kind, &of_both].concat();
        let agree = || self.agree_with_payload(operands.operation, U::DTYPE, &numbers, bias_payload(bias));
        // If a peer has ordered the other group's call after this one, that call never ends. So compare before waiting.
        if ticket.follows_another_group {
            agree()?;
        }
        ticket.begin(stream)?;
        if self.size() == 1 {
            agree()?;
            return multiply(stream, a, b, bias, out);
        }
        let posting = shallow::post(stream, workspace, a, b)?;
        agree()?;

        // All members must choose the same tiling, so use the workspace's programs, which are the same on all.
        let (programs, shares) = (workspace.programs, if SCATTERS { self.size() } else { 1 });
        let tiling = Tiling::choose(stream.device(), programs, size(out), shares);
        let style = Style::for_result(stream, out, false);
        if posting == Posting::Posted {
            let own = self.share(whole[split.axis()]);
            let (top, left) = if split == Split::Rows { (own.start, 0) } else { (0, own.start) };
            let out = &split.cut(out, if SCATTERS { 0..own.len() } else { own })?;
            let tiling = tiling.on_host();
            with_tile!(on_host tiling, sum_of_posted::launch(
                stream, tiling.tiles(size(out)), self, workspace, rows, cols, top, left, heap, out, !SCATTERS, style,
            ))?;
        }
        let grid = (tiling.tiles(size(out)) * shares).min(programs);
        let slots = workspace.rows_of_slots::<U>(tiling, self.size());
        let style = Style { has_posted: posting == Posting::Posted, partial_sums, ..style };
        if const { SCATTERS } {
            with_tile!(
                tiling,
                matmul_reduce_scatter::launch(
                    stream, grid, self, workspace, slots, a, b, heap, out, split, style
                )
            )?;
        } else {
            with_tile!(
                tiling,
                matmul_all_reduce::launch(stream, grid, self, workspace, slots, a, b, heap, out, style)
            )?;
        }
        // Peers may still be writing to this member's `out`, or reading what it has posted.
        if SCATTERS && posting == Posting::Nobody { Ok(()) } else { self.barrier() }
    }

    fn size_of_share(&self, mut whole: [usize; 2], split: Split) -> [usize; 2] {
        whole[split.axis()] = whole[split.axis()].div_ceil(self.size());
        whole
    }

    fn explain_share(&self, whole: [usize; 2], split: Split) -> impl std::fmt::Display {
        let (members, lines) = (self.size(), ["rows", "columns"][split.axis()]);
        std::fmt::from_fn(move |f| write!(f, "one of {members} shares of the {lines} of {whole:?}"))
    }
}

/// The bits of a factor's significand. They tell the types apart, by a number that makes sense in an error.
fn precision(factor: DType) -> usize {
    match factor {
        DType::BF16 => bf16::MANTISSA_DIGITS as usize,
        DType::F16 => f16::MANTISSA_DIGITS as usize,
        _ => f32::MANTISSA_DIGITS as usize,
    }
}
