//! Random loops of matrix products, on small whole numbers so that every order of adding gives the same bits.

use iris_compiler::ir::BinaryOp::{Add, And, Max, Mul, Sub};
use iris_compiler::ir::Comparison::{Eq, Ge, Gt, Lt};
use iris_compiler::ir::Scalar::{BF16, F16, F32, Ptr, U64};
use iris_compiler::ir::{Access, AtomicOp, Axis, Cause, Dot, Factor, Label, LoadCache, Op, Ordering};
use iris_compiler::ir::{Permutation, Reduction, Scalar, Scope, Shape, StoreCache, Type, Value};

use super::matrices::{Heap, Matrix};
use super::{Generator, Mix};
use crate::case::{Case, Pattern};

/// What a kernel's products are chosen from.
struct Choices {
    elements: &'static [Scalar],
    rows: &'static [u32],
    cols: &'static [u32],
    depths: &'static [u32],
}

const ANY: Choices = Choices {
    elements: &[F16, BF16, F32],
    rows: &[2, 5, 8, 16, 24, 32, 64],
    cols: &[2, 5, 8, 16, 24, 32, 64],
    depths: &[3, 8, 16, 16, 32, 64],
};
/// The products that suit the largest matrix instructions.
const REGULAR: Choices =
    Choices { elements: &[F16, BF16], rows: &[64], cols: &[16, 32, 64], depths: &[16, 16, 32, 64] };

/// A kernel with one loop of products, and a few random statements on its results. Every third seed gives
/// [regular](REGULAR) products, so that even a few cases have one.
pub fn generate_products(seed: u64) -> Case {
    let mut generator = Generator::new(seed, Mix::Tiles);
    let choices = if seed.is_multiple_of(3) { &REGULAR } else { &ANY };
    let heap = Heap::new(generator.random.pick(choices.elements));
    let results = if generator.random.percent(65) {
        generator.matmul(heap, choices)
    } else {
        generator.attention(heap, choices)
    };
    generator.shapes.clear();
    for value in results {
        let ty = generator.builder.kernel.type_of(value);
        let variable = generator.whole(value, ty);
        generator.show(variable);
        generator.variables.push(variable);
        generator.shapes.extend(ty.shape);
    }
    (generator.scalars, generator.statements_left) = (vec![F32, heap.element()], generator.random.below(5));
    generator.statements();
    let pattern = Pattern { seed: generator.random.word(), scalars: heap.0.into(), is_small: true };
    generator.finish([1; 3], pattern)
}

/// A loop that walks from zero up to `end`.
#[derive(Clone, Copy)]
struct Walk {
    end: u64,
    step: u32,
    /// The address of a few words, each between 0 and 3.
    words: Value,
}

/// What the body of a [`Walk`] is given.
struct Round<'a> {
    walk: Walk,
    position: Value,
    carried: &'a [Value],
    /// The scope around the loop.
    exit: Label,
}

impl Generator {
    fn matmul(&mut self, heap: Heap, choices: &Choices) -> Vec<Value> {
        let (rows, cols) = (self.random.pick(choices.rows), self.random.pick(choices.cols));
        let walk = self.any_walk(heap, choices);
        let ((top, height), (left, width)) = (self.place(rows), self.place(cols));
        let depths = [(); 2]
            .map(|()| if self.random.percent(85) { walk.end } else { self.random.below(walk.end + 9) });
        let a = self.matrix(heap, Shape { rows, cols: walk.step }, [height, depths[0]]);
        let b = self.matrix(heap, Shape { rows: walk.step, cols }, [depths[1], width]);
        let mut acc = self.splat(Shape { rows, cols }, 0.0);
        // A second walk adds to the sums of the first, and uses shared memory again.
        for _ in 0..1 + u32::from(self.random.percent(12)) {
            acc = self.walk(walk, &[acc], |this, round| {
                this.disturb(round, a, [top, round.position]);
                let x = this.factor(a, [top, round.position], heap.element());
                this.disturb(round, a, [top, round.position]);
                let position = this.looked_up(round);
                let y = this.factor(b, [position, left], heap.element());
                let mut acc = round.carried[0];
                if this.random.percent(15) {
                    let word = this.word(round);
                    let addend = this.builder.cast(word, F32);
                    acc = this.builder.binary(Add, acc, addend);
                }
                let sum = this.dot(heap, x, y, acc);
                this.disturb(round, b, [round.position, left]);
                vec![sum]
            })[0];
        }
        vec![acc]
    }

    /// Two chained products with a softmax's reductions and broadcasts between them, but no exponential.
    fn attention(&mut self, heap: Heap, choices: &Choices) -> Vec<Value> {
        let (rows, head, walk) =
            (self.random.pick(choices.rows), self.random.pick(choices.depths), self.any_walk(heap, choices));
        let ((top, height), (left, width)) = (self.place(rows), self.place(head));
        let (out, scores) = (Shape { rows, cols: head }, Shape { rows, cols: walk.step });
        let q = self.matrix(heap, out, [height, width]);
        let k = self.matrix(heap, Shape { rows: head, cols: walk.step }, [width, walk.end]);
        let v = self.matrix(heap, Shape { rows: walk.step, cols: head }, [walk.end, width]);
        let queries = self.factor(q, [top, left], heap.element());
        let inits = [(out, 0.0), (Shape::line(rows), -99.0), (Shape::line(rows), 0.0)]
            .map(|(shape, it)| self.splat(shape, it));
        self.walk(walk, &inits, |this, round| {
            let &[acc, maxima, totals] = round.carried else { unreachable!() };
            let (keys, zero) = (this.factor(k, [left, round.position], heap.element()), this.float(F32, 0.0));
            let mut x = this.dot(heap, queries, keys, zero);
            if this.random.percent(30) {
                let (is_past, low) = (this.triangle(scores, round.position), this.float(F32, -99.0));
                x = this.builder.select(is_past, x, low);
            }
            if this.random.percent(25) {
                let least = this.reduced(Reduction::Min, x, scores, Axis::Rows);
                let least = this.broadcast(least, scores, Axis::Rows);
                x = this.builder.binary(Sub, x, least);
            }
            let greatest = this.reduced(Reduction::Max, x, scores, Axis::Cols);
            let new_maxima = this.builder.binary(Max, maxima, greatest);
            let (spread, floor) = (this.broadcast(new_maxima, scores, Axis::Cols), this.float(F32, -30.0));
            let below = this.builder.binary(Sub, x, spread);
            let weights = this.builder.binary(Max, below, floor);
            let (is_same, [one, two]) =
                (this.builder.compare(Eq, maxima, new_maxima), [1.0, 2.0].map(|it| this.float(F32, it)));
            let scale = this.builder.select(is_same, one, two);
            let scale = this.broadcast(scale, out, Axis::Cols);
            let (acc, sums) = (
                this.builder.binary(Mul, acc, scale),
                this.reduced(Reduction::Sum, weights, scores, Axis::Cols),
            );
            this.disturb(round, v, [round.position, left]);
            let (values, weights) = (
                this.factor(v, [round.position, left], heap.element()),
                this.builder.cast(weights, heap.element()),
            );
            let weights = this.whole_factor(weights, scores);
            vec![this.dot(heap, weights, values, acc), new_maxima, this.builder.binary(Add, totals, sums)]
        })
    }

    fn any_walk(&mut self, heap: Heap, choices: &Choices) -> Walk {
        let step = self.random.pick(choices.depths);
        let rounds = self.random.pick(&[0, 1, 2, 3, 4, 5, 5, 6, 6, 7]).min(256 / u64::from(step));
        let extra = if self.random.percent(40) { self.random.below(step.into()) } else { 0 };
        let words = self.argument("words", Ptr, heap.stretch(U64).0);
        Walk { end: rounds * u64::from(step) + extra, step, words }
    }

    /// Where a tile of `side` lanes starts along an axis that it does not walk, and the matrix's size there.
    fn place(&mut self, side: u32) -> (Value, u64) {
        let start = self.random.pick(&[0, 0, 0, 0, 0, 0, 0, 8, 8, 3]);
        let inside = if self.random.percent(70) { side.into() } else { self.random.below(side.into()) };
        (self.argument("start", U64, start), start + inside)
    }

    /// Appends the loop in one of the forms that `for`, `while` and `loop` have. `body` gives the next carried values.
    fn walk(
        &mut self,
        walk: Walk,
        inits: &[Value],
        body: impl FnOnce(&mut Self, &Round) -> Vec<Value>,
    ) -> Vec<Value> {
        let (end, zero, form) =
            (self.argument("end", U64, walk.end), self.number(0u32), self.random.below(4));
        let [exit, label] = [(); 2].map(|()| self.builder.kernel.new_label());
        let kernel = &mut self.builder.kernel;
        let [carried, results]: [Vec<_>; 2] =
            [(); 2].map(|()| inits.iter().map(|&it| kernel.new_value(kernel.type_of(it))).collect());
        let counter = kernel.new_value(U64.into());
        let leave = |values: &[Value]| Op::Break { label: exit, values: values.to_vec() };

        self.builder.open_block();
        let (is_empty, last) = (self.builder.compare(Eq, end, zero), self.with_number(Sub, end, 1u32));
        self.branch_if(is_empty, |_| leave(inits));
        self.builder.open_block();
        // The counter either is the position or counts the rounds.
        let (scale, step) = if self.random.percent(25) { (walk.step, 1) } else { (1, walk.step) };
        let position = self.with_number(Mul, counter, scale);
        let is_inside = self.builder.compare(Lt, position, end);
        let repeat = |this: &mut Self| {
            let mut values = body(this, &Round { walk, position, carried: &carried, exit });
            if form >= 2 {
                let (rest, step) = (this.builder.binary(Sub, last, position), this.number(walk.step));
                let is_last = this.builder.compare(Lt, rest, step);
                this.branch_if(is_last, |_| leave(&values));
            }
            values.push(this.with_number(Add, counter, step));
            Op::Continue { label, values }
        };
        let terminator = if form == 0 {
            self.branch_if(is_inside, repeat);
            leave(&carried)
        } else {
            if form == 1 {
                let is_done = self.builder.compare(Ge, position, end);
                self.branch_if(is_done, |_| leave(&carried));
            }
            repeat(self)
        };
        self.builder.effect(terminator);
        let (params, body) = ([&carried[..], &[counter]].concat(), self.builder.close_block());
        self.builder.effect(Op::Loop { label, params, inits: [inits, &[zero]].concat(), body });
        self.builder.effect(Op::Return);
        let body = self.builder.close_block();
        self.builder.push(Op::Scope { label: exit, body }, results.clone());
        results
    }

    /// Sometimes appends an effect or an exit, which a pipeline must keep in its place. `corner` is the round's tile.
    fn disturb(&mut self, round: &Round, matrix: Matrix, corner: [Value; 2]) {
        let (Walk { end, step, words, .. }, position, scope) = (round.walk, round.position, Scope::Device);
        let is_late = |this: &mut Self| {
            let limit = this.random.below(2 * end + 1);
            let limit = this.argument("limit", U64, limit);
            this.builder.compare(Gt, position, limit)
        };
        match self.random.below(60) {
            0..3 => {
                let (failed, fault) =
                    (is_late(self), self.builder.fault(Cause::SliceOutOfRange, [position; 2]));
                let stops = self.random.percent(70);
                self.builder.effect(if stops {
                    Op::Check { failed, fault }
                } else {
                    Op::Report { failed, lanes: None, fault }
                });
            }
            3 | 4 => {
                let mut leaves = is_late(self);
                if self.random.percent(50) {
                    let (word, one) = (self.word(round), self.number(1u32));
                    let is_large = self.builder.compare(Gt, word, one);
                    leaves = self.builder.binary(And, leaves, is_large);
                }
                self.branch_if(leaves, |_| Op::Break { label: round.exit, values: round.carried.to_vec() });
            }
            5 | 6 => {
                let (value, timeout) = (self.number(0u32), self.builder.fault_site(Cause::Timeout));
                self.builder.value(Op::Wait { address: words, until: Ge.into(), value, scope, timeout }, U64);
            }
            7 | 8 => {
                let (access, op) =
                    (Access { element: U64, base: words, lanes: None }, AtomicOp::Xor(self.number(1u32)));
                self.builder.value(Op::Atomic { access, op, ordering: Ordering::Release, scope }, U64);
            }
            // Overwrites this round's tile, or one that the next round loads.
            9..12 => {
                let ahead = self.random.pick(&[0, step]);
                let corner =
                    corner.map(|at| if at == position { self.with_number(Add, at, ahead) } else { at });
                let access = self.tile_of(matrix, corner);
                let mask = self.triangle(access.shape().unwrap(), position);
                let value = self.builder.cast(mask, access.element);
                self.builder.effect(Op::Store { access, value, cache: StoreCache::Default });
            }
            12 => {
                let (value, ty) = (round.carried[0], self.builder.kernel.type_of(round.carried[0]));
                let variable = self.whole(value, ty);
                self.show(variable);
            }
            _ => {}
        }
    }

    /// The round's position, or sometimes one that a table gives, as for the pages of a cache.
    fn looked_up(&mut self, round: &Round) -> Value {
        if self.random.percent(92) {
            return round.position;
        }
        let page = self.word(round);
        self.with_number(Mul, page, round.walk.step)
    }

    /// Loads a word between 0 and 3 that depends on the round.
    fn word(&mut self, round: &Round) -> Value {
        let offset = Op::Offset { address: round.walk.words, element: U64, index: round.position };
        let access = Access { element: U64, base: self.builder.value(offset, Ptr), lanes: None };
        self.builder.value(Op::Load { access, cache: LoadCache::Default }, U64)
    }

    fn dot(&mut self, heap: Heap, a: Factor, b: Factor, acc: Value) -> Value {
        let dot = Dot { element: heap.element(), a, b, acc };
        self.builder.value(Op::Dot(dot), Type { scalar: F32, shape: Some(dot.shape()) })
    }

    fn splat(&mut self, shape: Shape, number: f64) -> Value {
        let scalar = self.float(F32, number);
        self.builder.value(Op::Cast(scalar), Type { scalar: F32, shape: Some(shape) })
    }

    fn reduced(&mut self, reduction: Reduction, tile: Value, shape: Shape, along: Axis) -> Value {
        let (live, kept) = (self.all_lanes(shape), if along == Axis::Cols { shape.rows } else { shape.cols });
        let op = Op::Reduce { reduction, along: Some(along), tile, shape, live };
        self.builder.value(op, Type { scalar: F32, shape: Some(Shape::line(kept)) })
    }

    /// Repeats the result of a reduction `along` the same axis.
    fn broadcast(&mut self, tile: Value, to: Shape, along: Axis) -> Value {
        let (lanes, row_step, col_step) = if along == Axis::Cols { (to.rows, 1, 0) } else { (to.cols, 0, 1) };
        let op =
            Op::Permute { tile, from: Shape::line(lanes), by: Permutation { offset: 0, row_step, col_step } };
        self.builder.value(op, Type { scalar: F32, shape: Some(to) })
    }
}
